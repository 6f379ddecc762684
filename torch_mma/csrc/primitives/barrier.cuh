// Barriers for part of a block, for a cluster, and for bytes in flight.
#pragma once

#include <ptx/barrier.cuh>

namespace torch_mma {

// An mbarrier: it lives in shared memory and flips its phase each time all its arrivals are in.
class ClusterBarrier {
 public:
  TORCH_MMA_DEVICE void init(u32 arrivals) { ptx::mbarrier_init(&state_, arrivals); }
  TORCH_MMA_DEVICE void arrive() { ptx::mbarrier_arrive(&state_); }
  // Arrives on this barrier's twin in block `rank` of the cluster.
  TORCH_MMA_DEVICE void arrive(u32 rank, bool predicate) {
    if (predicate) ptx::mbarrier_arrive_remote(&state_, rank);
  }
  TORCH_MMA_DEVICE void wait(u32 parity) {
    while (!ptx::mbarrier_try_wait(&state_, parity)) {
    }
  }
  TORCH_MMA_DEVICE u64* state() { return &state_; }

 protected:
  u64 state_;
};

// An mbarrier whose phase also waits for the bytes it was told to expect.
class TransactionBarrier : public ClusterBarrier {
 public:
  TORCH_MMA_DEVICE void arrive_and_expect(u32 bytes) { ptx::mbarrier_arrive_and_expect(&state_, bytes); }
};

}  // namespace torch_mma
