// Measures each line of an operand, and chooses the power of two that scales it.
#pragma once

#include <gemm/residues/line.cuh>
#include <gemm/strided.cuh>
#include <primitives/warp.cuh>
#include <ptx/barrier.cuh>

namespace torch_mma {

// A block takes kLines lines, with a warp's worth of threads for each. Neighbours go whichever way is contiguous.
template <class Config>
struct Survey {
  using Source = typename Config::Source;
  using Real = RealOf<typename Source::Element>;
  static constexpr int kLines = Config::kLines, kParts = Source::kPlanes, kLoads = 128 / (kParts * sizeof(Real));
  static constexpr bool kIsWide = kSame<Real, double>;
  using Number = Real[kParts][1][1];

  struct Params {
    TORCH_MMA_FIELDS(SurveyParams);
  };

  template <class T>
  struct Moments {
    T mass, squares, peak;

    template <bool kHasPeak>
    TORCH_MMA_DEVICE void add(T x) {
      mass += x, squares = multiply_add(x, x, squares);
      if constexpr (kHasPeak) peak = larger(peak, x);
    }
    template <bool kHasPeak, class Other>
    TORCH_MMA_DEVICE void add(const Moments<Other>& other) {
      mass += other.mass, squares += other.squares;
      if constexpr (kHasPeak) peak = larger<T>(peak, other.peak);
    }

    // Those that decide.cuh weighs. It needs only lower bounds of the terms, so a 64-bit line may leave out its peak:
    // a heavy diagonal then spoils nothing. The subtractions err toward a less even line.
    TORCH_MMA_DEVICE Moments weighed() const {
      if constexpr (!kIsWide) return *this;
      return {larger(mass - peak - 0x1p-24 * mass, 0.0), squares - peak * peak + 0x1p-24 * squares, 0};
    }
  };

  template <class T>
  struct Sums {
    Moments<T> whole = {}, parts[2] = {};  // a real line has only the first
    Span span = {kNowhere, 0};

    TORCH_MMA_DEVICE void add(const Number& x, int k) {
      const Real y = magnitude(x);
      whole.template add<true>(y);
#pragma unroll
      for (int p = 0; p < kParts && kParts == 2; p++) parts[p].template add<kIsWide>(absolute(x[p][0][0]));
      if (kIsWide && y != 0) span = {smaller(span.first, k), k + 1};
    }
    template <class Other>
    TORCH_MMA_DEVICE void add(const Sums<Other>& other) {
      whole.template add<true>(other.whole);
#pragma unroll
      for (int p = 0; p < kParts && kParts == 2; p++) parts[p].template add<kIsWide>(other.parts[p]);
      if constexpr (kIsWide) span = hull(span, other.span);
    }
  };
  using Totals = Sums<double>;
  using Shared = Totals[kLines][kWarpSize];
  static_assert(sizeof(Shared) == Config::kSharedBytes, "the scheduler must know the shared memory's size");

  static TORCH_MMA_DEVICE void run(const Params& params) {
    const u32 thread = ptx::thread_index();
    const int line = params.is_k_major ? thread / kWarpSize : thread % kLines;
    const int lane = params.is_k_major ? thread % kWarpSize : thread / kLines;
    const auto place = params.work.template locate<u32>(ptx::block_index());
    const auto source = params.source.from(place.offset + kA, smaller(place[kRow] + line, params.rows - 1));
    ptx::await_previous_kernel();

    Totals own;
#pragma unroll 1
    for (int k = lane; k < int(params.k); k += kLoads * kWarpSize) {
      Number x[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; i++)
        source.template read<false>(x[i], k + i * kWarpSize, int(params.k) - k - i * kWarpSize);
      if constexpr (kIsWide) {
        add(own, x, k);
      } else {
        Sums<float> piece;  // most chips are slow in float64
        add(piece, x, k);
        own.add(piece);
      }
    }

    Shared& shared = *reinterpret_cast<Shared*>(ptx::shared_memory());
    shared[line][lane] = own;
    ptx::sync_block();
    const int row = place[kRow] + thread / kWarpSize;
    own = shared[thread / kWarpSize][thread % kWarpSize];
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      own.add(warp_shuffle(own, thread % kWarpSize ^ distance));
    }
    if (thread % kWarpSize == 0 && row < params.rows) record(own, params, place[kScaleA] + row);
  }

 private:
  // Within this range no square that matters, and no product of two steps, underflows or overflows.
  static constexpr double kLeastPeak = kIsWide ? 0x1p-400 : 0x1p-40, kMostPeak = 1 / kLeastPeak;
  static constexpr float kSlack = 0x1p-16f;  // for the rounding of the sums, and of the checks that use them

  // From 1 to 1.083 times the absolute value, with no square that could leave the range.
  static TORCH_MMA_DEVICE Real magnitude(const Number& x) {
    const Real real = absolute(x[0][0][0]), imag = absolute(x[kParts - 1][0][0]);
    if constexpr (kParts == 1) return real;
    return real < imag ? multiply_add(Real(0.41422), real, imag) : multiply_add(Real(0.41422), imag, real);
  }

  static TORCH_MMA_DEVICE void add(Sums<Real>& sums, const Number (&x)[kLoads], int k) {
#pragma unroll
    for (int i = 0; i < kLoads; i++) sums.add(x[i], k + i * kWarpSize);
  }

  static TORCH_MMA_DEVICE void record(const Totals& sums, const Params& params, i64 index) {
    LineRecord record = {{0, 0}, 0, 1};
    LineProfile profile = {{}, {0, 0, sums.span}};
    if (is_finite(sums.whole.mass) && kLeastPeak < sums.whole.peak && sums.whole.peak < kMostPeak) {
      const int exponent = int(bit_cast<u64>(sqrt(sums.whole.squares) * params.over_limit) >> 52) - 1022;
      const double unit = params.over_limit * power_of_two<double>(-exponent);
      const float root = sqrtf(params.k), h = params.part_margin, peaks = kIsWide ? 2 * h / root : 0;
      float squares = 0;
#pragma unroll
      for (int p = 0; p < kParts; p++) {
        const Moments<double> all = kParts == 2 ? sums.parts[p] : sums.whole, part = all.weighed();
        if (all.mass == 0) continue;
        const float u = float(part.mass * unit) / root * (1 - kSlack), own_squares = part.squares * unit * unit;
        profile.parts.level[p] = u - h;
        profile.parts.spread[p] = sqrtf((own_squares - u * u + h * h + peaks) * (1 + kSlack));
        squares += own_squares;
      }
      const Moments<double> whole = sums.whole.weighed();
      const float norm = sqrt(whole.squares) * unit;
      record = {{exponent, 0},
                1 / (kIsWide ? norm * norm : squares),
                float(whole.mass * unit) / (norm * root) * (1 - kSlack)};
      profile.extent.mass = sums.whole.mass * unit;
      profile.extent.peak = float(sums.whole.peak * unit) * (1 + 0x1p-20f);
    } else if (sums.whole.mass != 0) {
      record.evenness = 0;
      profile.extent.mass = bit_cast<float>(~0u);
    }
    ptx::store(params.records + index, record);
    ptx::store(&params.profiles[index].parts, profile.parts);
    ptx::store(&params.profiles[index].extent, profile.extent);
  }
};

}  // namespace torch_mma
