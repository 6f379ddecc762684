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
  // In bytes. They come ready from the host, or the compiler would work them out in every step, for lack of registers.
  struct Moves {
    TORCH_MMA_FIELDS(CopyMoves);
  };

  // `source` starts at the tile's first row, `rows` rows before the operand's end.
  TORCH_MMA_DEVICE Float64Copy(const Strided<Source>& source, int rows, int k) {
    const int row = Tile::kKMajor ? line() : position(), depth = Tile::kKMajor ? position() : line();
    rows_ = rows - row;
#pragma unroll
    for (int t = 0; t < Tile::kTensors; t++) {
      const auto& tensor = source.tensor[t];
      next_[t] = reinterpret_cast<const char*>(tensor.data + row * tensor.row_stride + (k + depth) * tensor.k_stride);
    }
  }

  // Starts one of `count` portions of a tile's copy. `depth` is what is left of K. If kAligned, each chunk is
  // contiguous and aligned in global memory too, and no edge cuts one.
  template <bool kAligned>
  TORCH_MMA_DEVICE void start(Tile& tile, const Moves (&moves)[Tile::kTensors], int depth, int portion, int count) {
    const int lines = Tile::kKMajor ? rows_ : depth - line(), numbers = Tile::kKMajor ? depth - position() : rows_;
#pragma unroll
    for (int i = 0; i < Tile::kTensors * kPasses; i++) {
      const int t = i / kPasses, pass = i % kPasses, down = pass * kThreadsDown;
      if (pass * count / kPasses != portion) continue;
      double* target = &tile.elements[t][line() + down][position() * Tile::kWidth];
      if constexpr (kAligned || kRun == 1) {
        ptx::cp_async_or_zero<16>(target, next_[t], down < lines && numbers > 0);
      } else {
        ptx::cp_async_or_zero<8>(target, next_[t], down < lines && numbers > 0);
        ptx::cp_async_or_zero<8>(target + 1, next_[t] + moves[t].number, down < lines && numbers > 1);
      }
      next_[t] += pass < kPasses - 1 ? moves[t].chunk : moves[t].step;
    }
  }

 private:
  // Of this thread's first chunk.
  static TORCH_MMA_DEVICE int line() { return u32(ptx::thread_index()) / kThreadsAlong; }
  static TORCH_MMA_DEVICE int position() { return u32(ptx::thread_index()) % kThreadsAlong * kRun; }

  const char* next_[Tile::kTensors];
  int rows_;  // from this thread's first one on
};

}  // namespace torch_mma
