// An operand's share of one stage of the float64 kernel, and the copy that fills it. It is kLines lines of kLength
// numbers, contiguous as they are in global memory.
#pragma once

#include <gemm/strided.cuh>

namespace torch_mma {

template <class Source, int kRows, int kDepth>
struct alignas(16) Float64Tile {
  static constexpr bool kKMajor = Source::kKMajor;
  static constexpr int kWidth = Strided<Source>::kWidth, kTensors = Strided<Source>::kTensors;
  static constexpr int kLines = kKMajor ? kRows : kDepth, kLength = kKMajor ? kDepth : kRows;

  double elements[kTensors][kLines][Source::kPitch * kWidth];

  TORCH_MMA_DEVICE const double* at(int row, int k, int part) const {
    return &elements[part / kWidth][kKMajor ? row : k][(kKMajor ? k : row) * kWidth + part % kWidth];
  }
  TORCH_MMA_DEVICE double part(int row, int k, int part) const { return ptx::load(at(row, k, part)); }
  TORCH_MMA_DEVICE Complex<double> number(int row, int k) const {
    if constexpr (kWidth == 2) return ptx::load(reinterpret_cast<const Complex<double>*>(at(row, k, 0)));
    return {part(row, k, 0), part(row, k, kTensors - 1)};
  }
};

// A thread's share of copying one tile after another along K, in chunks of 16 bytes. What lies outside becomes zero.
// It has no branches, so that the compiler can lay it between the tensor cores' instructions.
template <class Source, int kRows, int kDepth, int kThreads>
class Float64Copy {
  using Tile = Float64Tile<Source, kRows, kDepth>;
  static constexpr int kRun = 2 / Tile::kWidth;  // numbers in a chunk
  static constexpr int kThreadsAlong = Tile::kLength / kRun, kThreadsDown = kThreads / kThreadsAlong;
  static constexpr int kPasses = Tile::kLines / kThreadsDown;
  static_assert(kThreadsAlong * kThreadsDown == kThreads && kPasses * kThreadsDown == Tile::kLines, "no idle threads");

 public:
  // `source` starts at the tile's first row, `rows` rows before the operand's end.
  TORCH_MMA_DEVICE Float64Copy(const Strided<Source>& source, int rows, int k) : source_(source), rows_(rows) {
    const int row = Tile::kKMajor ? line() : position(), depth = Tile::kKMajor ? position() : line();
#pragma unroll
    for (auto& tensor : source_.tensor) tensor.data += row * tensor.row_stride + (k + depth) * tensor.k_stride;
  }

  // Starts one of `count` equal portions of the copy, and after the last moves on. `depth` is what is left of K. If
  // kAligned, a chunk is contiguous and aligned in global memory too.
  template <bool kAligned>
  TORCH_MMA_DEVICE void start(Tile& tile, int depth, int portion = 0, int count = 1) {
    const int lines = (Tile::kKMajor ? rows_ : depth) - line();
    const int numbers = larger(smaller((Tile::kKMajor ? depth : rows_) - position(), kRun), 0);
#pragma unroll
    for (int t = 0; t < Tile::kTensors; t++) {
      auto& tensor = source_.tensor[t];
      const i64 line_stride = Tile::kKMajor ? tensor.row_stride : tensor.k_stride;
      const i64 position_stride = Tile::kKMajor ? tensor.k_stride : tensor.row_stride;
#pragma unroll
      for (int pass = 0; pass < kPasses; pass++) {
        if (pass * count / kPasses != portion) continue;
        const int down = pass * kThreadsDown, valid = down < lines ? numbers : 0;
        const double* source = tensor.data + down * line_stride;
        double* target = &tile.elements[t][line() + down][position() * Tile::kWidth];
        if constexpr (kAligned || kRun == 1) {
          ptx::cp_async<16>(target, source, valid * (16 / kRun));
        } else {
          ptx::cp_async_or_zero<8>(target, source, valid > 0);
          ptx::cp_async_or_zero<8>(target + 1, source + position_stride, valid > 1);
        }
      }
      if (portion == count - 1) tensor.data += kDepth * tensor.k_stride;
    }
  }

 private:
  // Of this thread's first chunk.
  static TORCH_MMA_DEVICE int line() { return u32(ptx::thread_index()) / kThreadsAlong; }
  static TORCH_MMA_DEVICE int position() { return u32(ptx::thread_index()) % kThreadsAlong * kRun; }

  Strided<Source> source_;
  int rows_;
};

}  // namespace torch_mma
