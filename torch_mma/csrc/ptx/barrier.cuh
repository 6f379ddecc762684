// Barrier instructions. primitives/barrier.cuh wraps them in classes.
#pragma once

#include <ptx/grid.cuh>

namespace torch_mma::ptx {

TORCH_MMA_DEVICE void sync_block() { __syncthreads(); }

TORCH_MMA_DEVICE void named_arrive(u32 id, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
TORCH_MMA_DEVICE void named_sync(u32 id, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Every thread of the cluster that has not exited arrives, then waits.
template <int kArch = kTargetArch>
TORCH_MMA_DEVICE void sync_cluster() {
  static_assert(kArch >= 90, "clusters need sm_90");
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <int kArch = kTargetArch>
TORCH_MMA_DEVICE void mbarrier_init(u64* barrier, u32 arrivals) {
  static_assert(kArch >= 80, "mbarriers need sm_80");
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}
template <int kArch = kTargetArch>
TORCH_MMA_DEVICE void mbarrier_invalidate(u64* barrier) {
  static_assert(kArch >= 80, "mbarriers need sm_80");
  asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}
template <int kArch = kTargetArch>
TORCH_MMA_DEVICE void mbarrier_arrive(u64* barrier) {
  static_assert(kArch >= 80, "mbarriers need sm_80");
  asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(barrier)) : "memory");
}
// Orders nothing across blocks: enough to hand back a buffer that was only read.
template <int kArch = kTargetArch>
TORCH_MMA_DEVICE void mbarrier_arrive_remote(u64* barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote_address<kArch>(barrier, rank)) : "memory");
}

// Both ask whether the phase of this parity is over. Test answers at once; try may sleep for a while first.
template <int kArch = kTargetArch>
TORCH_MMA_DEVICE bool mbarrier_test_wait(u64* barrier, u32 parity) {
  static_assert(kArch >= 80, "mbarriers need sm_80");
  u32 done;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(done)
               : "r"(shared_address(barrier)), "r"(parity)
               : "memory");
  return done;
}
template <int kArch = kTargetArch>
TORCH_MMA_DEVICE bool mbarrier_try_wait(u64* barrier, u32 parity) {
  static_assert(kArch >= 90, "try-wait needs sm_90");
  u32 done;
  asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(done)
               : "r"(shared_address(barrier)), "r"(parity)
               : "memory");
  return done;
}

template <int kArch = kTargetArch>
TORCH_MMA_DEVICE void mbarrier_arrive_and_expect(u64* barrier, u32 bytes) {
  static_assert(kArch >= 90, "transactions need sm_90");
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// Makes initialised mbarriers visible to the cluster, ahead of a cluster-wide sync.
template <int kArch = kTargetArch>
TORCH_MMA_DEVICE void fence_barrier_init() {
  static_assert(kArch >= 90, "the barrier-init fence needs sm_90");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
// Orders this thread's ordinary shared-memory writes before reads by TMA or wgmma.
template <int kArch = kTargetArch>
TORCH_MMA_DEVICE void fence_async_proxy() {
  static_assert(kArch >= 90, "the async-proxy fence needs sm_90");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace torch_mma::ptx
