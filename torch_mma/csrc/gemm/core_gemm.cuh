// The product on CUDA cores, for any strides and dtype. Each thread keeps a small block of the result in registers and
// reads its operands straight from global memory, leaving their reuse to L1. The scheduler orders the threads so that
// neighbours read neighbouring addresses, whether along rows, columns, K or a batch axis.
#pragma once

#include <gemm/algebra.cuh>
#include <gemm/epilogue.cuh>
#include <gemm/strided.cuh>
#include <ptx/barrier.cuh>
#include <ptx/warp.cuh>

namespace torch_mma {

// The sum over each run of kLanes lanes, in a fixed order.
template <int kLanes>
TORCH_MMA_DEVICE float sum_lanes(float x) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    x += bit_cast<float>(ptx::shuffle_xor(bit_cast<u32>(x), distance));
  }
  return x;
}

// Calls body(item, lane, is_spare) with kLanes threads to an item. Spare threads repeat the last item, so that a warp
// stays whole for its shuffles.
template <int kThreads, int kLanes, class Body>
TORCH_MMA_DEVICE void for_each_item(i64 items, Body body) {
  constexpr int kItems = kThreads / kLanes;
  for (i64 first = i64{ptx::block_index()} * kItems; first < items; first += i64{ptx::block_count()} * kItems) {
    const i64 item = first + u32(ptx::thread_index()) / kLanes;
    body(smaller(item, items - 1), int(u32(ptx::thread_index()) % kLanes), item >= items);
  }
}

template <class Config>
struct CoreGemm {
  using Math = AlgebraOf<Config>;
  static constexpr int kM = Config::kTileM, kN = Config::kTileN, kLanes = Config::kLanes;
  static constexpr int kDepth = Config::kStepK;  // of K in one step; the lanes of an item take steps in turn
  using Block = float[Math::kParts][kM][kN];

  struct Params {
    Strided<typename Config::A> a;
    Strided<typename Config::B> b;
    i64 guard_end;  // an axis that was cut into runs has ragged places from here on
    Work<Config> work;
    Epilogue<typename Config::Out> epilogue;
  };

  static TORCH_MMA_DEVICE void run(const Params& params) {
    for_each_item<Config::kThreads, kLanes>(params.work.items_to_do(), [&](i64 item, int lane, bool is_spare) {
      const Place place = params.work.axes.template locate<typename Config::Index>(item);
      is_spare |= place[kGuard] >= params.guard_end;
      // A block at the edge moves inwards and repeats a few of its neighbour's results, so no load needs a check.
      const i64 row = smaller(place[kRow], params.epilogue.rows - kM);
      const i64 column = smaller(place[kColumn], params.epilogue.columns - kN);
      const i64 slice = Config::kSliced ? place[kSlice] : 0;
      const i64 first = params.work.first_step(slice), end = is_spare ? 0 : params.work.first_step(slice + 1);

      Block total = {};
      const auto a = params.a.from(place.offset + kA, row);
      const auto b = params.b.from(place.offset + kB, column);
      ptx::await_previous_kernel();
      if constexpr (Config::kPieceSteps == 0) {
        add_steps(total, a, b, first + lane, end);
      } else {
        // A long sum goes in pieces, so that its rounding errors grow more slowly. If even the pieces are many, each
        // starts from what the total lost of the one before.
        Block piece = {};
        for (i64 step = first + lane; step < end; step += Config::kPieceSteps * kLanes) {
          add_steps(piece, a, b, step, smaller(end, step + Config::kPieceSteps * kLanes));
          for_each_result([&](int part, int m, int n) {
            const float before = total[part][m][n], after = total[part][m][n] += piece[part][m][n];
            piece[part][m][n] = Config::kCompensated ? piece[part][m][n] - (after - before) : 0;
          });
        }
      }
      for_each_result([&](int part, int m, int n) { total[part][m][n] = sum_lanes<kLanes>(total[part][m][n]); });
      if (lane == 0 && !is_spare) write(total, params, place, row, column);
    });
  }

 private:
  using A = Strided<typename Config::A>;
  using B = Strided<typename Config::B>;

  template <class Body>
  static TORCH_MMA_DEVICE void for_each_result(Body body) {
#pragma unroll
    for (int i = 0; i < Math::kParts * kM * kN; i++) body(i / (kM * kN), i / kN % kM, i % kN);
  }

  static TORCH_MMA_DEVICE void add_steps(Block& block, const A& a, const B& b, i64 step, i64 end) {
#pragma unroll 1
    for (; step + (Config::kUnroll - 1) * kLanes < end; step += Config::kUnroll * kLanes) {
      add_round<false>(block, a, b, step, Config::kUnroll);
    }
    if (Config::kUnroll > 1 && step < end) add_round<true>(block, a, b, step, (int(end - step) + kLanes - 1) / kLanes);
  }

