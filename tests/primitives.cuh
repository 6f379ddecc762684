// Kernels for test_primitives.py: they make the calls of the public headers that the ops do not.
#pragma once

#include <gemm/planar_iterator.cuh>
#include <primitives/barrier.cuh>
#include <primitives/io.cuh>
#include <primitives/warp.cuh>

namespace torch_mma {

struct ProbeParams {
  const i32* input;
  i32* output;
};

// Walks a planar iterator over a real one of its own: tiles of one number, 10 apart along rows and 100 along K.
template <class Config>
struct PlanarWalk {
  using Params = ProbeParams;
  struct Real {
    using Fragment = i32;
    const i32* at;
    int k_group;
    TORCH_MMA_DEVICE void move_elements(int elements) { at += elements; }
    TORCH_MMA_DEVICE void move_tiles(int along_rows, int along_k) { at += 10 * along_rows, k_group += along_k; }
    TORCH_MMA_DEVICE void set_k_group(int group) { k_group = group; }
    TORCH_MMA_DEVICE void load(i32& fragment, int offset) const { fragment = ptx::load(at + 100 * k_group + offset); }
  };

  static TORCH_MMA_DEVICE void run(const Params& params) {
    ptx::await_previous_kernel();
    if (ptx::thread_index() != 0) return;
    PlanarIterator<Real> iterator({params.input + 1000, 0}, Config::kImaginaryOffset);
    typename PlanarIterator<Real>::Fragment fragment;
    i32* next = params.output;
    const auto note = [&] { store(next++, fragment.real()), store(next++, fragment.imag()); };
    iterator.move_elements(5), iterator.move_elements(-2), iterator.load(fragment), note();
    iterator.move_tiles(3, 2), iterator.move_tiles(-1, -1), iterator.load(fragment), note();
    iterator.set_k_group(4), iterator.load(fragment, 1), note();
    iterator.load_tile(fragment, -2, 1, 2), note();
    iterator.load(fragment), note();
  }
};

// One thread in each of two blocks takes its barriers through their states, and notes what it sees.
template <class Config>
struct BarrierStates {
  using Params = ProbeParams;
  struct Shared {
    i32 copied[2];
    ClusterBarrier arrivals, copies;
    TransactionBarrier bytes;
  };

  static TORCH_MMA_DEVICE void run(const Params& params) {
    ptx::await_previous_kernel();
    if (ptx::thread_index() != 0) return;
    auto& [copied, arrivals, copies, bytes] = *reinterpret_cast<Shared*>(ptx::shared_memory());
    const u32 other = ptx::cluster_rank() ^ 1;
    i32* next = params.output + ptx::block_index() * Config::kNotes;
    const auto note = [&](i32 value) { store(next++, value); };
    arrivals.init(2);
    copies.init(1);
    bytes.init(1);
    fence_barrier_init();
    fence_async_proxy();
    ptx::sync_cluster();

    note(arrivals.test_wait(1));
    note(arrivals.test_wait(1, false));
    arrivals.arrive();
    arrivals.arrive(other, false);
    bytes.expect(48);
    bytes.arrive();
    bytes.complete(16);
    bytes.complete(32, other, false);
    ptx::sync_cluster();
    note(arrivals.test_wait(0));
    note(bytes.test_wait(0));
    ptx::sync_cluster();
    arrivals.arrive(other, true);
    bytes.complete(32, other);
    arrivals.wait(0);
    bytes.wait(0);
    note(arrivals.try_wait(0));

    bytes.arrive_and_expect(8);
    note(bytes.test_wait(1));
    bytes.complete(8);
    bytes.wait(1);

    ptx::cp_async<4>(&copied[0], params.input);
    copies.arrive_after_cp_async();
    copies.wait(0);
    note(copied[0]);
    ptx::cp_async<4>(&copied[1], params.input + 1);
    copies.hold_for_cp_async();
    note(copies.test_wait(1));
    copies.arrive();
    copies.wait(1);
    note(copied[1]);

    ptx::sync_cluster();
    arrivals.invalidate();
    copies.invalidate();
    bytes.invalidate();
    note(NamedBarrier::of<32, 0>().hardware_id());
    note(NamedBarrier::of<32, 10>().hardware_id());
    note(NamedBarrier(32, ReservedBarrier::kEpilogue).hardware_id());
    note(NamedBarrier(32, ReservedBarrier::kStreamK1).hardware_id());
  }
};

// Each thread copies one vector.
template <class Config>
struct CopyVectors {
  using Item = Vector<typename Config::T, Config::kSize>;
  struct Params {
    const Item* input;
    Item* output;
  };

  static TORCH_MMA_DEVICE void run(const Params& params) {
    ptx::await_previous_kernel();
    const int i = ptx::thread_index();
    if constexpr (Config::kCacheGlobal) {
      store_cache_global(params.output + i, load_cache_global(params.input + i));
    } else {
      store(params.output + i, load(params.input + i));
    }
  }
};

// Every lane of a constant mask stores its own copy of the sum.
template <class Config>
struct SumLanes {
  using Params = ProbeParams;

  static TORCH_MMA_DEVICE void run(const Params& params) {
    ptx::await_previous_kernel();
    const int lane = ptx::thread_index() & kLaneIndexBits;
    typename Config::T value = load(params.input + lane);
    if (Config::kMask >> lane & 1) value = warp_reduce<Sum>(value, Config::kMask);
    store(params.output + lane, i32(value));
  }
};

// One call, which some chips or all must refuse.
template <class Config>
struct OneCall {
  using Params = ProbeParams;

  static TORCH_MMA_DEVICE void run(const Params&) {
    auto& barrier = *reinterpret_cast<typename Config::Barrier*>(ptx::shared_memory());
    if constexpr (Config::kCall == 0) barrier.init(1);
    if constexpr (Config::kCall == 1) barrier.try_wait(0);
    if constexpr (Config::kCall == 2) barrier.arrive(1, true);
    if constexpr (Config::kCall == 3) barrier.arrive_and_expect(16);
    if constexpr (Config::kCall == 4) NamedBarrier::of<12 * Config::kCall, 0>();
    if constexpr (Config::kCall == 5) NamedBarrier::of<32, 6 + Config::kCall>();
    if constexpr (Config::kCall == 6) warp_reduce<typename Config::Op>(1.0f);
  }
};

}  // namespace torch_mma
