// Takes or leaves each of aten's products. Anything unusual is left, so aten's errors and warnings need no imitation.
#include "accelerate.h"

#include <ATen/Context.h>
#include <ATen/ops/einsum_ops.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include <atomic>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <map>

#include "extent.h"
#include "plan.h"
#include "report.h"

// Its header would add a second to the build.
namespace at::native {
TORCH_API bool resize_output(const Tensor& output, IntArrayRef shape);
}

namespace torch_mma {
namespace {

// schedule/gemm/rival.py derives them, and gives the rule.
struct Thresholds {
  double least_side, least_work, input_weight, output_weight, least_irregular_work, thin_side, least_thin_results,
      caution, least_operands, least_copied, copy_work, gate_side, least_gate_length;
};

struct State {
  std::vector<Context*> entered;                             // the last one's controls apply
  std::vector<Context*> counting;                            // the same, but each once
  std::map<uint32_t, std::array<Thresholds, 4>> thresholds;  // for the layouts TT, TN, NT and NN
  Planner planner{"torch_mma::_plan_aten_product", 0b110000}, pair_planner{"torch_mma::_plan_aten_pair", 0};
};

State& state = *new State;  // never destroyed: threads may multiply while the process exits
std::atomic<bool> is_on, cpu_has_kernels;
thread_local bool wants_torch_kernels;

void count(ScalarType dtype, Outcome outcome, const Shape& shape) {
  const std::lock_guard lock(state_mutex());
  for (Context* context : state.counting) context->tallies[row_of(dtype)][outcome].add(shape);
}

c10::IValue or_none(const char* text) { return text ? c10::IValue(text) : c10::IValue(); }
c10::IValue or_none(const at::Tensor* x) { return x ? c10::IValue(*x) : c10::IValue(); }
c10::IValue or_one(const at::Scalar* x) { return x ? c10::IValue(*x) : c10::IValue(1); }

// Nothing, unless a and b make a product.
std::optional<Shape> shape_of(const AtenCall& call) {
  const at::IntArrayRef a = call.a.sizes(), b = call.b.sizes();
  const size_t rank = call.rank;
  if (a.size() != rank || b.size() != rank || a[rank - 1] != b[rank - 2] || (rank == 3 && a[0] != b[0])) return {};
  return Shape{rank == 3 ? a[0] : 1, a[rank - 2], b[rank - 1], a[rank - 1]};
}

std::array<Thresholds, 4> thresholds_for(const at::Tensor& a, const char* precision) {
  const size_t length = precision ? std::strlen(precision) : 0;  // which tells the three precisions apart
  const uint32_t key = uint8_t(a.device().index()) << 24 | int(a.scalar_type()) << 16 | length << 8 | has_tf32();
  {
    const std::lock_guard lock(state_mutex());
    if (const auto found = state.thresholds.find(key); found != state.thresholds.end()) return found->second;
  }
  Stack answer{a, or_none(precision)};
  call_python("torch_mma::_thresholds", answer);
  std::array<Thresholds, 4> table;
  std::memcpy(table.data(), answer[0].toDoubleVector().data(), sizeof(table));
  const std::lock_guard lock(state_mutex());
  return state.thresholds[key] = table;
}

Outcome judge(const Shape& shape, const Thresholds& limits) {
  const double work = shape.work(), batch = shape.sizes[0], m = shape.sizes[1], n = shape.sizes[2], k = shape.sizes[3];
  const double least_thin_results = limits.least_thin_results * (shape.is_regular() ? 1 : limits.caution);
  if (k > 0 && std::max(k, std::min(m, n)) <= limits.thin_side && batch * m * n >= least_thin_results)
    return kTakenAsFaster;
  if (work < limits.least_work) return std::isinf(limits.least_work) ? kLeftAsSlower : kLeftAsSmall;
  const double needed = limits.least_work + batch * (limits.input_weight * (m + n) * k + limits.output_weight * m * n);
  if (std::min({m, n, k}) < limits.least_side || work < needed) return kLeftAsSlower;
  return shape.is_regular() || work >= limits.least_irregular_work ? kTakenAsFaster : kLeftAsSmall;
}

Outcome judge(const AtenCall& call, const Shape& shape, const char* precision) {
  const auto is_column_major = [&](const at::Tensor& x) {
    return x.strides()[call.rank - 1] > x.strides()[call.rank - 2];
  };
  return judge(shape, thresholds_for(call.a, precision)[2 * is_column_major(call.a) + is_column_major(call.b)]);
}

bool is_faster(const Pair& pair, const Thresholds& limits) {
  const auto [batch, m, n, k] = pair.shape.sizes;
  const auto [side, length] = std::minmax(pair.shape.sizes[1], pair.shape.sizes[2]);
  const bool is_gate = side > 1 && std::max(side, k) <= limits.gate_side && length >= limits.least_gate_length;
  const double copied = pair.copied + is_gate * double(batch) * (double(m + n) * k + double(m) * n) / 2;
  const bool moves_much = copied >= limits.least_copied * (pair.shape.is_regular() ? 1 : limits.caution);
  return (moves_much && (is_gate || pair.shape.work() <= limits.copy_work * copied)) ||
         judge(pair.shape, limits) == kTakenAsFaster;
}

bool is_like(const at::Tensor& x, const at::Tensor& a) {
#if __has_include(<ATen/core/NamedTensor.h>)
  if (x.has_names()) return false;
#endif
  return x.scalar_type() == a.scalar_type() && x.device() == a.device();
}

// Kernels get a scalar as two floats, unless they compute in doubles.
bool fits(const at::Scalar& scalar, const at::Tensor& a) {
  const auto is_float = [](double x) {
    return !std::isfinite(x) || x == 0 || (std::abs(x) >= FLT_MIN && std::abs(x) <= FLT_MAX);
  };
  if (scalar.isSymbolic() || (scalar.isComplex() && !a.is_complex())) return false;
  const auto value = scalar.toComplexDouble();
  return c10::toRealValueType(a.scalar_type()) == ScalarType::Double ||
         (is_float(value.real()) && is_float(value.imag()));
}

bool broadcasts(at::IntArrayRef from, at::IntArrayRef to) {
  return from.size() <= to.size() &&
         std::equal(from.rbegin(), from.rend(), to.rbegin(), [](int64_t x, int64_t y) { return x == 1 || x == y; });
}

// Whether aten would accept the call, but for complex32, and our ops would mean the same by it.
bool is_valid(const AtenCall& call, at::IntArrayRef sizes) {
  for (const at::Tensor* x : {&call.a, &call.b, call.input, call.out}) {
    if (x && !is_like(*x, call.a)) return false;
    const bool is_out = x && call.out && x != call.out && x->is_same(*call.out);
    if (is_out && x->sizes() != sizes) return false;  // resizing would change an operand
  }
  if (!call.input) return true;
  const bool input_fits =
      call.input == call.out ? call.input->sizes() == sizes : broadcasts(call.input->sizes(), sizes);
  return input_fits && fits(*call.beta, call.a) && fits(*call.alpha, call.a);
}

// Each stride must step over all that the lesser ones reach.
bool may_overlap_itself(const at::Tensor& x) {
  const at::IntArrayRef sizes = x.sizes(), strides = x.strides();
  for (size_t i = 0; i < sizes.size(); i++) {
    int64_t reach = 0;
    for (size_t j = 0; j < sizes.size(); j++)
      reach += j != i && strides[j] <= strides[i] ? (sizes[j] - 1) * strides[j] : 0;
    if (sizes[i] > 1 && strides[i] <= reach) return true;
  }
  return false;
}

// Whether kernels can write straight into `out`, which an empty one is first resized for.
bool prepare_out(const AtenCall& call, at::IntArrayRef sizes) {
  const at::Tensor& out = *call.out;
  if (out.numel() == 0) at::native::resize_output(out, sizes);
  if (out.sizes() != sizes || out.is_conj() || out.is_neg()) return false;
  return out.numel() == 0 || (!may_overlap_itself(out) && claim_output(out, call.a, call.b, call.input));
}

const char* op_for(const AtenCall& call) { return call.input ? "torch_mma::addmm" : "torch_mma::matmul"; }

// Where no kernel of ours can run, our op computes with torch, in a dtype that torch accepts.
at::Tensor compute_with_op(const AtenCall& call, const Controls& controls) {
  Stack stack = call.input ? Stack{*call.input, call.a, call.b, *call.beta, *call.alpha} : Stack{call.a, call.b};
  for (c10::IValue& control : Stack{{}, or_none(controls.precision), bool(controls.gauss), or_none(controls.options)}) {
    stack.push_back(std::move(control));
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);  // it leaves out= forms alone
  call_op(op_for(call), stack);
  return std::move(stack[0]).toTensor();
}

// Those of the innermost context, if one is still open.
std::optional<Controls> current_controls() {
  const std::lock_guard lock(state_mutex());
  if (state.entered.empty()) return {};
  return state.entered.back()->controls;
}

bool has_kernels_for(const at::Tensor& x) { return !x.is_cpu() || cpu_has_kernels.load(std::memory_order_relaxed); }

// One product while a context is open.
struct Rerouting {
  const AtenCall& call;
  const AtenKernel aten;
  Controls controls;
  const ScalarType dtype = call.a.scalar_type();
  const bool torch_refuses = dtype == ScalarType::ComplexHalf;
  const bool has_kernels = has_kernels_for(call.a);
  const bool wants_highest = controls.wants_highest();
  Shape shape{};

