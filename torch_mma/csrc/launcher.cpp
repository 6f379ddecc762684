// The host side of every op: finds the plan for a call's metadata, and replays it. runtime/launcher.py builds this
// file, and writes the words that `Plan` reads.
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

namespace {

// CUlaunchAttribute and CUlaunchConfig, whose layout the driver's ABI fixes. No CUDA header is needed to build.
struct LaunchAttribute {
  enum : int64_t { kClusterSize = 4, kMayStartEarly = 6 } id;
  uint32_t value[16];
};
struct LaunchConfig {
  uint32_t grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  uint32_t attribute_count;
};

// The CUDA driver's entry points, and torch's for the current stream. All return 0 on success.
struct Driver {
  int (*push_context)(void* context);
  int (*pop_context)(void** context);
  int (*launch)(const LaunchConfig*, void* function, void** arguments, void** extra);
  int (*encode_tensor_map)(void* map, int type, uint32_t rank, void* address, const int64_t* sizes,
                           const int64_t* strides, const uint32_t* box, const uint32_t* steps, int interleave,
                           int swizzle, int l2_promotion, int fill);
  int (*error_string)(int error, const char** text);
  int (*current_stream)(int32_t device, void** stream);

  void check(int error, const char* action) const {
    if (error == 0) return;
    const char* text = nullptr;
    error_string(error, &text);
    TORCH_CHECK(false, "torch_mma could not ", action, ": ", text ? text : "unknown CUDA error");
  }
};

constexpr int64_t kOutputSlot = -1, kWorkspaceSlot = -2;  // other slots are positions among the op's arguments
constexpr size_t kMaxParameterWords = 512;                // CUDA's 4 KiB

// What only the call knows, written over a kernel's parameters.
struct Patch {
  enum : int64_t { kPointer, kScalar, kTensorMap } kind;
  int64_t word, slot, offset;
  int64_t element_bytes, sizes[3], strides[2], box[2];
};

struct Launch {
  struct {
    void* function;
    int64_t blocks, threads, shared_bytes, cluster, may_start_early, words, patches;
  } shape;
  std::vector<int64_t> words;
  std::vector<Patch> patches;
};

struct Plan {
  struct {
    const Driver* driver;  // null: torch computes this call
    void* context;
    int64_t workspace_bytes, launches;
  } header;
  std::vector<Launch> launches;
  at::Tensor output;  // on the meta device

