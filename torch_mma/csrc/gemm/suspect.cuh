// One element of a scaled product whose own size does not show that it is unharmed. A whole warp works on it.
#pragma once

#include <gemm/algebra.cuh>
#include <gemm/strided.cuh>
#include <gemm/tile_order.cuh>
#include <primitives/warp.cuh>

namespace torch_mma {

// An operand as packing left it, with K along memory.
struct PackedRows {
  TORCH_MMA_FIELDS(PackedRows);
};

template <class Config>
struct Suspect {
  using Math = Algebra<Config::A::kPlanes, Config::B::kPlanes, 1>;
  static constexpr int kParts = Math::kParts, kPlanesA = Config::A::kPlanes, kPlanesB = Config::B::kPlanes;
  // A warp waits for memory once in a round. A round of the high halves covers kWalkRound of K, and one of the
  // operands themselves kDotRound.
  static constexpr int kGroup = 8, kWalkLoads = 4 / kParts, kDotLoads = 8 / kParts;
  static constexpr int kWalkRound = kWalkLoads * kGroup * kWarpSize, kDotRound = kDotLoads * kWarpSize;

  // Adds one round of the terms' magnitudes to a lane's `sizes`, for each part of the result. The high halves are near
  // enough for that, and are zero only where the numbers are.
  static TORCH_MMA_DEVICE void add_magnitudes(float (&sizes)[kParts], const PackedRows& a, i64 row, const PackedRows& b,
                                              i64 column, int first, int end) {
    Group x[kWalkLoads][kPlanesA], y[kWalkLoads][kPlanesB];
#pragma unroll
    for (int i = 0; i < kWalkLoads; i++) {
      const int k = first + (i * kWarpSize + lane()) * kGroup;
      read_high(x[i], a, row, k, k < end);
      read_high(y[i], b, column, k, k < end);
    }
#pragma unroll
    for (int i = 0; i < kWalkLoads * kGroup; i++) {
#pragma unroll
      for (int j = 0; j < kParts * Math::kTerms; j++) {
        const int part = j / Math::kTerms, term = j % Math::kTerms;
        const float left = ptx::widen(x[i / kGroup][Math::plane_a(part, term)][i % kGroup]);
        const float right = ptx::widen(y[i / kGroup][Math::plane_b(part, term)][i % kGroup]);
        sizes[part] = fmaf(fabsf(left), fabsf(right), sizes[part]);
      }
    }
  }

  // Of the operands' first rows, on CUDA cores. Its sums are Algebra's, which the epilogue finishes.
  static TORCH_MMA_DEVICE Complex<float> dot(const Strided<typename Config::A>& a, const Strided<typename Config::B>& b,
                                             u32 imaginary_sign, int first, int end) {
    double totals[2] = {};
#pragma unroll 1
    for (int start = first + lane(); start < end; start += kDotRound) {
      float x[kDotLoads][kPlanesA][1][1], y[kDotLoads][kPlanesB][1][1], pieces[kParts] = {};
#pragma unroll
      for (int i = 0; i < kDotLoads; i++) {
        const int k = start + i * kWarpSize;
        a.template read<false>(x[i], k, end - k);
        b.template read<false>(y[i], k, end - k);
      }
#pragma unroll
      for (int i = 0; i < kDotLoads * kParts * Math::kTerms; i++) {
        const int load = i / (kParts * Math::kTerms), part = i / Math::kTerms % kParts, term = i % Math::kTerms;
        const float left = flipped(x[load][Math::plane_a(part, term)][0][0], term * imaginary_sign);
        pieces[part] = fmaf(Math::sign(part, term) * left, y[load][Math::plane_b(part, term)][0][0], pieces[part]);
      }
#pragma unroll
      for (int part = 0; part < kParts; part++) totals[part] += pieces[part];
    }
    return warp_reduce<Sum>(Complex<float>{float(totals[0]), float(totals[1])});
  }

 private:
  using Group = Vector<Half, kGroup>;

  template <int kPlanes>
  static TORCH_MMA_DEVICE void read_high(Group (&x)[kPlanes], const PackedRows& rows, i64 row, int k, bool exists) {
    const Half* source = rows.data + row * rows.pitch + k + rows.is_split * (k / kSplitRun * kSplitRun);
#pragma unroll
    for (int plane = 0; plane < kPlanes; plane++, source += rows.plane_stride) {
      x[plane] = exists ? ptx::load_cache_global(reinterpret_cast<const Group*>(source)) : Group{};
    }
  }
};

}  // namespace torch_mma
