// A thread's part of a warpgroup's 64 rows of scores or results. It has two rows, and two of every eight columns:
//
//   number i:   0  1  4  5  8  9 ...   in row own_row(0)
//               2  3  6  7 10 11 ...   in row own_row(1), eight further down
//
// The four lanes of a quad share their rows.
#pragma once

#include <attention/control.cuh>
#include <ptx/warp.cuh>

namespace torch_mma::attention {

// Which of the thread's two rows number `i` is in.
TORCH_MMA_DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
TORCH_MMA_DEVICE int own_row(int half) {
  return ptx::thread_index() / kWarpSize % 4 * 16 + ptx::lane_index() / 4 + 8 * half;
}
TORCH_MMA_DEVICE int own_column(int i) { return i / 4 * 8 + ptx::lane_index() % 4 * 2 + i % 2; }

template <class Combine>
TORCH_MMA_DEVICE float across_quad(float x, Combine combine) {
  x = combine(x, bit_cast<float>(ptx::shuffle_xor(bit_cast<u32>(x), 1)));
  return combine(x, bit_cast<float>(ptx::shuffle_xor(bit_cast<u32>(x), 2)));
}

// Combines the thread's numbers of one row, in two chains so that neither waits long for the last result.
template <int kCount, class Combine>
TORCH_MMA_DEVICE float along_row(const float (&x)[kCount], int half, Combine combine) {
  float even = x[2 * half], odd = x[2 * half + 1];
#pragma unroll
  for (int i = 4 + 2 * half; i < kCount; i += 4) {
    even = combine(even, x[i]);
    odd = combine(odd, x[i + 1]);
  }
  return combine(even, odd);
}

// One of an octet's records, such as `unit`, for the token of a kept row, or for that of number i's column.
template <class Tokens>
using Record = float (Tokens::*)[kOctetTokens];

template <class Tokens>
TORCH_MMA_DEVICE float of_row(const Tokens* rows, Record<Tokens> record, int half) {
  return (rows[own_row(half) / kOctetTokens].*record)[own_row(half) % kOctetTokens];
}

template <class Tokens>
TORCH_MMA_DEVICE float of_column(const Tokens* tile, Record<Tokens> record, int i) {
  return reinterpret_cast<const Vector<float, 2>*>(tile[i / 4].*record)[ptx::lane_index() % 4][i % 2];
}

// Writes the part of a fragment that lies inside `target`, which is aligned, with each row times its factor.
// kMayBeOdd is about the number of its columns.
template <bool kMayBeOdd = false, int kCount>
TORCH_MMA_DEVICE void store_fragment(const HeadMatrices& target, u32 head, int first_row, int first_column,
                                     const float (&x)[kCount], const float (&factors)[2]) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int row = first_row + own_row(half), first = first_column + own_column(0);
    if (row >= int(target.rows)) continue;
    float* start = target.row(head, row) + first;
#pragma unroll
    for (int i = 2 * half; i < kCount; i += 4) {
      const Vector<float, 2> pair = {x[i] * factors[half], x[i + 1] * factors[half]};
      const int columns_left = int(target.columns) - first - i / 4 * 8;
      if (columns_left > 1) ptx::store(reinterpret_cast<Vector<float, 2>*>(start + i / 4 * 8), pair);
      if (kMayBeOdd && columns_left == 1) ptx::store(start + i / 4 * 8, pair[0]);
    }
  }
}

}  // namespace torch_mma::attention
