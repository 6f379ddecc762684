// Named barriers, the cluster barrier and mbarriers.
#include "machine.h"

namespace torch_mma::emulator {
namespace {

constexpr u64 kMbarrierMark = 0xFFBAFFBAFFBAFFBA;  // in shared memory, while the state is in Block::mbarriers
constexpr int kMaxCount = (1 << 20) - 1;

// Whole warps arrive. `threads` is 0 for all that have not exited.
void arrive(u32 id, u32 threads, bool wait) {
  struct Arrival {
    u32 id, threads, generation;
  } own{id, threads};
  gather("the rest of its warp at a barrier", kFullWarpMask, &own, [](void* const* operands) {
    const auto lanes = reinterpret_cast<Arrival* const*>(operands);
    const Arrival first = *lanes[__builtin_ctz(self->warp->live)];
    NamedBarrier& barrier = self->block->named[first.id];
    for (int i = 0; i < kWarpSize; i++) {
      if (!lanes[i]) continue;
      if (lanes[i]->id != first.id) fail("one warp's lanes arrive at barriers %u and %u", first.id, lanes[i]->id);
      lanes[i]->generation = barrier.generation;
    }
    if (barrier.arrived && barrier.expected != first.threads) fail("thread counts differ at barrier %u", first.id);
    barrier.expected = first.threads;
    barrier.arrived += kWarpSize;
    release_if_complete(barrier);
  });
  const u32& generation = self->block->named[id].generation;
  const char* what = id >= kNamedBarriers ? "its warpgroup" : threads ? "a named barrier" : "sync_block";
  if (wait && generation == own.generation) await_change(generation, what);
}

void arrive_named(u32 id, u32 threads, bool wait) {
  if (id >= kNamedBarriers || threads == 0 || threads % kWarpSize)
    fail("there is no barrier %u of %u threads", id, threads);
  arrive(id, threads, wait);
}

}  // namespace

void release_if_complete(NamedBarrier& barrier) {
  if (barrier.arrived < (barrier.expected ? barrier.expected : self->block->live_warps * kWarpSize)) return;
  barrier.arrived = 0;
  barrier.generation++;
}

void sync_block() { arrive(0, 0, true); }
bool sync_block_or(bool predicate) {
  const u32 generation = self->block->named[0].generation;
  u32& last_true = self->block->true_votes[generation % 2];
  if (predicate) last_true = generation + 1;
  sync_block();
  return last_true == generation + 1;
}
void named_arrive(u32 id, u32 threads) { arrive_named(id, threads, false); }
void named_sync(u32 id, u32 threads) { arrive_named(id, threads, true); }

void sync_warpgroup() { arrive(kNamedBarriers + self->index / kWarpgroupThreads, kWarpgroupThreads, true); }

void release_cluster_if_complete() {
  if (cluster.arrived < cluster.live_threads) return;
  cluster.arrived = 0;
  cluster.generation++;
}

void sync_cluster() {
  cluster.arrived++;
  release_cluster_if_complete();
  if (cluster.arrived) await_change(cluster.generation, "sync_cluster");
}

void mbarrier_init(u64* barrier, u32 arrivals) {
  if (arrivals < 1 || arrivals > kMaxCount) fail("an mbarrier cannot count %u arrivals", arrivals);
  Mbarrier& state = self->block->mbarriers[shared_offset(barrier, 8, 8)];
  state = {int(arrivals), int(arrivals), 0, 0, state.changes + 1};
  *barrier = kMbarrierMark;
}

void mbarrier_invalidate(u64* barrier) {
  if (!find_mbarrier(barrier, cluster_rank()).in_flight.empty()) fail("the mbarrier still has copies in flight");
  memset(barrier, kGarbage, sizeof(*barrier));
}

Mbarrier& find_mbarrier(const u64* barrier, u32 rank) {
  const u32 offset = shared_offset(barrier, 8, 8);
  Block& block = living_block(rank);
  if (*reinterpret_cast<u64*>(block.shared + offset) != kMbarrierMark) {
    fail("the mbarrier at byte %u of block %u is not initialised, or was overwritten", offset, block.index);
  }
  return block.mbarriers[offset];
}

void update(Mbarrier& barrier, int arrivals, int bytes) {
  cluster.idle_rounds = 0;
  barrier.missing_bytes += bytes;
  barrier.missing_arrivals -= arrivals;
  if (barrier.missing_arrivals < 0) fail("more than the mbarrier's %d arrivals in one phase", barrier.arrivals);
  if (std::abs(barrier.missing_bytes) > kMaxCount) fail("an mbarrier cannot count %d bytes", barrier.missing_bytes);
  if (barrier.missing_arrivals || barrier.missing_bytes) return;
  barrier.missing_arrivals = barrier.arrivals;
  barrier.parity ^= 1;
  barrier.changes++;
}

void mbarrier_update(u64* barrier, u32 rank, int arrivals, int bytes) {
  update(find_mbarrier(barrier, rank), arrivals, bytes);
}

void signal_later(Mbarrier& barrier, std::function<void()> work) {
  barrier.in_flight.push_back(std::move(work));
  barrier.changes++;
}

void mbarrier_arrive_on_cp_async(u64* barrier, bool counted) {
  Mbarrier& state = find_mbarrier(barrier, cluster_rank());
  state.missing_arrivals += !counted;
  signal_later(state, [&state, thread = self, issued = self->copies_issued] {
    finish_copies(*thread, issued);
    update(state, 1, 0);
  });
}

void store_remote_async(Vector<u32, 4>* target, u32 rank, const Vector<u32, 4>& value, u64* barrier) {
  Mbarrier& state = find_mbarrier(barrier, rank);
  void* remote = memset(twin(target, 16, rank), kGarbage, 16);
  signal_later(state, [&state, remote, value] {
    memcpy(remote, &value, 16);
    update(state, 0, -16);
  });
}

bool mbarrier_poll(u64* barrier, u32 parity) {
  if (parity > 1) fail("a parity of %u", parity);
  Mbarrier& state = find_mbarrier(barrier, cluster_rank());
  while (state.parity == parity && !state.in_flight.empty()) {
    state.in_flight.front()();
    state.in_flight.pop_front();
  }
  if (state.parity != parity) return true;
  await_change(state.changes, "an mbarrier", true);
  return false;
}

}  // namespace torch_mma::emulator
