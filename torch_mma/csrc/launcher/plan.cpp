#include "plan.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <atomic>
#include <cstring>
#include <unordered_map>

#include "extent.h"

namespace torch_mma {
namespace {

// CUlaunchAttribute, CUlaunchConfig and CUdevResource, as the driver's ABI lays them out. The build needs no CUDA
// header.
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
struct alignas(8) Resource {
  enum { kSms = 1 };
  uint32_t head[24], sms, tail[11];
};

// One device's context, the CUDA driver's entry points, and torch's for the current stream. All return 0 on success.
struct Driver {
  void* primary_context;
  int (*push_context)(void* context);
  int (*pop_context)(void** context);
  int (*launch)(const LaunchConfig*, void* function, void** arguments, void** extra);
  int (*encode_tensor_map)(void* map, int type, uint32_t rank, void* address, const int64_t* sizes,
                           const int64_t* strides, const uint32_t* box, const uint32_t* steps, int interleave,
                           int swizzle, int l2_promotion, int fill);
  int (*error_string)(int error, const char** text);
  int (*stream_context)(void* stream, void** context);
  int (*current_context)(void** context);
  int (*current_device)(int* device);
  int (*stream_green_context)(void* stream, void** green);  // these two are null before CUDA 12.4
  int (*green_resource)(void* green, Resource*, int type);
  int (*current_stream)(int32_t device, void** stream);

  void check(int error, const char* action) const {
    if (error == 0) return;
    const char* text = nullptr;
    error_string(error, &text);
    TORCH_CHECK(false, "torch_mma could not ", action, ": ", text ? text : "unknown CUDA error");
  }

  void* stream_of(c10::Device device) const {
    void* stream;
    check(current_stream(device.index(), &stream), "find the current stream");
    return stream;
  }

  // The null stream belongs to whichever context is current.
  bool is_primary(void* stream) const {
    void* context;
    return (stream ? stream_context(stream, &context) : current_context(&context)) == 0 && context == primary_context;
  }

