// A warp's share of the float64 kernel: its fragments, their products, and the totals of a long sum.
#pragma once

#include <gemm/epilogue.cuh>
#include <gemm/tile_order.cuh>
#include <ptx/mma.cuh>

namespace torch_mma {

// A complex product is laid out as a real one, so that a number goes from shared memory to its registers in one load.
// With g = lane / 4 and t = lane % 4, an instruction takes:
//
//   complex   A                                              B                               results
//   neither   rows g, g + 8                                  column g                        16 x 8
//   A         row g: re, and as row g + 8, im                column g                         8 x 8
//   B         rows g, g + 8                                  column g / 2: re or im          16 x 4
//   both      row g: (re, -im), and as row g + 8, (im, re)   column g: (re, im) along K       8 x 8
template <class Config>
struct Float64Warp {
  static constexpr bool kComplexA = Config::A::kPlanes == 2, kComplexB = Config::B::kPlanes == 2;
  static constexpr bool kBoth = kComplexA && kComplexB;
  static constexpr int kM = kComplexA ? 8 : 16, kN = kComplexB && !kComplexA ? 4 : 8;
  static constexpr int kK = Config::kMacroK / (kBoth ? 2 : 1);
  static constexpr int kRepeatM = Config::kWarpM / kM, kRepeatN = Config::kWarpN / kN, kRepeatK = kK / 4;
  static constexpr int kResults = kM * kN / kWarpSize;  // of one instruction, in each lane
  static constexpr int kSums = kRepeatM * kRepeatN * 4;
  static_assert(kK >= 4, "each lane holds whole numbers");

  using Sums = double[kSums];
  struct Fragments {
    double a[kRepeatM][kRepeatK][2], b[kRepeatN][kRepeatK][kBoth ? 2 : 1];
  };

  // `corner` is the warp's within the tile.
  template <class TileA, class TileB>
  static TORCH_MMA_DEVICE void read(Fragments& x, const TileA& a, const TileB& b, Coordinates<int> corner, int first) {
    const int g = lane() / 4;
#pragma unroll
    for (int i = 0; i < kRepeatK; i++) {
      const int k = first + 4 * i + lane() % 4;
#pragma unroll
      for (int n = 0; n < kRepeatN; n++) {
        const int left = corner.column + n * kN;
        if constexpr (kBoth) {
          assign(x.b[n][i], b.number(left + g, k));
        } else {
          x.b[n][i][0] = kComplexB ? b.part(left + g / 2, k, g % 2) : b.part(left + g, k, 0);
        }
      }
#pragma unroll
      for (int m = 0; m < kRepeatM; m++) {
        const int row = corner.row + m * kM + g;
        assign(x.a[m][i], kComplexA ? a.number(row, k) : Complex<double>{a.part(row, k, 0), a.part(row + 8, k, 0)});
      }
    }
  }

  // `sign` conjugates A, if both operands are complex.
  static TORCH_MMA_DEVICE void multiply(Sums& sums, const Fragments& x, u32 sign) {
#pragma unroll
    for (int m = 0; m < kRepeatM; m++) {
      double a[kRepeatK][kBoth ? 4 : 2];
#pragma unroll
      for (int i = 0; i < kRepeatK; i++) {
        a[i][0] = x.a[m][i][0];
        a[i][1] = kBoth ? flipped(x.a[m][i][1], sign) : x.a[m][i][1];
        if constexpr (kBoth) a[i][2] = flipped(a[i][1], 1u << 31), a[i][3] = a[i][0];
      }
#pragma unroll
      for (int n = 0; n < kRepeatN; n++) {
        ptx::mma_m16n8<Config::kMacroK>(sums + 4 * (m * kRepeatN + n), a[0], x.b[n][0]);
      }
    }
  }

  // A lane's result i of instruction (m, n), and where it lies within the warp's share.
  static TORCH_MMA_DEVICE Complex<double> result(const Sums& sums, int m, int n, int i) {
    const double* d = sums + 4 * (m * kRepeatN + n);
    if constexpr (kComplexA) return {d[i], d[i + 2]};
    if constexpr (kComplexB) return {d[2 * i], d[2 * i + 1]};
    return {d[i], 0};
  }
  static TORCH_MMA_DEVICE Coordinates<int> place(int m, int n, int i) {
    constexpr int kAcross = kN / 4;
    return {m * kM + int(lane() / 4) + i / kAcross * 8, n * kN + int(lane() % 4) * kAcross + i % kAcross};
  }

 private:
  static TORCH_MMA_DEVICE void assign(double (&pair)[2], Complex<double> x) { pair[0] = x.real, pair[1] = x.imag; }
};

// Summing in runs keeps the worst error near the square root of K. Between runs, the totals wait in registers.
template <int kSums>
class Totals {
 public:
  TORCH_MMA_DEVICE void add_run(double (&sums)[kSums], bool compensates) {
    compensates ? add_run<true>(sums) : add_run<false>(sums);
  }
  TORCH_MMA_DEVICE void finish(double (&sums)[kSums]) const {
#pragma unroll
    for (int i = 0; i < kSums; i++) sums[i] += totals_[i];
  }

 private:
  template <bool kCompensates>
  TORCH_MMA_DEVICE void add_run(double (&sums)[kSums]) {
#pragma unroll
    for (int i = 0; i < kSums; i++) add_piece(totals_[i], sums[i], kCompensates);
  }

  double totals_[kSums] = {};
};

}  // namespace torch_mma
