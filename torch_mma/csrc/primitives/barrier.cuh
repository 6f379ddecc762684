// Barriers for part of a block, for a cluster, and for bytes in flight. A member that needs a newer chip is a template
// over the architecture, so that calling it fails to compile, and merely including this header does not.
#pragma once

#include <ptx/barrier.cuh>

namespace torch_mma {

// The hardware barriers that library code keeps for itself. The first is also the one behind __syncthreads.
enum class ReservedBarrier : u32 { kEpilogue, kTranspose, kTransform, kStreamK0, kStreamK1 };

// One of a block's 16 hardware barriers. It opens when `threads` threads, a multiple of 32, have arrived.
class NamedBarrier {
 public:
  static constexpr u32 kFirstUserBarrier = 5, kUserBarriers = 11;

  // Checks its arguments, which the constructors cannot.
  template <u32 kThreads, u32 kUserId>
  static TORCH_MMA_DEVICE NamedBarrier of() {
    static_assert(kThreads > 0 && kThreads <= 1024 && kThreads % kWarpSize == 0, "a named barrier counts whole warps");
    static_assert(kUserId < kUserBarriers, "user ids run from 0 to 10");
    return NamedBarrier(kThreads, kUserId);
  }
  TORCH_MMA_DEVICE NamedBarrier(u32 threads, u32 user_id) : threads_(threads), id_(kFirstUserBarrier + user_id) {}
  TORCH_MMA_DEVICE NamedBarrier(u32 threads, ReservedBarrier id) : threads_(threads), id_(static_cast<u32>(id)) {}

  TORCH_MMA_DEVICE void arrive() const { ptx::named_arrive(id_, threads_); }
  TORCH_MMA_DEVICE void arrive_and_wait() const { ptx::named_sync(id_, threads_); }
  TORCH_MMA_DEVICE u32 hardware_id() const { return id_; }

 private:
  u32 threads_, id_;
};

// An mbarrier: it lives in shared memory and ends a phase each time all its arrivals are in. Waits name a phase by its
// parity: 0 for the first. On a fresh barrier, a wait for parity 1 returns at once.
class ClusterBarrier {
 public:
  template <int kArch = kTargetArch>
  TORCH_MMA_DEVICE void init(u32 arrivals) {
    ptx::mbarrier_init<kArch>(&state_, arrivals);
  }
  // Due before the barrier's memory is used for anything else.
  template <int kArch = kTargetArch>
  TORCH_MMA_DEVICE void invalidate() {
    ptx::mbarrier_invalidate<kArch>(&state_);
  }

  template <int kArch = kTargetArch>
  TORCH_MMA_DEVICE void arrive() {
    ptx::mbarrier_arrive<kArch>(&state_);
  }
  // Arrives on this barrier's twin in block `rank` of the cluster. It publishes no writes to that block.
  template <int kArch = kTargetArch>
  TORCH_MMA_DEVICE void arrive(u32 rank, bool predicate = true) {
    if (predicate) ptx::mbarrier_arrive_remote<kArch>(&state_, rank);
  }
  // The same, and this thread's earlier writes are visible there after `wait_and_acquire`.
  template <int kArch = kTargetArch>
  TORCH_MMA_DEVICE void release_and_arrive(u32 rank, bool predicate = true) {
    if (predicate) ptx::mbarrier_arrive_remote_release<kArch>(&state_, rank);
  }
  // Holds the phase open until this thread's earlier cp.async copies have landed. It is not one of `init`'s arrivals.
  template <int kArch = kTargetArch>
  TORCH_MMA_DEVICE void hold_for_cp_async() {
    ptx::mbarrier_arrive_on_cp_async<false, kArch>(&state_);
  }
  // Makes one of `init`'s arrivals when those copies have landed.
  template <int kArch = kTargetArch>
  TORCH_MMA_DEVICE void arrive_after_cp_async() {
    ptx::mbarrier_arrive_on_cp_async<true, kArch>(&state_);
  }

  // Whether the phase is over, at once. False if `predicate` is.
  template <int kArch = kTargetArch>
  TORCH_MMA_DEVICE bool test_wait(u32 parity, bool predicate = true) {
    return predicate && ptx::mbarrier_test_wait<kArch>(&state_, parity);
  }
  // Whether the phase is over, after sleeping on it for as long as the chip sees fit.
  template <int kArch = kTargetArch>
  TORCH_MMA_DEVICE bool try_wait(u32 parity) {
    return ptx::mbarrier_try_wait<kArch>(&state_, parity);
  }
  template <int kArch = kTargetArch>
  TORCH_MMA_DEVICE void wait(u32 parity) {
    if constexpr (kArch >= 90) {
      while (!try_wait<kArch>(parity)) continue;
    } else {
      while (!test_wait<kArch>(parity)) continue;
    }
  }
  template <int kArch = kTargetArch>
  TORCH_MMA_DEVICE void wait_and_acquire(u32 parity) {
    while (!ptx::mbarrier_try_wait_acquire<kArch>(&state_, parity)) continue;
  }

  TORCH_MMA_DEVICE u64* state() { return &state_; }

 protected:
  u64 state_;
};

// An mbarrier whose phase also waits for the bytes it was told to expect. TMA completes bytes by itself.
class TransactionBarrier : public ClusterBarrier {
 public:
  template <int kArch = kTargetArch>
  TORCH_MMA_DEVICE void arrive_and_expect(u32 bytes) {
    ptx::mbarrier_arrive_and_expect<kArch>(&state_, bytes);
  }
  template <int kArch = kTargetArch>
  TORCH_MMA_DEVICE void arrive_and_expect(u32 bytes, u32 rank, bool predicate = true) {
    if (predicate) ptx::mbarrier_arrive_and_expect_remote<kArch>(&state_, bytes, rank);
  }
  template <int kArch = kTargetArch>
  TORCH_MMA_DEVICE void expect(u32 bytes) {
    ptx::mbarrier_expect<kArch>(&state_, bytes);
  }
  // Neither form orders any memory access.
  template <int kArch = kTargetArch>
  TORCH_MMA_DEVICE void complete(u32 bytes) {
    ptx::mbarrier_complete<kArch>(&state_, bytes);
  }
  template <int kArch = kTargetArch>
  TORCH_MMA_DEVICE void complete(u32 bytes, u32 rank, bool predicate = true) {
    if (predicate) ptx::mbarrier_complete_remote<kArch>(&state_, bytes, rank);
  }
};

using ptx::fence_async_proxy;
using ptx::fence_barrier_init;

}  // namespace torch_mma