  Plan(at::Tensor output_like, const std::vector<int64_t>& words) : output(std::move(output_like)) {
    const int64_t* next = words.data();
    const auto read = [&](auto* target, size_t count) {
      std::memcpy(target, next, count * sizeof(*target));
      next += count * sizeof(*target) / sizeof(*next);
    };
    read(&header, 1);
    launches.resize(header.launches);
    for (Launch& launch : launches) {
      read(&launch.shape, 1);
      TORCH_INTERNAL_ASSERT(size_t(launch.shape.words) <= kMaxParameterWords);
      launch.words.resize(launch.shape.words);
      launch.patches.resize(launch.shape.patches);
      read(launch.words.data(), launch.words.size());
      read(launch.patches.data(), launch.patches.size());
    }
  }
};

using Arguments = c10::ArrayRef<c10::IValue>;

void encode_tensor_map(const Driver& driver, const Patch& patch, void* address, void* map) {
  constexpr int kSwizzle128 = 3, kPromote128 = 2;
  const int type = patch.element_bytes == 2 ? 1 : patch.element_bytes == 4 ? 2 : 4;  // UINT16, UINT32, UINT64
  const uint32_t box[] = {uint32_t(patch.box[0]), uint32_t(patch.box[1]), 1}, steps[] = {1, 1, 1};
  driver.check(driver.encode_tensor_map(map, type, 3, address, patch.sizes, patch.strides, box, steps, 0, kSwizzle128,
                                        kPromote128, 0),
               "encode a tensor map");
}

at::Tensor replay(const Plan& plan, Arguments arguments, c10::Device device) {
  const auto options = at::TensorOptions(device);
  at::Tensor output = at::empty_strided(plan.output.sizes(), plan.output.strides(), options.dtype(plan.output.dtype()));
  at::Tensor workspace;
  if (plan.header.workspace_bytes) workspace = at::empty({plan.header.workspace_bytes}, options.dtype(at::kByte));
  const auto address = [&](const Patch& patch) {
    const at::Tensor& buffer = patch.slot == kOutputSlot      ? output
                               : patch.slot == kWorkspaceSlot ? workspace
                                                              : arguments[patch.slot].toTensor();
    return static_cast<char*>(const_cast<void*>(buffer.const_data_ptr())) + patch.offset;
  };

  const Driver& driver = *plan.header.driver;
  void* stream;
  driver.check(driver.current_stream(device.index(), &stream), "find the current stream");
  driver.check(driver.push_context(plan.header.context), "enter the device's context");
  const std::unique_ptr<const Driver, void (*)(const Driver*)> leave(&driver, [](const Driver* entered) {
    void* context;
    entered->pop_context(&context);
  });

  for (const Launch& launch : plan.launches) {
    alignas(64) int64_t words[kMaxParameterWords];
    std::copy(launch.words.begin(), launch.words.end(), words);
    for (const Patch& patch : launch.patches) {
      if (patch.kind == Patch::kPointer) {
        words[patch.word] = reinterpret_cast<int64_t>(address(patch));
      } else if (patch.kind == Patch::kScalar) {
        const c10::complex<float> value(arguments[patch.slot].toScalar().toComplexDouble());
        std::memcpy(&words[patch.word], &value, sizeof(value));
      } else {
        encode_tensor_map(driver, patch, address(patch), &words[patch.word]);
      }
    }
    const auto& shape = launch.shape;
    LaunchAttribute attributes[2];
    uint32_t count = 0;
    if (shape.cluster > 1) attributes[count++] = {LaunchAttribute::kClusterSize, {uint32_t(shape.cluster), 1, 1}};
    if (shape.may_start_early) attributes[count++] = {LaunchAttribute::kMayStartEarly, {1}};
    const LaunchConfig config{{uint32_t(shape.blocks), 1, 1},
                              {uint32_t(shape.threads), 1, 1},
                              uint32_t(shape.shared_bytes),
                              stream,
                              attributes,
                              count};
    void* parameters[] = {words};
    driver.check(driver.launch(&config, shape.function, parameters, nullptr), "launch a kernel");
  }
  return output;
}

// Plans by call metadata. When the young generation is full the old one is dropped, so plans in use survive.
class PlanCache {
 public:
  std::shared_ptr<const Plan> find(const std::string& key) {
    const std::lock_guard lock(mutex_);
    if (const auto found = young_.find(key); found != young_.end()) return found->second;
    auto node = old_.extract(key);
    return node ? keep(key, std::move(node.mapped())) : nullptr;
  }
  std::shared_ptr<const Plan> insert(const std::string& key, std::shared_ptr<const Plan> plan) {
    const std::lock_guard lock(mutex_);
    return keep(key, std::move(plan));
  }

 private:
  std::shared_ptr<const Plan> keep(const std::string& key, std::shared_ptr<const Plan> plan) {
    if (young_.size() >= kGeneration) old_ = std::exchange(young_, {});
    return young_[key] = std::move(plan);
  }

  static constexpr size_t kGeneration = 2048;
  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<const Plan>> young_, old_;
};

// One op on one kind of device.
struct Attachment {
  c10::OperatorHandle planner;
  c10::DispatchKey backend;
  bool composite;
  std::vector<bool> is_scalar;  // Scalar arguments reach kernels at run time; other numbers shape the plan
  PlanCache plans;

