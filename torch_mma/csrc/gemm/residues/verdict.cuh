// For 64-bit data that is not even. An int8 product of magnitudes, rounded down, has given a lower bound of each
// element's (|A||B|)_ij. A tile fails if rounding may harm one of its elements by more than the allowed share of that.
//
// A complex product has two. With m the greater part of a number and s the lesser, both the real and the imaginary part
// of a term have magnitudes of at least s m' + m s'.
#pragma once

#include <gemm/residues/line.cuh>
#include <gemm/tile_order.cuh>
#include <ptx/barrier.cuh>

namespace torch_mma {

// The kA track moves through the product of magnitudes, and the kB track through the verdicts.
template <class Config>
struct Verdict {
  static constexpr int kSide = Config::kSide, kRowsAtOnce = Config::kThreads / kSide;

  struct Params {
    TORCH_MMA_FIELDS(VerdictParams);
  };

  static TORCH_MMA_DEVICE void run(const Params& params) {
    if (!params.work.gate.is_open()) return;
    const int thread = ptx::thread_index();
    const auto place = params.work.template locate<u32>(ptx::block_index());
    const int top = place[kRow], left = place[kColumn],
              column = smaller(left + thread % kSide, int(params.columns) - 1);
    const LineProfile& b_profile = params.b_profiles[place[kScaleB] + column];
    const Extent b = ptx::load(&b_profile.extent);
    const bool is_b_pure = ptx::load(&b_profile.parts).is_pure();
    bool fails = false;
#pragma unroll 8
    for (int i = thread / kSide; i < kSide; i += kRowsAtOnce) {
      const int row = smaller(top + i, int(params.rows) - 1);
      const LineProfile& a_profile = params.a_profiles[place[kScaleA] + row];
      const Extent a = ptx::load(&a_profile.extent);
      const u8* sum = params.magnitudes + place[kA] + line_position(row) * params.pitch + line_position(column);
      float terms = Modulus::magnitude(ptx::load(sum));
      if constexpr (Config::kTwins == 2) {
        const bool is_pure = is_b_pure || ptx::load(&a_profile.parts).is_pure();
        terms = complex_terms(terms, Modulus::magnitude(ptx::load(sum + params.plane_stride)), is_pure);
      }
      // Lines whose nonzeros never meet do no harm, unless one has a NaN.
      const Span shared = overlap(a.span, b.span);
      const float harm = (a.mass + b.mass) * (shared.first < shared.end ? params.harm_weight : 0);
      fails |= !(harm <= terms * a.peak * b.peak);
    }

    u32& failures = *reinterpret_cast<u32*>(ptx::shared_memory());
    if (thread == 0) failures = 0;
    ptx::sync_block();
    if (fails) ptx::atomic_or(&failures, 1);
    ptx::sync_block();
    if (thread > 0) return;
    ptx::store(params.verdicts + place[kB] + top / kSide * params.verdict_pitch + left / kSide, u8(failures));
    if (failures) ptx::atomic_add(params.state, 1);
  }

 private:
  // If a line is pure, the greater sum is m m', which bounds the moduli's terms. The other bounds each part's, whose
  // share is twice as large.
  static TORCH_MMA_DEVICE float complex_terms(float x, float y, bool is_pure) {
    return is_pure ? fminf(fmaxf(x, y), 2 * fminf(x, y)) : x + y;
  }
};

}  // namespace torch_mma
