// The mma.sync product, for the Volta, Turing and Ampere macros. All warps copy tiles to shared memory, and all
// multiply. 16-bit planes are used as they are. 32-bit numbers, on the direct route, are split into TF32 in registers.
#pragma once

#include <gemm/algebra.cuh>
#include <gemm/macros.cuh>
#include <gemm/warp_store.cuh>
#include <ptx/barrier.cuh>

namespace torch_mma {

// One operand, from global memory to the registers of a macro.
template <class Config, class Macro, class Source, bool kIsA, int kThreads>
struct WarpOperand {
  static constexpr int kRows = kIsA ? Config::kTileM : Config::kTileN, kLevels = Config::kSplit ? 2 : 1;
  using Layout = SharedTile<Source, kRows, Config::kTileK>;
  using Copy = TileCopy<Source, kRows, Config::kTileK, kThreads>;
  using Reader = typename Macro::template Reader<Source, kIsA>;
  using Iterator = PlanarIterator<FragmentIterator<Layout, Reader>, Strided<Source>::kTensors>;
  static constexpr int kWords = Reader::kRegisters / Layout::kWidth;

  u32 word[kLevels][Source::kPlanes][kWords];  // high, then low

  static TORCH_MMA_DEVICE Iterator iterator(const typename Source::Element* tile, int row) {
    return {{tile, row}, Layout::kElements};
  }

  TORCH_MMA_DEVICE void load(const Iterator& iterator, int row_tile) {
    constexpr bool kDirect = kSame<typename Source::Element, float>;
#pragma unroll
    for (int level = 0; level < (kDirect ? 1 : kLevels); level++) {
      typename Iterator::Fragment fragment;
      iterator.load_tile(fragment, row_tile, level * kSplitRun / Macro::kK);
#pragma unroll
      for (int i = 0; i < Source::kPlanes * kWords; i++) {
        const u32 bits = fragment.plane[i / Reader::kRegisters].word[i % Reader::kRegisters];
        if constexpr (kDirect) {
          const float x = bit_cast<float>(bits), high = ptx::round_to_tf32(x);
          word[kLevels - 1][i / kWords][i % kWords] = bit_cast<u32>(x - high);
          word[0][i / kWords][i % kWords] = bit_cast<u32>(high);
        } else {
          word[level][i / kWords][i % kWords] = bits;
        }
      }
    }
  }
};

template <class Config, template <class> class MacroOf>
struct WarpGemm {
  using Macro = MacroOf<Config>;
  using Math = AlgebraOf<Config>;
  using Element = typename Config::Element;

  static constexpr int kWarpsN = Config::kTileN / Config::kWarpN;
  static constexpr int kThreads = Config::kTileM / Config::kWarpM * kWarpsN * kWarpSize;
  static constexpr int kRepeatM = Config::kWarpM / Macro::kM, kRepeatN = Config::kWarpN / Macro::kN;
  static constexpr int kAccumulators = Config::kSplit ? Math::kParts : Math::kSums;
  using Accumulators = float[kAccumulators][kRepeatM][kRepeatN][Macro::kOutputs];

  using A = WarpOperand<Config, Macro, typename Config::A, true, kThreads>;
  using B = WarpOperand<Config, Macro, typename Config::B, false, kThreads>;

  struct Stage {
    Element a[A::Copy::kElements], b[B::Copy::kElements];
  };
  // The strips take over the stages' memory.
  using Strip = ResultStrip<typename Config::Out, Math::kParts, Config::kWarpN>;
  static_assert(larger(Config::kStages * sizeof(Stage), kThreads / kWarpSize * sizeof(Strip)) == Config::kSharedBytes,
                "the scheduler must know the shared memory's size");

  struct Params {
    Strided<typename Config::A> a;
    Strided<typename Config::B> b;
    i64 k;
    Work<Config> work;
    TileOrder order;
    Epilogue<typename Config::Out> epilogue;
  };

