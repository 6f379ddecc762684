// An operand as it lies in global memory, with any strides. Rows are M for A and N for B.
#pragma once

#include <ptx/io.cuh>
#include <ptx/number.cuh>

namespace torch_mma {

// Source has Element, kPlanes and kInterleaved. kVectorRows or kVectorK, if above 1, says that so many neighbours along
// that axis are contiguous and aligned.
template <class Source>
struct Strided {
  using Element = typename Source::Element;
  static constexpr int kWidth = Source::kInterleaved ? 2 : 1;  // Elements in a number
  static constexpr int kTensors = Source::kPlanes / kWidth;

  struct {
    const Element* data;
    i64 row_stride, k_stride;  // in Elements
  } tensor[kTensors];

  TORCH_MMA_DEVICE i64 row_stride(int t) const { return Source::kVectorRows > 1 ? kWidth : tensor[t].row_stride; }
  TORCH_MMA_DEVICE i64 k_stride(int t) const { return Source::kVectorK > 1 ? kWidth : tensor[t].k_stride; }

  // The same operand, from a batch's offsets and a row on.
  TORCH_MMA_DEVICE Strided from(const i64* batch_offsets, i64 row) const {
    Strided moved = *this;
#pragma unroll
    for (int t = 0; t < kTensors; t++) moved.tensor[t].data += batch_offsets[t % 2] + row * row_stride(t);
    return moved;
  }

  // Reads kRows x kDepth numbers from `k` on. With kRagged, those from `k_end` on read as zero.
  template <bool kRagged = false, int kRows, int kDepth>
  TORCH_MMA_DEVICE void read(float (&block)[Source::kPlanes][kRows][kDepth], i64 k, i64 k_end = 0) const {
    constexpr int kAcross = Source::kVectorRows, kAlong = kRagged ? 1 : Source::kVectorK;
    using Chunk = Vector<Element, kWidth * kAcross * kAlong>;
#pragma unroll
    for (int t = 0; t < kTensors; t++) {
      const Element* first = tensor[t].data + k * k_stride(t);
#pragma unroll
      for (int r = 0; r < kRows; r += kAcross) {
#pragma unroll
        for (int d = 0; d < kDepth; d += kAlong) {
          Chunk chunk = {};
          if (!kRagged || k + d < k_end) {
            chunk = ptx::load(reinterpret_cast<const Chunk*>(first + r * row_stride(t) + d * k_stride(t)));
          }
#pragma unroll
          for (int i = 0; i < kWidth * kAcross * kAlong; i++) {
            block[t + i % kWidth][r + i / kWidth % kAcross][d + i / kWidth % kAlong] = ptx::widen(chunk[i]);
          }
        }
      }
    }
  }
};

}  // namespace torch_mma