  at::Tensor run() {
    std::optional<at::NoTF32Guard> no_tf32;
    if (wants_highest) no_tf32.emplace();
    if (at::NoTF32Guard::should_disable_tf32()) controls.precision = "highest";

    const std::optional<Shape> found = shape_of(call);
    if (!found) return leave(kLeftAsUnusual);
    shape = *found;
    if (!controls.allows(dtype)) return leave(kLeftForDtype);
    const Outcome outcome = torch_refuses     ? kTakenAsRefused
                            : controls.always ? kTakenAsAsked
                            : has_kernels     ? judge(call, shape, controls.precision)
                                              : kLeftOnCpu;
    if (outcome >= kLeftForDtype) return leave(outcome);

    const at::IntArrayRef sizes(&shape.sizes[3 - call.rank], call.rank);
    if (!is_valid(call, sizes)) return leave(kLeftAsUnusual);
    const at::Tensor* out = call.out && prepare_out(call, sizes) ? call.out : nullptr;
    if (out != call.out && !torch_refuses) return leave(kLeftAsUnusual);
    return has_kernels ? launch(outcome, out) : deliver(outcome, compute_with_op(call, controls));
  }

  at::Tensor launch(Outcome outcome, const at::Tensor* out) {
    const c10::IValue arguments[] = {call.a,
                                     call.b,
                                     or_none(call.input),
                                     or_none(out),
                                     or_one(call.alpha),
                                     or_one(call.beta),
                                     or_none(controls.precision),
                                     bool(controls.gauss),
                                     or_none(controls.options)};
    const auto plan = state.planner.plan_for(arguments);
    Buffers buffers;
    if (is_torchs(*plan)) {
      if (torch_refuses) return deliver(outcome, compute_with_op(call, controls));
      if (!controls.always) return leave(kLeftByPlan);
    } else {
      try {
        buffers = allocate(*plan, call.a.device(), out ? *out : at::Tensor());
      } catch (const c10::Error&) {
        if (torch_refuses) throw;
      }
      if (!buffers.output.defined()) return leave(kLeftForMemory);
    }
    RECORD_FUNCTION(op_for(call), c10::ArrayRef<const c10::IValue>(arguments, 2));
    if (is_torchs(*plan)) return leave(kTakenAndHandedBack);
    replay(*plan, arguments, buffers);
    return deliver(outcome, std::move(buffers.output));
  }