  static TORCH_MMA_DEVICE void run(const Params& params) {
    if constexpr (Config::kGate == kAlways) {
      compute_tile(params, ptx::block_index());
    } else {  // a gated kernel may have nothing to do, and then a few looping blocks are sooner over
      const u32 tiles = params.work.items_to_do();
      for (u32 index = ptx::block_index(); index < tiles; index += ptx::block_count()) {
        compute_tile(params, index);
        ptx::sync_block();
      }
    }
  }

 private:
  static TORCH_MMA_DEVICE void compute_tile(const Params& params, u32 index) {
    Accumulators accumulators = {};
    accumulate(accumulators, params, params.order.tile(params.work, index));
    // The shuffles tell the compiler that a warp's threads agree, and keep it from working out the output's addresses
    // early and holding them in registers during the main loop.
    const Tile tile = params.order.tile(params.work, ptx::shuffle(index, 0));
    write(accumulators, params, tile, ptx::shuffle(ptx::thread_index() / kWarpSize, 0));
  }

  static TORCH_MMA_DEVICE Position warp_corner(u32 warp = u32(ptx::thread_index()) / kWarpSize) {
    return {int(warp / kWarpsN * Config::kWarpM), int(warp % kWarpsN * Config::kWarpN)};
  }

  static TORCH_MMA_DEVICE void accumulate(Accumulators& accumulators, const Params& params, const Tile& tile) {
    Stage* stages = reinterpret_cast<Stage*>(ptx::shared_memory());
    const int row = tile.row * Config::kTileM, column = tile.column * Config::kTileN;
    const int k = tile.first_step * Config::kTileK;
    typename A::Copy a(params.a.from(tile.place.offset + kA, row), params.epilogue.rows - row, k);
    typename B::Copy b(params.b.from(tile.place.offset + kB, column), params.epilogue.columns - column, k);
    // What is left of this tile's slice of K, to copy.
    int depth = smaller(int(params.k) - k, tile.steps * Config::kTileK);
    ptx::await_previous_kernel();

    if constexpr (Config::kAsync) {
      const auto copy = [&](int stage) {
        if (depth > 0) a.copy_async(stages[stage].a, depth), b.copy_async(stages[stage].b, depth);
        ptx::cp_async_commit();
        depth -= Config::kTileK;
      };
#pragma unroll 1
      for (int stage = 0; stage < Config::kStages - 1; stage++) copy(stage);
      int stage = 0, spent = Config::kStages - 1;
      for_each_step<Config::kRunSteps>(accumulators, tile.steps, [&] {
        ptx::cp_async_wait<Config::kStages - 2>();
        ptx::sync_block();  // this stage has landed for all, and all are done with the last
        multiply(accumulators, stages[stage], [&] { copy(spent); });
        spent = stage, stage = stage + 1 == Config::kStages ? 0 : stage + 1;
      });
      ptx::sync_block();
    } else {
      static_assert(Config::kStages == 2, "copies through registers fill one stage while the other is multiplied");
      int step = 0;
      for_each_step<Config::kRunSteps>(accumulators, tile.steps + 1, [&] {
        typename A::Copy::Registers next_a;
        typename B::Copy::Registers next_b;
        a.fetch(next_a, depth), b.fetch(next_b, depth);
        if (step > 0) multiply(accumulators, stages[~step & 1], [] {});
        a.deposit(stages[step & 1].a, next_a, depth), b.deposit(stages[step & 1].b, next_b, depth);
        ptx::sync_block();
        step++, depth -= Config::kTileK;
      });
    }
  }

