// For 64-bit data that is not even. An int8 product of magnitudes, rounded down, bounds each (|A||B|)_ij from below. An
// element fails if rounding may harm it by more than the allowed share of that.
//
// A complex product has two such products. With m the greater part of a number and s the lesser, both the real and the
// imaginary part of a term have magnitudes of at least s m' + m s'. A pure line has no s, and repeats its m instead.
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
    return int(fminf(fmaxf(is_lesser && !is_pure_ ? fminf(real, imag) : fmaxf(real, imag), 0), 127));
  }

 private:
  double scale_;
  bool is_pure_;
};

// From the sums of the products of those bytes.
template <int kTwins>
TORCH_MMA_DEVICE bool is_harmed(const LineProfile& a, const LineProfile& b, const float (&sums)[kTwins], float weight) {
  float terms = sums[0];
  if constexpr (kTwins == 2) {
    // If a line is pure, the greater sum is m m', which bounds the moduli's terms. The other bounds each part's, whose
    // share is twice as large.
    const float pure_terms = fminf(fmaxf(sums[0], sums[1]), 2 * fminf(sums[0], sums[1]));
    terms = a.parts.is_pure() || b.parts.is_pure() ? pure_terms : sums[0] + sums[1];
  }
  const Span both = overlap(a.extent.span, b.extent.span);  // lines whose nonzeros never meet do no harm
  return both.first < both.end && (a.extent.mass + b.extent.mass) * weight > terms * a.extent.peak * b.extent.peak;
}

}  // namespace torch_mma
