// How a tensor core adds a group of products to its accumulators: see Truncation in schedule/chips.py.
#pragma once

#include "machine.h"

#define EMULATOR_VECTORIZED __attribute__((target_clones("arch=x86-64-v3", "default"), flatten))

namespace torch_mma::emulator {

// Those of the emulated chip.
extern "C" {
struct Truncation {
  i64 fraction_bits, group;
} emulator_truncation;
}

inline int group_size(Format format, int depth) {
  return smaller<int>(depth, emulator_truncation.group / (format == Format::kTf32 ? 2 : 1));
}

// A number's unit is two to the power of its exponent, which in a subnormal number is the format's least. Zero has
// none, and that of an infinity or a NaN need only be finite.
inline double unit_of(double x, double least) {
  const double power = bit_cast<double>(bit_cast<u64>(x) & 0x7FF0000000000000);
  return x == 0 ? 0 : smaller(larger(power, least), 0x1p128);
}

inline void find_units(const double* __restrict values, Format format, int count, double* __restrict units) {
  const double least = format == Format::kHalf ? 0x1p-14 : 0x1p-126;
  for (int i = 0; i < count; i++) units[i] = unit_of(values[i], least);
}

struct Factors {
  const double *values, *units;
};

// A row of A times kColumns of B, whose rows lie `pitch` apart. A product is not normalised, so its unit is that of one
// factor times that of the other.
template <int kColumns>
void add_group(double (&sums)[kColumns], Factors a, Factors b, int group, int pitch) {
  double largest[kColumns], over_step[kColumns], steps[kColumns];
  for (int n = 0; n < kColumns; n++) largest[n] = larger(unit_of(sums[n], 0x1p-126), 0x1p-300);
  for (int k = 0; k < group; k++) {
    for (int n = 0; n < kColumns; n++) largest[n] = larger(largest[n], a.units[k] * b.units[k * pitch + n]);
  }
  for (int n = 0; n < kColumns; n++) {
    over_step[n] = double(1 << emulator_truncation.fraction_bits) / largest[n];
    steps[n] = __builtin_trunc(sums[n] * over_step[n]);
  }
  for (int k = 0; k < group; k++) {
    for (int n = 0; n < kColumns; n++)
      steps[n] += __builtin_trunc(a.values[k] * b.values[k * pitch + n] * over_step[n]);
  }
  constexpr u64 kFloatBits = ~u64{0} << 29;
  for (int n = 0; n < kColumns; n++)
    sums[n] = float(bit_cast<double>(bit_cast<u64>(steps[n] / over_step[n]) & kFloatBits));
}

}  // namespace torch_mma::emulator
