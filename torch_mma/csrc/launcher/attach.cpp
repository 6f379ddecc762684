// Serves the ops of torch.ops.torch_mma on a backend, so that a call with a known plan runs no Python.
#include <ATen/core/dispatch/Dispatcher.h>

#include "extent.h"
#include "gradients.h"
#include "plan.h"

namespace torch_mma {
namespace {

using c10::DispatchKey;

uint64_t scalars_of(const c10::OperatorHandle& op) {
  uint64_t scalars = 0, bit = 1;
  for (const c10::Argument& argument : op.schema().arguments()) {
    if (argument.type()->kind() == c10::TypeKind::NumberType) scalars |= bit;
    bit <<= 1;
  }
  return scalars;
}

// One op on one kind of device.
struct Attachment {
  Planner planner;
  DispatchKey backend;
  bool composite;
  bool has_out;  // then the arguments begin with a, b, input and out, and there is no result
  size_t argument_count;

  void run(const c10::OperatorHandle& op, Stack& stack) {
    const Arguments arguments = torch::jit::last(stack, argument_count);
    if (has_out) return write(op, arguments, stack);
    const auto plan = planner.plan_for(arguments);
    if (is_torchs(*plan)) return run_in_python(op, DispatchKey::CompositeExplicitAutograd, stack);
    // The planner has checked that all tensors share a device, and every op's first argument is one.
    Buffers buffers = allocate(*plan, arguments[0].toTensor().device());
    replay(*plan, arguments, buffers);
    torch::jit::drop(stack, argument_count);
    stack.emplace_back(std::move(buffers.output));
  }

  void write(const c10::OperatorHandle& op, Arguments arguments, Stack& stack) {
    const at::Tensor &out = arguments[3].toTensor(),
                     *input = arguments[2].isNone() ? nullptr : &arguments[2].toTensor();
    const bool is_apart = claim_output(out, arguments[0].toTensor(), arguments[1].toTensor(), input);
    const auto plan = is_apart ? planner.plan_for(arguments) : nullptr;
    if (!plan || is_torchs(*plan)) return run_in_python(op, DispatchKey::CompositeImplicitAutograd, stack);
    out.unsafeGetTensorImpl()->bump_version();
    replay(*plan, arguments, allocate(*plan, out.device(), out));
    torch::jit::drop(stack, argument_count);
  }

  // Skips Python unless there is a mode, subclass, transform or tangent to serve, or an unusual gradient.
  void run_with_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) {
    keys = keys & c10::after_autograd_keyset;
    bool plain = keys.remove(DispatchKey::Python).highestPriorityTypeId() == backend, needs_grad = false;
    for (const c10::IValue& argument : torch::jit::last(stack, argument_count)) {
      if (!plain || !argument.isTensor()) continue;
      const at::Tensor& x = argument.toTensor();
      plain = !x.key_set().has(DispatchKey::Python) && !x._fw_grad(0).defined();
      needs_grad |= x.requires_grad() && c10::GradMode::is_enabled();
    }
    const auto in_python = [&] { run_in_python(op, DispatchKey::Autograd, stack); };
    const auto forward = [&] { keys.has(DispatchKey::Python) ? in_python() : run(op, stack); };
    if (plain && !needs_grad) return forward();
    if (!plain || !record_gradients(op.schema(), stack, forward)) in_python();
  }

  void run_in_python(const c10::OperatorHandle& op, DispatchKey key, Stack& stack) const {
    op.callBoxedForDispatchKey(composite ? DispatchKey::CompositeImplicitAutograd : key, stack);
  }
};

struct AttachedKernel final : c10::OperatorKernel {
  AttachedKernel(Attachment& attachment, bool autograd) : attachment(attachment), autograd(autograd) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    autograd ? attachment.run_with_autograd(op, keys, *stack) : attachment.run(op, *stack);
  }
  Attachment& attachment;
  bool autograd;
};

struct Registration {
  Registration(const c10::OperatorHandle& op, const char* planner, const std::string& backend)
      : attachment{{planner, scalars_of(op)},
                   c10::parseDispatchKey(backend),
                   op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd),
                   op.schema().is_mutable(),
                   op.schema().arguments().size()},
        plain(add(op, attachment.backend)),
        autograd(add(op, c10::parseDispatchKey("Autograd" + backend))) {}

  c10::RegistrationHandleRAII add(const c10::OperatorHandle& op, DispatchKey key) {
    auto kernel = std::make_unique<AttachedKernel>(attachment, key != attachment.backend);
    return c10::Dispatcher::singleton().registerImpl(op.operator_name(), key,
                                                     c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)),
                                                     std::nullopt, nullptr, "torch_mma's launcher");
  }

  Attachment attachment;
  c10::RegistrationHandleRAII plain, autograd;
};

c10::OperatorHandle find_op(const char* name) { return c10::Dispatcher::singleton().findSchemaOrThrow(name, ""); }

}  // namespace

void call_op(const char* name, Stack& stack) { find_op(name).callBoxed(stack); }

void call_python(const char* name, Stack& stack) {
  find_op(name).callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, stack);
}

// Takes over an op for a backend ("CUDA"), until torch_mma_detach is given the result.
extern "C" void* torch_mma_attach(const char* name, const char* planner, const char* backend) {
  return new Registration(find_op(name), planner, backend);
}

extern "C" void torch_mma_detach(void* registration) { delete static_cast<Registration*>(registration); }

}  // namespace torch_mma