  // The SMs of the green context that torch's stream belongs to, or 0. `Device.current_gpu` finds the same.
  uint32_t share_of(c10::Device device) const {
    void *stream = stream_of(device), *green = nullptr;
    if (is_primary(stream) || !stream_green_context || stream_green_context(stream, &green) || !green) return 0;
    if (int current; !stream && (current_device(&current) || current != device.index())) return 0;
    Resource resource{};
    check(green_resource(green, &resource, Resource::kSms), "count a green context's SMs");
    return resource.sms;
  }
};

std::atomic<const Driver*> drivers[256];  // by the low byte of a device's index, once Python has planned for it
std::atomic<int64_t> epoch;               // the plans of earlier ones are never found again

uint32_t share_of(Arguments arguments) {
  const c10::Device device = arguments[0].toTensor().device();
  const Driver* driver = drivers[uint8_t(device.index())];
  return driver ? driver->share_of(device) : 0;
}

constexpr int64_t kOutputSlot = -1, kWorkspaceSlot = -2;  // other slots are positions among the op's arguments
constexpr size_t kMaxParameterWords = 512;                // CUDA's 4 KiB

// What only the call knows, written over a kernel's parameters.
struct Patch {
  enum : int64_t { kPointer, kScalar, kTensorMap, kWideScalar } kind;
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

void encode_tensor_map(const Driver& driver, const Patch& patch, void* address, void* map) {
  constexpr int kSwizzle128 = 3, kPromote128 = 2;
  const int type = patch.element_bytes / 2;  // UINT8, UINT16, UINT32 and UINT64 are 0, 1, 2 and 4
  const uint32_t box[] = {uint32_t(patch.box[0]), uint32_t(patch.box[1]), 1}, steps[] = {1, 1, 1};
  driver.check(driver.encode_tensor_map(map, type, 3, address, patch.sizes, patch.strides, box, steps, 0, kSwizzle128,
                                        kPromote128, 0),
               "encode a tensor map");
}

// Everything a plan may depend on. A tensor that exceeds its storage thus finds no plan, and the planner refuses it.
std::string key_of(Arguments arguments, uint64_t scalars, int64_t epoch, uint32_t share) {
  std::string key;
  key.reserve(512);
  const auto add = [&](int64_t word) { key.append(reinterpret_cast<const char*>(&word), sizeof(word)); };
  add(epoch << 17 | share << 1 | has_tf32());
  for (size_t slot = 0; slot < arguments.size(); slot++) {
    const c10::IValue& argument = arguments[slot];
    key += char(argument.isNone());
    if (argument.isTensor()) {
      const at::Tensor& x = argument.toTensor();
      add(x.dim() << 40 | int64_t(x.scalar_type()) << 32 | int(x.device().type()) << 24 |
          uint8_t(x.device().index()) << 16 | exceeds_storage(x) << 10 | x.is_conj() << 9 | x.is_neg() << 8 |
          reinterpret_cast<intptr_t>(x.const_data_ptr()) % 16);
      const auto starts_there = [&](const c10::IValue& y) {
        return y.isTensor() && y.toTensor().const_data_ptr() == x.const_data_ptr();
      };
      key += char(std::find_if(arguments.begin(), arguments.end(), starts_there) - arguments.begin());
      for (const int64_t size : x.sizes()) add(size);
      for (const int64_t stride : x.strides()) add(stride);
    } else if (scalars >> slot & 1) {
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

}  // namespace

// It holds no tensor, whose destructor might wait for the GIL under `state_mutex`.
struct Plan {
  struct {
    const Driver* driver;  // null: torch computes this call
    void* context;
    int64_t workspace_bytes, launches;
  } header;
  std::vector<Launch> launches;
  bool is_green;  // it is only replayed on a stream of a green context
  at::ScalarType dtype;
  std::vector<int64_t> sizes, strides;

  Plan(const at::Tensor& output, const int64_t* next, bool is_green)
      : is_green(is_green), dtype(output.scalar_type()), sizes(output.sizes().vec()), strides(output.strides().vec()) {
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

bool is_torchs(const Plan& plan) { return !plan.header.driver; }

Buffers allocate(const Plan& plan, c10::Device device, const at::Tensor& output) {
  const auto options = at::TensorOptions(device);
  Buffers buffers{output.defined() ? output : at::empty_strided(plan.sizes, plan.strides, options.dtype(plan.dtype))};
  if (const int64_t bytes = plan.header.workspace_bytes)
    buffers.workspace = at::empty({bytes}, options.dtype(at::kByte));
  return buffers;
}

static void replay(const Plan& plan, Arguments arguments, c10::Device device, const void* output,
                   const void* workspace) {
  const auto address = [&](const Patch& patch) {
    const void* start = patch.slot == kOutputSlot      ? output
                        : patch.slot == kWorkspaceSlot ? workspace
                                                       : arguments[patch.slot].toTensor().const_data_ptr();
    return static_cast<char*>(const_cast<void*>(start)) + patch.offset;
  };

  const Driver& driver = *plan.header.driver;
  void* stream = driver.stream_of(device);
  // A green context shares the primary one's kernels, but has a null stream of its own, so it must stay current.
  const bool enters = !(plan.is_green && !stream) && !driver.is_primary(nullptr);
  if (enters) driver.check(driver.push_context(plan.header.context), "enter the device's context");
  const std::unique_ptr<const Driver, void (*)(const Driver*)> leave(enters ? &driver : nullptr, [](const Driver* x) {
    void* context;
    x->pop_context(&context);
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
      } else if (patch.kind == Patch::kWideScalar) {
        const auto value = arguments[patch.slot].toScalar().toComplexDouble();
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
}

void replay(const Plan& plan, Arguments arguments, const Buffers& buffers) {
  const void* workspace = buffers.workspace.defined() ? buffers.workspace.const_data_ptr() : nullptr;
  replay(plan, arguments, buffers.output.device(), buffers.output.const_data_ptr(), workspace);
}

// When the young generation is full the old one is dropped, so plans in use survive.
struct Planner::Cache {
  static constexpr size_t kGeneration = 2048;
  std::unordered_map<std::string, std::shared_ptr<const Plan>> young, old;

  std::shared_ptr<const Plan> find(const std::string& key) {
    if (const auto found = young.find(key); found != young.end()) return found->second;
    const auto found = old.find(key);
    return found == old.end() ? nullptr : keep(key, found->second);
  }
  std::shared_ptr<const Plan> keep(const std::string& key, std::shared_ptr<const Plan> plan) {
    if (young.size() >= kGeneration) old = std::exchange(young, {});
    return young[key] = std::move(plan);
  }
};

Planner::Planner(std::string op, uint64_t scalars) : op_(std::move(op)), scalars_(scalars), cache_(new Cache) {}
Planner::~Planner() = default;

static thread_local const Arguments* being_planned;

std::shared_ptr<const Plan> Planner::plan_for(Arguments arguments) {
  const int64_t asked_in = epoch;
  const std::string key = key_of(arguments, scalars_, asked_in, share_of(arguments));
  {
    const std::lock_guard lock(state_mutex());
    if (auto plan = cache_->find(key)) return plan;
  }
  Stack answer(arguments.begin(), arguments.end());
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(being_planned, &arguments)] { being_planned = outer; });
  call_python(op_.c_str(), answer);
  const uint32_t share = share_of(arguments);  // before a device's first plan, its driver was not known
  const std::shared_ptr<const Plan> plan(new Plan(answer[0].toTensor(), answer[1].toIntVector().data(), share));
  const std::lock_guard lock(state_mutex());
  return cache_->keep(key_of(arguments, scalars_, asked_in, share), plan);
}

// Replays a plan on the arguments that this thread is planning for, but into scratch memory. Returns null or an error.
extern "C" const char* torch_mma_rehearse(const int64_t* words, void* output, void* workspace, int times) try {
  TORCH_CHECK(being_planned, "torch_mma can only time a call that its launcher is planning");
  const at::Tensor& first = being_planned->front().toTensor();
  const Plan plan(first, words, share_of(*being_planned));  // nothing is allocated, so any tensor will do
  while (times--) replay(plan, *being_planned, first.device(), output, workspace);
  return nullptr;
} catch (const c10::Error& error) {
  thread_local std::string text;
  return (text = error.msg()).c_str();
}

extern "C" void torch_mma_meet_device(int index, const void* driver) {
  drivers[uint8_t(index)] = static_cast<const Driver*>(driver);
}
extern "C" void torch_mma_drop_plans() { epoch++; }

void Planner::forget() {
  const std::lock_guard lock(state_mutex());
  *cache_ = {};
}

std::string key_from(std::initializer_list<at::IntArrayRef> lists) {
  std::string key;
  key.reserve(256);
  for (const at::IntArrayRef words : lists)
    key.append(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t));
  return key;
}

std::mutex& state_mutex() {
  static std::mutex mutex;
  return mutex;
}

// A child of fork has one thread, so a lock that another thread held would never be released.
static const int kForkHandlers =
    pthread_atfork([] { state_mutex().lock(); }, [] { state_mutex().unlock(); }, [] { state_mutex().unlock(); });

bool is_tf32_switched_on() {
  const auto setting = at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  return setting == at::Float32Precision::TF32;
}

bool has_tf32() { return is_tf32_switched_on() && !at::NoTF32Guard::should_disable_tf32(); }

extern "C" int torch_mma_forbids_tf32() { return at::NoTF32Guard::should_disable_tf32(); }
extern "C" void* torch_mma_forbid_tf32() { return new at::NoTF32Guard; }
extern "C" void torch_mma_allow_tf32(void* guard) { delete static_cast<at::NoTF32Guard*>(guard); }

}  // namespace torch_mma
