// Host version of csrc/ptx/grid.cuh, over runtime/threads.cpp and runtime/memory.cpp.
#pragma once

#include <primitives/base.cuh>

#define TORCH_MMA_KERNEL(name, threads, resident_blocks, ...)                                     \
  extern "C" __attribute__((visibility("default"))) const torch_mma::emulator::Kernel name = {    \
      sizeof(__VA_ARGS__::Params), alignof(__VA_ARGS__::Params), torch_mma::kTargetArch, threads, \
      [](const void* params) { __VA_ARGS__::run(*static_cast<const __VA_ARGS__::Params*>(params)); }};

namespace torch_mma::emulator {

struct Kernel {
  u32 parameter_bytes, parameter_alignment, arch, threads;
  void (*run)(const void* params);
};

int thread_index();
u32 block_index();
u32 block_count();
u32 cluster_rank();
char* shared_memory();
u32 shared_address(const void* pointer, u32 rank);
void await_previous_kernel();

}  // namespace torch_mma::emulator

namespace torch_mma::ptx {

using emulator::await_previous_kernel;
using emulator::block_count;
using emulator::block_index;
using emulator::shared_memory;
using emulator::thread_index;

template <int kArch = kTargetArch>
u32 cluster_rank() {
  static_assert(kArch >= 90, "clusters need sm_90");
  return emulator::cluster_rank();
}

inline u32 shared_address(const void* pointer) { return emulator::shared_address(pointer, emulator::cluster_rank()); }

template <int kArch = kTargetArch>
u32 remote_address(const void* pointer, u32 rank) {
  static_assert(kArch >= 90, "another block's shared memory needs sm_90");
  return emulator::shared_address(pointer, rank);
}

}  // namespace torch_mma::ptx