  // A round's loads all come first, to be in flight together. A short one reads its first step again, unused.
  template <bool kShort>
  static TORCH_MMA_DEVICE void add_round(Block& block, const A& a, const B& b, i64 step, int count) {
    constexpr int kSteps = larger(Config::kUnroll - kShort, 1);
    float x[kSteps][Config::A::kPlanes][kM][kDepth], y[kSteps][Config::B::kPlanes][kN][kDepth];
#pragma unroll
    for (int s = 0; s < kSteps; s++) {
      const i64 k = (step + (s < count ? s * kLanes : 0)) * kDepth;
      a.read(x[s], k), b.read(y[s], k);
    }
#pragma unroll
    for (int i = 0; i < kSteps * kDepth * Math::kTerms; i++) {
      const int s = i / (kDepth * Math::kTerms), d = i / Math::kTerms % kDepth, term = i % Math::kTerms;
      for_each_result([&](int sum, int m, int n) {
        const float left = x[s][Math::plane_a(sum, term)][m][d], right = y[s][Math::plane_b(sum, term)][n][d];
        if (s < count) block[sum][m][n] = fmaf(Math::sign(sum, term) < 0 ? -left : left, right, block[sum][m][n]);
      });
    }
  }

  static TORCH_MMA_DEVICE void write(const Block& block, const Params& params, const Place& place, i64 row,
                                     i64 column) {
    const auto corner = params.epilogue.corner(place, row, column);
#pragma unroll
    for (int m = 0; m < kM; m++) {
      Complex<float> results[kN];
#pragma unroll
      for (int n = 0; n < kN; n++) {
        const auto x = Math::template result<Math::kParts>([&](int part) { return block[part][m][n]; });
        results[n] = params.epilogue.finish(x, place, row + m, column + n);
      }
      params.epilogue.template store<true>(results, corner, m, 0);
    }
  }
};

// Ends a product whose K was sliced: adds the slices' float32 results in a fixed order, then runs the epilogue.
template <class Config>
struct JoinSlices {
  static constexpr int kParts = Config::Out::kParts, kColumns = 4 / kParts, kLanes = Config::kLanes;

  struct Params {
    const float* slices;  // interleaved, with rows padded to whole vectors; the kA track moves through one slice
    i64 slice_count, slice_stride, items;
    Axes<Config::kRank, kTracks> axes;
    Epilogue<typename Config::Out> epilogue;
  };

  // Neighbouring threads take neighbouring items, to read whole lines, so an item's lanes meet in shared memory.
  static TORCH_MMA_DEVICE void run(const Params& params) {
    constexpr int kItems = Config::kThreads / kLanes;
    const u32 thread = ptx::thread_index(), lane = thread / kItems;
    const i64 item = i64{ptx::block_index()} * kItems + thread % kItems;
    const Place place = params.axes.template locate<typename Config::Index>(smaller(item, params.items - 1));
    ptx::await_previous_kernel();
    Floats total = {};
#pragma unroll 1
    for (int first = lane; first < params.slice_count; first += Config::kRound * kLanes) {
      Floats pieces[Config::kRound] = {};  // their loads are in flight together
#pragma unroll
      for (int i = 0, slice = first; i < Config::kRound; i++, slice += kLanes) {
        const float* source = params.slices + slice * params.slice_stride + place[kA];
        if (slice < params.slice_count) pieces[i] = ptx::load_cache_global(reinterpret_cast<const Floats*>(source));
      }
#pragma unroll
      for (const Floats& piece : pieces) add(total, piece);
    }
    Floats* totals = reinterpret_cast<Floats*>(ptx::shared_memory()) + thread;
    if constexpr (kLanes > 1) {
      ptx::store(totals, total);
      ptx::sync_block();
    }
    if (lane > 0 || item >= params.items) return;
#pragma unroll
    for (int other = 1; other < kLanes; other++) add(total, ptx::load(totals + other * kItems));

    Complex<float> results[kColumns];
#pragma unroll
    for (int n = 0; n < kColumns; n++) {
      const Complex<float> x = {total[n * kParts], kParts == 2 ? total[n * kParts + kParts - 1] : 0};
      results[n] = params.epilogue.finish(x, place, place[kRow], place[kColumn] + n);
    }
    params.epilogue.store(results, params.epilogue.corner(place, place[kRow], place[kColumn]), 0, 0);
  }

 private:
  using Floats = Vector<float, 4>;

  static TORCH_MMA_DEVICE void add(Floats& total, const Floats& piece) {
#pragma unroll
    for (int i = 0; i < 4; i++) total[i] += piece[i];
  }
};

}  // namespace torch_mma