  at::Tensor deliver(Outcome outcome, at::Tensor result) const {
    count(dtype, outcome, shape);
    if (call.out && !result.is_same(*call.out)) {
      at::native::resize_output(*call.out, result.sizes());
      call.out->copy_(result);
    }
    return result;
  }

  at::Tensor leave(Outcome outcome) const {
    count(dtype, outcome, shape);
    // With beta = 1, addmm may go to cuBLASLt, which ignores NoTF32Guard. This beta is still 1 as a float.
    if (wants_highest && dtype == ScalarType::Float && call.beta && call.beta->equal(1) && is_tf32_switched_on()) {
      const at::Scalar nearly_one = 1 + DBL_EPSILON;
      return aten(&nearly_one);
    }
    return aten(nullptr);
  }
};

// No derivative is wanted, and no mode, subclass, transform, trace or autocast would see aten's steps.
bool is_plain(const at::Tensor& x) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kHarmless(
      {Key::AutogradFunctionality, Key::ADInplaceOrView, Key::BackendSelect, Key::Conjugate, Key::Negative});
  const auto local = c10::impl::tls_local_dispatch_key_set();
  const Key first = ((x.key_set() | local.included_) - local.excluded_ - kHarmless).highestPriorityTypeId();
  return (first == Key::CPU || first == Key::CUDA) && !(x.requires_grad() && c10::GradMode::is_enabled()) &&
         !x._fw_grad(0).defined();
}

at::Tensor launch_pair(at::TensorList operands, const Contraction& whole, const Controls& controls, Outcome outcome) {
  const Pair& pair = whole.pairs[0];
  const at::Tensor& a = operands[pair.a];
  const c10::IValue arguments[] = {
      a, operands[pair.b], pair.equation, or_none(controls.precision), bool(controls.gauss), or_none(controls.options)};
  const auto plan = state.pair_planner.plan_for(arguments);
  if (is_torchs(*plan)) return {};
  Buffers buffers;
  try {
    buffers = allocate(*plan, a.device(), at::empty_strided(whole.sizes, whole.strides, a.options()));
  } catch (const c10::Error&) {
    return {};
  }
  RECORD_FUNCTION("torch_mma::einsum", c10::ArrayRef<const c10::IValue>(arguments, 2));
  replay(*plan, arguments, buffers);
  count(a.scalar_type(), outcome, pair.shape);
  return std::move(buffers.output);
}

// Each is an einsum of its own, to be taken or left.
at::Tensor call_pairs(at::TensorList operands, const Contraction& whole) {
  std::vector<at::Tensor> terms = operands.vec();
  for (const Pair& pair : whole.pairs)
    terms.push_back(at::_ops::einsum::call(pair.equation, {std::move(terms[pair.a]), std::move(terms[pair.b])}, {}));
  return terms.back().contiguous().as_strided(whole.sizes, whole.strides);
}

}  // namespace