  // Calls `meanwhile` once, when the first fragments are on their way.
  template <class Meanwhile>
  static TORCH_MMA_DEVICE void multiply(Accumulators& accumulators, const Stage& stage, Meanwhile meanwhile) {
    auto fragments_a = A::iterator(stage.a, warp_corner().row);
    auto fragments_b = B::iterator(stage.b, warp_corner().column);
    // Given several groups of K at once, the compiler overlaps so many pieces that large tiles run out of registers.
    constexpr int kUnrolled = Config::kOneGroupAtOnce ? 1 : Config::kTileK / Macro::kK;
    if (Config::kOneGroupAtOnce) meanwhile();
#pragma unroll kUnrolled
    for (int k = 0; k < Config::kTileK; k += Macro::kK) {
      if (Config::kSplit && sizeof(Element) == 2 && k / kSplitRun % 2) continue;  // low halves
      fragments_a.set_k_group(k / Macro::kK), fragments_b.set_k_group(k / Macro::kK);
      B b[kRepeatN];
#pragma unroll
      for (int n = 0; n < kRepeatN; n++) b[n].load(fragments_b, n);
#pragma unroll
      for (int m = 0; m < kRepeatM; m++) {
        A a;
        a.load(fragments_a, m);
        if (!Config::kOneGroupAtOnce && k == 0 && m == 0) meanwhile();
#pragma unroll
        for (int sum = 0; sum < Math::kSums; sum++) add_sum(accumulators, sum, m, a, b);
      }
    }
  }

  static TORCH_MMA_DEVICE void add_sum(Accumulators& accumulators, int sum, int m, const A& a, const B (&b)[kRepeatN]) {
    if constexpr (Config::kSplit) {
      float pieces[kRepeatN][Macro::kOutputs] = {};
#pragma unroll
      for (int product = 0; product < kSplitProducts; product++) {
        add_terms(pieces, sum, a, level_a(product), b, level_b(product));
      }
#pragma unroll
      for (int i = 0; i < kRepeatN * Macro::kOutputs; i++) {
        const int n = i / Macro::kOutputs, j = i % Macro::kOutputs;
        Math::fold(sum, pieces[n][j], accumulators[0][m][n][j], accumulators[kAccumulators - 1][m][n][j]);
      }
    } else {
      add_terms(accumulators[sum][m], sum, a, 0, b, 0);
    }
  }

  static TORCH_MMA_DEVICE void add_terms(float (&d)[kRepeatN][Macro::kOutputs], int sum, const A& a, int a_level,
                                         const B (&b)[kRepeatN], int b_level) {
#pragma unroll
    for (int term = 0; term < Math::kTerms; term++) {
      u32 signed_a[A::kWords];
#pragma unroll
      for (int i = 0; i < A::kWords; i++) {
        signed_a[i] = a.word[a_level][Math::plane_a(sum, term)][i] ^ (Math::sign(sum, term) < 0 ? Macro::kSignBits : 0);
      }
#pragma unroll
      for (int n = 0; n < kRepeatN; n++) Macro::multiply(d[n], signed_a, b[n].word[b_level][Math::plane_b(sum, term)]);
    }
  }

  static TORCH_MMA_DEVICE void write(const Accumulators& accumulators, const Params& params, const Tile& tile,
                                     int warp) {
    Strip& strip = reinterpret_cast<Strip*>(ptx::shared_memory())[warp];
    const int top = tile.row * Config::kTileM + warp_corner(warp).row;
    const int left = tile.column * Config::kTileN + warp_corner(warp).column;
#pragma unroll
    for (int m = 0; m < kRepeatM; m++) {
      if (top + m * Macro::kM >= params.epilogue.rows || left >= params.epilogue.columns) break;
#pragma unroll
      for (int pair = 0; pair < kRepeatN * Macro::kOutputs; pair += 2) {
        const int n = pair / Macro::kOutputs, i = pair % Macro::kOutputs;
        const auto result = [&](int j) {
          return Math::template result<kAccumulators>([&](int which) { return accumulators[which][m][n][j]; });
        };
        strip.put(Macro::output(i).row, n * Macro::kN + Macro::output(i).column, result(i), result(i + 1));
      }
      strip.flush(params.epilogue, tile.place, top + m * Macro::kM, left);
    }
  }
};

template <class Config>
using VoltaGemm = WarpGemm<Config, Volta>;
template <class Config>
using TuringGemm = WarpGemm<Config, Turing>;
template <class Config>
using AmpereGemm = WarpGemm<Config, Ampere>;
template <class Config>
using DirectGemm = WarpGemm<Config, AmpereTf32>;

}  // namespace torch_mma
