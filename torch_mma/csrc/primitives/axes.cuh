// Turns a flat index into offsets in several strided tensors at once. schedule/launch.py writes these structs.
#pragma once

#include <ptx/number.cuh>

namespace torch_mma {

// Division by a run-time constant, as one wide multiplication.
struct Divisor {
  u64 value, reciprocal;  // reciprocal = (2^64 - 1) / value

  // Divides `index` in place and returns the remainder.
  TORCH_MMA_DEVICE u64 peel(u64& index) const {
    u64 quotient = ptx::multiply_high(index, reciprocal), remainder = index - quotient * value;
    if (remainder >= value) quotient++, remainder -= value;  // the estimate is at most one short
    index = quotient;
    return remainder;
  }
};

template <int kTensors>
struct Offsets {
  i64 offset[kTensors];
  TORCH_MMA_DEVICE i64 operator[](int tensor) const { return offset[tensor]; }
};

// The first axis runs fastest. The last takes whatever is left of the index.
template <int kRank, int kTensors>
struct Axes {
  struct {
    Divisor size;
    i64 stride[kTensors];
  } axis[kRank];

  TORCH_MMA_DEVICE Offsets<kTensors> locate(u64 index) const {
    Offsets<kTensors> result = {};
#pragma unroll
    for (int i = 0; i < kRank; i++) {
      const i64 position = i + 1 < kRank ? axis[i].size.peel(index) : index;
#pragma unroll
      for (int t = 0; t < kTensors; t++) result.offset[t] += position * axis[i].stride[t];
    }
    return result;
  }
};

}  // namespace torch_mma
