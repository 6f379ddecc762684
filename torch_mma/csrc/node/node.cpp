// The autograd node: each operand's gradient is one einsum of the incoming gradient and the other operand's conjugate.
// It is a binary of its own, since autograd's headers take longer to compile than all the launcher.
#include "../launcher/gradients.h"

#define AT_PER_OPERATOR_HEADERS  // or this would declare every op of aten
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_neg_view.h>
#include <torch/csrc/autograd/custom_function.h>

namespace torch_mma {

// A view of `x` with the chosen lazy bits flipped.
static at::Tensor flip_bits(at::Tensor x, bool conj, bool neg) {
  if (conj) x = x.conj();
  if (neg) x = at::_neg_view(x);
  return x;
}

// Saved-tensor hooks may lose lazy bits, as _torch/saving.py explains, so they get an operand as it lies in memory.
static at::Tensor without_bits(const at::Tensor& x) {
  const c10::AutoGradMode recording(true);  // second derivatives pass through the view
  return flip_bits(x, x.is_conj(), x.is_neg());
}

struct ProductNode : torch::autograd::Function<ProductNode> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = std::vector<at::Tensor>;
  static constexpr bool is_traceable = true;  // by compiled autograd, since backward reads no size and no address

  static at::Tensor forward(Context* context, const at::Tensor& a, const at::Tensor& b,
                            const std::optional<at::Tensor>& input, const Recording& call) {
    context->set_materialize_grads(false);
    context->save_for_backward(
        {b.requires_grad() ? without_bits(a) : at::Tensor(), a.requires_grad() ? without_bits(b) : at::Tensor()});
    context->saved_data = {{"equations", call.plan.equations},
                           {"units", call.plan.units},
                           {"permutations", call.plan.permutations},
                           {"has_input", input.has_value()},
                           {"conj_a", a.is_conj()},
                           {"conj_b", b.is_conj()},
                           {"neg_a", a.is_neg()},
                           {"neg_b", b.is_neg()},
                           {"precision", call.precision},
                           {"gauss", call.gauss}};
    const at::Tensor result = call.run();
    // Python may return a view of a temporary, and torch forbids writing to a view that a Function has made.
    if (result.is_view()) result.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
    return result;
  }

  static Tensors backward(Context* context, const Tensors& incoming) {
    Tensors grads(4);  // one for each argument of `forward`
    if (!incoming[0].defined()) return grads;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::Tensor grad = incoming[0].layout() == at::kStrided ? incoming[0] : incoming[0].to_dense();
    const Tensors operands = context->get_saved_variables();
    for (const size_t i : {0, 1})
      if (context->needs_input_grad(i)) grads[i] = operand_gradient(context, i, grad, operands[1 - i]);
    // The engine sums it over the dimensions along which `input` was broadcast.
    if (context->saved_data.at("has_input").toBool() && context->needs_input_grad(2)) grads[2] = grad;
    return grads;
  }

  // `other` is as it was saved, without its lazy bits.
  static at::Tensor operand_gradient(const Context* context, size_t i, const at::Tensor& grad,
                                     const at::Tensor& other) {
    const auto& saved = context->saved_data;
    const auto planned = [&](const char* name) { return saved.at(name).toListRef()[i]; };
    // The gradient of x.conj() gets a conj bit too, so that x's has none: optimizers refuse one.
    const bool conj = saved.at(i ? "conj_b" : "conj_a").toBool();
    const bool other_conj = saved.at(i ? "conj_a" : "conj_b").toBool();
    const bool other_neg = saved.at(i ? "neg_a" : "neg_b").toBool();
    const at::Tensor factor = flip_bits(other, conj == other_conj, other_neg);
    Stack stack{conj ? grad.conj() : grad, factor,       planned("equations"), c10::IValue(), saved.at("precision"),
                saved.at("gauss"),         c10::IValue()};
    if (i) std::swap(stack[0], stack[1]);
    static const auto pair = c10::Dispatcher::singleton().findSchemaOrThrow("torch_mma::_einsum_pair", "");
    pair.callBoxed(stack);
    at::Tensor result = stack[0].toTensor();
    for (const int64_t dim : planned("units").toDimVector()) result = result.unsqueeze(dim);
    const at::DimVector permutation = planned("permutations").toDimVector();
    if (!std::is_sorted(permutation.begin(), permutation.end())) result = result.permute(permutation);
    return conj ? result.conj() : result;
  }
};

extern "C" void torch_mma_record(const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& input,
                                 const Recording& call, at::Tensor& result) {
  result = ProductNode::apply(a, b, input, call);
}

}  // namespace torch_mma
