// Host version of csrc/ptx/barrier.cuh, over runtime/barrier.cpp.
#pragma once

#include <ptx/grid.cuh>

namespace torch_mma::emulator {

void sync_block();
bool sync_block_or(bool predicate);
void named_arrive(u32 id, u32 threads);
void named_sync(u32 id, u32 threads);
void sync_cluster();
void mbarrier_init(u64* barrier, u32 arrivals);
void mbarrier_invalidate(u64* barrier);
// On the barrier's twin in block `rank`: expects `bytes` more (completes them, if negative), then counts `arrivals`.
void mbarrier_update(u64* barrier, u32 rank, int arrivals, int bytes);
bool mbarrier_poll(u64* barrier, u32 parity);
void mbarrier_arrive_on_cp_async(u64* barrier, bool counted);
void store_remote_async(Vector<u32, 4>* target, u32 rank, const Vector<u32, 4>& value, u64* barrier);

}  // namespace torch_mma::emulator

namespace torch_mma::ptx {

using emulator::named_arrive;
using emulator::named_sync;
using emulator::sync_block;
using emulator::sync_block_or;

template <int kArch = kTargetArch>
void sync_cluster() {
  static_assert(kArch >= 90, "clusters need sm_90");
  emulator::sync_cluster();
}

template <int kArch = kTargetArch>
void sync_cluster_relaxed() {
  sync_cluster<kArch>();
}

template <int kArch = kTargetArch>
void mbarrier_init(u64* barrier, u32 arrivals) {
  static_assert(kArch >= 80, "mbarriers need sm_80");
  emulator::mbarrier_init(barrier, arrivals);
}
template <int kArch = kTargetArch>
void mbarrier_invalidate(u64* barrier) {
  static_assert(kArch >= 80, "mbarriers need sm_80");
  emulator::mbarrier_invalidate(barrier);
}
template <int kArch = kTargetArch>
void mbarrier_arrive(u64* barrier) {
  static_assert(kArch >= 80, "mbarriers need sm_80");
  emulator::mbarrier_update(barrier, emulator::cluster_rank(), 1, 0);
}
template <int kArch = kTargetArch>
void mbarrier_arrive_remote(u64* barrier, u32 rank) {
  static_assert(kArch >= 90, "another block's shared memory needs sm_90");
  emulator::mbarrier_update(barrier, rank, 1, 0);
}
template <int kArch = kTargetArch>
void mbarrier_arrive_remote_release(u64* barrier, u32 rank) {
  mbarrier_arrive_remote<kArch>(barrier, rank);
}
template <bool kCounted, int kArch = kTargetArch>
void mbarrier_arrive_on_cp_async(u64* barrier) {
  static_assert(kArch >= 80, "cp.async needs sm_80");
  emulator::mbarrier_arrive_on_cp_async(barrier, kCounted);
}

template <int kArch = kTargetArch>
bool mbarrier_test_wait(u64* barrier, u32 parity) {
  static_assert(kArch >= 80, "mbarriers need sm_80");
  return emulator::mbarrier_poll(barrier, parity);
}
template <int kArch = kTargetArch>
bool mbarrier_try_wait(u64* barrier, u32 parity) {
  static_assert(kArch >= 90, "try-wait needs sm_90");
  return emulator::mbarrier_poll(barrier, parity);
}
template <int kArch = kTargetArch>
bool mbarrier_try_wait_acquire(u64* barrier, u32 parity) {
  return mbarrier_try_wait<kArch>(barrier, parity);
}

template <int kArch = kTargetArch>
void mbarrier_arrive_and_expect(u64* barrier, u32 bytes) {
  static_assert(kArch >= 90, "transactions need sm_90");
  emulator::mbarrier_update(barrier, emulator::cluster_rank(), 1, bytes);
}
template <int kArch = kTargetArch>
void mbarrier_arrive_and_expect_remote(u64* barrier, u32 bytes, u32 rank) {
  static_assert(kArch >= 90, "another block's shared memory needs sm_90");
  emulator::mbarrier_update(barrier, rank, 1, bytes);
}
template <int kArch = kTargetArch>
void mbarrier_expect(u64* barrier, u32 bytes) {
  static_assert(kArch >= 90, "transactions need sm_90");
  emulator::mbarrier_update(barrier, emulator::cluster_rank(), 0, bytes);
}
template <int kArch = kTargetArch>
void mbarrier_complete(u64* barrier, u32 bytes) {
  static_assert(kArch >= 90, "transactions need sm_90");
  emulator::mbarrier_update(barrier, emulator::cluster_rank(), 0, -bytes);
}
template <int kArch = kTargetArch>
void mbarrier_complete_remote(u64* barrier, u32 bytes, u32 rank) {
  static_assert(kArch >= 90, "another block's shared memory needs sm_90");
  emulator::mbarrier_update(barrier, rank, 0, -bytes);
}
template <int kArch = kTargetArch>
void store_remote_async(Vector<u32, 4>* target, u32 rank, const Vector<u32, 4>& value, u64* barrier) {
  static_assert(kArch >= 90, "another block's shared memory needs sm_90");
  emulator::store_remote_async(target, rank, value, barrier);
}

template <int kArch = kTargetArch>
void fence_barrier_init() {
  static_assert(kArch >= 90, "the barrier-init fence needs sm_90");
}
template <int kArch = kTargetArch>
void fence_async_proxy() {
  static_assert(kArch >= 90, "the async-proxy fence needs sm_90");
}

}  // namespace torch_mma::ptx
