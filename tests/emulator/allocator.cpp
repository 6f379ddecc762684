// A CPU allocator for torch that remembers where tensors lie, so that kernels can be held to their bounds.
#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <map>
#include <mutex>

extern "C" {
bool emulator_fills_tensors = false;  // with NaN, as they are allocated
}

namespace {

constexpr size_t kGapBytes = 256;  // keeps a small overrun out of the next tensor
constexpr size_t kMostFilledBytes = 64 << 20;

// Never destroyed: tensors may outlive this library's statics.
auto& mutex = *new std::mutex;
auto& sizes = *new std::map<const char*, size_t, std::greater<>>;

void release(void* data) {
  const std::lock_guard lock(mutex);
  sizes.erase(static_cast<char*>(data));
  c10::GetDefaultCPUAllocator()->raw_deallocate(data);
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, nullptr, release, c10::kCPU};
    auto* data = static_cast<char*>(c10::GetDefaultCPUAllocator()->raw_allocate(bytes + kGapBytes));
    if (emulator_fills_tensors) std::memset(data, 0xFF, std::min(bytes, kMostFilledBytes));
    const std::lock_guard lock(mutex);
    sizes[data] = bytes;
    return {data, data, release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* target, const void* source, size_t bytes) const override { std::memcpy(target, source, bytes); }
};

}  // namespace

extern "C" void emulator_track_tensors() { c10::SetCPUAllocator(new Allocator, 1); }

// The size and start of the last tensor that starts at or before `address`; 0 if there is none.
extern "C" size_t emulator_find_tensor(const char* address, const char** start) {
  const std::lock_guard lock(mutex);
  const auto found = sizes.lower_bound(address);
  if (found == sizes.end()) return 0;
  *start = found->first;
  return found->second;
}
