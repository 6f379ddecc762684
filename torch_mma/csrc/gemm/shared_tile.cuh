// One plane of an operand in one stage of the mma.sync loop, and the copy that fills it. A tile is kLines lines of
// kLength numbers, contiguous as they are in global memory.
#pragma once

#include <gemm/strided.cuh>

namespace torch_mma {

template <class Source, int kRows, int kDepth>
struct SharedTile {
  using Element = typename Source::Element;
  static constexpr bool kKMajor = Source::kKMajor, kSwizzled = sizeof(Element) == 2;
  static constexpr int kWidth = Strided<Source>::kWidth;
  static constexpr int kLines = kKMajor ? kRows : kDepth, kLength = kKMajor ? kDepth : kRows;
  static constexpr int kElements = kLines * Source::kPitch * kWidth;

  // 32-bit tiles avoid bank conflicts by a padded pitch. In 16-bit tiles, eight lines' 16-byte chunks at one position
  // are swizzled onto eight different groups of banks.
  static TORCH_MMA_DEVICE int offset(int line, int position) {
    if constexpr (kSwizzled) {
      constexpr u32 kPatterns = common_divisor(kLength / 8, 8);
      position ^= u32(line) / (8 / kPatterns) % kPatterns * 8;
    }
    return (line * Source::kPitch + position) * kWidth;
  }
  static TORCH_MMA_DEVICE int offset_of(int row, int k) { return kKMajor ? offset(row, k) : offset(k, row); }
};

// A thread's share of copying an operand's tiles, one step of K after another. What lies outside becomes zero. The
// kThreads that share a tile lie kSpacing apart.
template <class Source, int kRows, int kDepth, int kThreads, int kSpacing>
class TileCopy {
  using Layout = SharedTile<Source, kRows, kDepth>;
  using Element = typename Source::Element;
  static constexpr int kTensors = Strided<Source>::kTensors, kRun = Source::kVectorK * Source::kVectorRows;
  using Chunk = Vector<Element, kRun * Layout::kWidth>;

  static constexpr int kThreadsAlong = common_divisor(Layout::kLength / kRun, kThreads);
  static constexpr int kThreadsDown = kThreads / kThreadsAlong;
  static constexpr int kPassesAlong = Layout::kLength / kRun / kThreadsAlong;
  static constexpr int kPassesDown = (Layout::kLines + kThreadsDown - 1) / kThreadsDown;

 public:
  static constexpr int kElements = kTensors * Layout::kElements;
  using Words = Vector<u32, sizeof(Chunk) / 4>;
  using Registers = Words[kTensors * kPassesDown * kPassesAlong];

  // `source` starts at the tile's first row, `rows` rows before the operand's end.
  TORCH_MMA_DEVICE TileCopy(const Strided<Source>& source, int rows, int k) : source_(source), rows_(rows) {
    const int row = Layout::kKMajor ? line() : position(), depth = Layout::kKMajor ? position() : line();
#pragma unroll
    for (int t = 0; t < kTensors; t++) {
      source_.tensor[t].data += row * source.row_stride(t) + (k + depth) * source.k_stride(t);
    }
  }

  // Starts the next step's copy by cp.async. `depth` is what is left of K.
  TORCH_MMA_DEVICE void copy_async(Element* tile, int depth) {
    // The checks of each chunk's row are the same every step, and the compiler would spill to keep their results.
    if (!Layout::kSwizzled) ptx::obscure(rows_);
    const auto copy = [&](int, int offset, const Element* source, int valid) {
      const int valid_bytes = larger(valid, 0) * Layout::kWidth * sizeof(Element);
      if constexpr (kRun == 1) {
        ptx::cp_async_or_zero<sizeof(Chunk)>(tile + offset, source, valid > 0);
      } else if constexpr (Source::kHot) {
        ptx::cp_async_cached(tile + offset, source, valid_bytes);
      } else {
        ptx::cp_async<sizeof(Chunk)>(tile + offset, source, valid_bytes);
      }
    };
    rows_ >= kRows&& depth >= kDepth ? for_each_chunk<true>(depth, copy) : for_each_chunk<false>(depth, copy);
    advance();
  }

  // Before sm_80 a copy goes through registers: `fetch` ahead of a step's products, and `deposit` after them.
  TORCH_MMA_DEVICE void fetch(Registers& registers, int depth) const {
    for_each_chunk<false>(depth, [&](int index, int, const Element* source, int valid) {
      registers[index] = valid == kRun ? ptx::load_cache_global(reinterpret_cast<const Words*>(source)) : Words{};
    });
  }
  TORCH_MMA_DEVICE void deposit(Element* tile, const Registers& registers, int depth) {
    for_each_chunk<true>(depth, [&](int index, int offset, const Element*, int) {
      ptx::store(reinterpret_cast<Words*>(tile + offset), registers[index]);
    });
    // A chunk that the operand's edge cuts was fetched as zeros, and is filled in here.
    const int length = Layout::kKMajor ? depth : rows_;
    if (length < Layout::kLength && length % kRun != 0) {
      for_each_chunk<false>(depth, [&](int, int offset, const Element* source, int valid) {
#pragma unroll 1
        for (int i = 0; i < valid % kRun; i++) tile[offset + i] = ptx::load(source + i);
      });
    }
    advance();
  }

 private:
  static TORCH_MMA_DEVICE int line() { return u32(ptx::thread_index()) / kSpacing / kThreadsAlong; }
  static TORCH_MMA_DEVICE int position() { return u32(ptx::thread_index()) / kSpacing % kThreadsAlong * kRun; }

  TORCH_MMA_DEVICE void advance() {
#pragma unroll
    for (int t = 0; t < kTensors; t++) source_.tensor[t].data += kDepth * source_.k_stride(t);
  }

  // Calls move(index, offset in the tile, source, how many of the chunk's numbers exist, if positive).
  template <bool kWhole, class Move>
  TORCH_MMA_DEVICE void for_each_chunk(int depth, Move move) const {
    const int lines = (Layout::kKMajor ? rows_ : depth) - line();
    const int length = (Layout::kKMajor ? depth : rows_) - position();
#pragma unroll
    for (int t = 0; t < kTensors; t++) {
      const i64 line_stride = Layout::kKMajor ? source_.row_stride(t) : source_.k_stride(t);
      const i64 position_stride = Layout::kKMajor ? source_.k_stride(t) : source_.row_stride(t);
      const Element* source = source_.tensor[t].data;
#pragma unroll
      for (int i = 0; i < kPassesDown; i++, source += kThreadsDown * line_stride) {
        const int down = i * kThreadsDown;
        if (Layout::kLines % kThreadsDown != 0 && line() + down >= Layout::kLines) continue;
#pragma unroll
        for (int j = 0; j < kPassesAlong; j++) {
          const int along = j * kThreadsAlong * kRun;
          const int valid = kWhole ? kRun : down < lines ? smaller(kRun, length - along) : 0;
          // Whole swizzle patterns apart, two chunks' offsets differ by a constant.
          const int offset = Layout::offset(line() + down % 8, position() + along) + Layout::offset(down / 8 * 8, 0);
          move((t * kPassesDown + i) * kPassesAlong + j, t * Layout::kElements + offset,
               source + along * position_stride, valid);
        }
      }
    }
  }

  Strided<Source> source_;
  int rows_;
};

}  // namespace torch_mma