  // Everything a plan may depend on.
  std::string key(Arguments arguments) const {
    std::string key;
    key.reserve(512);
    const auto add = [&](int64_t word) { key.append(reinterpret_cast<const char*>(&word), sizeof(word)); };
    add(int64_t(at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL)));
    for (size_t slot = 0; slot < arguments.size(); slot++) {
      const c10::IValue& argument = arguments[slot];
      key += char(argument.isNone());
      if (argument.isTensor()) {
        const at::Tensor& x = argument.toTensor();
        add(x.dim() << 40 | int64_t(x.scalar_type()) << 32 | int(x.device().type()) << 24 |
            uint8_t(x.device().index()) << 16 | x.is_conj() << 9 | x.is_neg() << 8 |
            reinterpret_cast<intptr_t>(x.const_data_ptr()) % 16);
        for (const int64_t size : x.sizes()) add(size);
        for (const int64_t stride : x.strides()) add(stride);
      } else if (is_scalar[slot]) {
        const auto value = argument.toScalar().toComplexDouble();
        key += char((value == 0.0) | (value == 1.0) << 1 | (value.imag() != 0) << 2 | argument.isComplexDouble() << 3);
      } else if (argument.isString()) {
        add(argument.toStringRef().size());
        key += argument.toStringRef();
      } else if (argument.isIntList()) {
        add(argument.toListRef().size());
        for (const c10::IValue& item : argument.toListRef()) add(item.toInt());
      } else if (!argument.isNone()) {
        add(argument.isBool() ? argument.toBool() : argument.toInt());
      }
    }
    return key;
  }

  void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const Arguments arguments = torch::jit::last(*stack, is_scalar.size());
    const std::string call = key(arguments);
    auto plan = plans.find(call);
    if (!plan) {
      torch::jit::Stack answer(arguments.begin(), arguments.end());
      planner.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, answer);
      plan = plans.insert(call, std::make_shared<const Plan>(answer[0].toTensor(), answer[1].toIntVector()));
    }
    if (!plan->header.driver) return run_in_python(op, c10::DispatchKey::CompositeExplicitAutograd, stack);
    // The planner has checked that all tensors share a device, and every op's first argument is one.
    at::Tensor output = replay(*plan, arguments, arguments[0].toTensor().device());
    torch::jit::drop(*stack, arguments.size());
    stack->emplace_back(std::move(output));
  }

  // Skips Python when there is nothing to differentiate and no mode, subclass or transform to serve.
  void run_with_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    bool plain = (keys & c10::after_autograd_keyset).highestPriorityTypeId() == backend;
    for (const c10::IValue& argument : torch::jit::last(*stack, is_scalar.size())) {
      if (!plain || !argument.isTensor()) continue;
      const at::Tensor& x = argument.toTensor();
      plain = !(x.requires_grad() && c10::GradMode::is_enabled()) && !x._fw_grad(0).defined();
    }
    plain ? run(op, stack) : run_in_python(op, c10::DispatchKey::Autograd, stack);
  }

  void run_in_python(const c10::OperatorHandle& op, c10::DispatchKey key, torch::jit::Stack* stack) const {
    op.callBoxedForDispatchKey(composite ? c10::DispatchKey::CompositeImplicitAutograd : key, *stack);
  }
};

struct AttachedKernel final : c10::OperatorKernel {
  AttachedKernel(std::shared_ptr<Attachment> attachment, bool autograd)
      : attachment(std::move(attachment)), autograd(autograd) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    autograd ? attachment->run_with_autograd(op, keys, stack) : attachment->run(op, stack);
  }
  std::shared_ptr<Attachment> attachment;
  bool autograd;
};

}  // namespace

// Takes over an op for a backend ("CUDA"), until torch_mma_detach is given the result.
extern "C" void* torch_mma_attach(const char* name, const char* planner, const char* backend) {
  auto& dispatcher = c10::Dispatcher::singleton();
  const c10::OperatorHandle op = dispatcher.findSchemaOrThrow(name, "");
  const std::shared_ptr<Attachment> attachment(
      new Attachment{dispatcher.findSchemaOrThrow(planner, ""), c10::parseDispatchKey(backend),
                     op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)});
  for (const c10::Argument& argument : op.schema().arguments()) {
    attachment->is_scalar.push_back(argument.type()->kind() == c10::TypeKind::NumberType);
  }
  auto* library = new torch::Library(torch::Library::IMPL, "torch_mma", std::nullopt, __FILE__, __LINE__);
  for (const bool autograd : {false, true}) {
    const c10::DispatchKey key =
        autograd ? c10::parseDispatchKey(std::string("Autograd") + backend) : attachment->backend;
    auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<AttachedKernel>(attachment, autograd));
    library->impl(name, torch::dispatch(key, std::move(kernel)));
  }
  return library;
}

extern "C" void torch_mma_detach(void* library) { delete static_cast<torch::Library*>(library); }