bool is_accelerating() { return is_on.load(std::memory_order_relaxed) && !wants_torch_kernels; }

at::Tensor take_or_leave(const AtenCall& call, AtenKernel aten) {
  const auto controls = current_controls();
  return controls ? Rerouting{call, aten, *controls}.run() : aten(nullptr);
}

at::Tensor take_whole(at::TensorList operands, c10::function_ref<std::optional<Contraction>()> find_pairs) {
  auto controls = current_controls();
  if (!controls || operands.size() < 2) return {};
  const at::Tensor& a = operands[0];
  if (!controls->allows(a.scalar_type()) || !has_kernels_for(a)) return {};
  for (const at::Tensor& x : operands)
    if (!is_plain(x) || !is_like(x, a)) return {};

  std::optional<at::NoTF32Guard> no_tf32;
  if (controls->wants_highest()) no_tf32.emplace();
  if (at::NoTF32Guard::should_disable_tf32()) controls->precision = "highest";
  const Outcome outcome = a.scalar_type() == ScalarType::ComplexHalf ? kTakenAsRefused
                          : controls->always                         ? kTakenAsAsked
                                                                     : kTakenAsFaster;
  const bool is_judged = outcome == kTakenAsFaster;
  const auto limits = is_judged ? thresholds_for(a, controls->precision) : std::array<Thresholds, 4>{};
  // Finding the pairs would add a tenth to a small call's host time.
  if (operands.size() == 2 && a.numel() + operands[1].numel() < limits[0].least_operands) return {};
  const auto whole = find_pairs();
  if (!whole) return {};
  const auto is_taken = [&](const Pair& x) { return x.is_product && (!is_judged || is_faster(x, limits[x.layout])); };
  if (std::none_of(whole->pairs.begin(), whole->pairs.end(), is_taken)) return {};
  return operands.size() == 2 ? launch_pair(operands, *whole, *controls, outcome) : call_pairs(operands, *whole);
}

// The context must live until it has exited as often as it has entered. Threads may exit in any order.
extern "C" void torch_mma_enter(Context* context) {
  const std::lock_guard lock(state_mutex());
  state.entered.push_back(context);
  if (!std::count(state.counting.begin(), state.counting.end(), context)) state.counting.push_back(context);
  is_on = true;
}

extern "C" void torch_mma_exit(Context* context) {
  const std::lock_guard lock(state_mutex());
  auto &entered = state.entered, &counting = state.counting;
  const auto last = std::find(entered.rbegin(), entered.rend(), context);
  if (last == entered.rend()) return;
  entered.erase(std::next(last).base());
  if (!std::count(entered.begin(), entered.end(), context))
    counting.erase(std::find(counting.begin(), counting.end(), context));
  is_on = !entered.empty();
}

// For this thread. Returns the former setting.
extern "C" int torch_mma_want_torch_kernels(int wanted) { return std::exchange(wants_torch_kernels, wanted); }

// Forgets what is known of the devices, so that another may stand in for one. Returns the former setting.
extern "C" int torch_mma_reset_devices(int has_cpu_kernels) {
  state.planner.forget();
  state.pair_planner.forget();
  const std::lock_guard lock(state_mutex());
  state.thresholds.clear();
  return cpu_has_kernels.exchange(has_cpu_kernels);
}

}  // namespace torch_mma
