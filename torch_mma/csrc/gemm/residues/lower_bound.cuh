// For 64-bit data that is not even. An int8 product of magnitudes, rounded down, bounds each (|A||B|)_ij from below. An
// element fails if rounding may harm it by more than the allowed share of that.
//
// A complex product has two such products. Let m be the greater part of a number, and t the lesser part doubled, but at
// most m. Then m t' is at most the modulus of a term, and at most twice the magnitudes of either of its parts, whose
// share is twice as large. So is t m'. A pure line has no lesser parts, and repeats its m instead.
#pragma once

#include <gemm/residues/line.cuh>

namespace torch_mma {

// Gives a line's magnitudes in 127ths of its peak.
class MagnitudeBytes {
 public:
  TORCH_MMA_DEVICE MagnitudeBytes(const LineProfile& line, int exponent, double over_limit)
      : scale_(127 * over_limit * power_of_two<double>(-exponent) / line.extent.peak), is_pure_(line.parts.is_pure()) {}

  template <class Real, int kParts>
  TORCH_MMA_DEVICE int of(const Real (&x)[kParts][1][1], bool is_lesser) const {
    const float real = absolute(x[0][0][0]) * scale_, imag = absolute(x[kParts - 1][0][0]) * scale_;
    const float greater = fmaxf(real, imag), lesser = fminf(2 * fminf(real, imag), greater);
    return int(fminf(fmaxf(is_lesser && !is_pure_ ? lesser : greater, 0), 127));
  }

 private:
  double scale_;
  bool is_pure_;
};

// From the sums of the products of those bytes.
template <int kTwins>
TORCH_MMA_DEVICE bool is_harmed(const LineProfile& a, const LineProfile& b, const float (&sums)[kTwins], float weight) {
  // If just one line is pure, the greater sum is m m', which says nothing of the other's lesser parts.
  const bool is_pure = a.parts.is_pure() || b.parts.is_pure();
  const float terms = is_pure ? fminf(sums[0], sums[kTwins - 1]) : fmaxf(sums[0], sums[kTwins - 1]);
  const Span both = overlap(a.extent.span, b.extent.span);  // lines whose nonzeros never meet do no harm
  return both.first < both.end && (a.extent.mass + b.extent.mass) * weight > terms * a.extent.peak * b.extent.peak;
}

}  // namespace torch_mma
