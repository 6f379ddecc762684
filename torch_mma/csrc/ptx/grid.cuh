// Where a thread stands in its launch, and the entry point of a kernel. Grids and blocks are one-dimensional.
#pragma once

#include <primitives/base.cuh>

// A kernel is a struct with a `Params` type and a static `run(const Params&)`.
#define TORCH_MMA_KERNEL(name, threads, resident_blocks, ...)                                   \
  extern "C" __global__ __launch_bounds__(                                                      \
      threads, resident_blocks) void name(const __grid_constant__ __VA_ARGS__::Params params) { \
    __VA_ARGS__::run(params);                                                                   \
  }

namespace torch_mma::ptx {

TORCH_MMA_DEVICE int thread_index() { return threadIdx.x; }
TORCH_MMA_DEVICE u32 block_index() { return blockIdx.x; }
TORCH_MMA_DEVICE u32 block_count() { return gridDim.x; }

template <int kArch = kTargetArch>
TORCH_MMA_DEVICE u32 cluster_rank() {
  static_assert(kArch >= 90, "clusters need sm_90");
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The block's dynamic shared memory, aligned for the widest swizzle.
TORCH_MMA_DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char torch_mma_shared[];
  return torch_mma_shared;
}

TORCH_MMA_DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// The address of the same shared variable in another block of the cluster.
template <int kArch = kTargetArch>
TORCH_MMA_DEVICE u32 remote_address(const void* pointer, u32 rank) {
  static_assert(kArch >= 90, "another block's shared memory needs sm_90");
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// From sm_90 on the launcher lets a kernel start before the one ahead of it in the stream has ended. So EVERY thread
// calls this before it touches global memory, but for load_settled. It then lets the next kernel start in the same way.
TORCH_MMA_DEVICE void await_previous_kernel() {
  if constexpr (kTargetArch >= 90) asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

}  // namespace torch_mma::ptx
