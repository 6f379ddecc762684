// One element of a product, term by term on CUDA cores, for the few that the tensor cores get wrong.
#pragma once

#include <gemm/place.cuh>
#include <gemm/strided.cuh>

namespace torch_mma {

// Its sums are Algebra's, which the epilogue finishes.
template <class Config>
class Dot {
  using A = Strided<typename Config::A>;
  using B = Strided<typename Config::B>;
  static constexpr bool kComplexA = Config::A::kPlanes == 2, kComplexB = Config::B::kPlanes == 2;

 public:
  struct Term {
    Complex<float> a, b;

    TORCH_MMA_DEVICE void add_to(Complex<float>& sum) const {
      sum.real = fmaf(a.real, b.real, sum.real);
      if (kComplexA && kComplexB) sum.real = fmaf(-a.imag, b.imag, sum.real);
      if (kComplexA) sum.imag = fmaf(a.imag, b.real, sum.imag);
      if (kComplexB) sum.imag = fmaf(a.real, b.imag, sum.imag);
    }
  };

  template <class Params, class Place>
  TORCH_MMA_DEVICE Dot(const Params& params, const Place& place, int row, int column)
      : a_(params.a.from(place.offset + kA, row)),
        b_(params.b.from(place.offset + kB, column)),
        sign_(params.work.imaginary_sign) {}

  // Zero from `end` on.
  TORCH_MMA_DEVICE Term term(int k, int end) const {
    float x[Config::A::kPlanes][1][1], y[Config::B::kPlanes][1][1];
    a_.template read<false>(x, k, end - k), b_.template read<false>(y, k, end - k);
    const float a_imag = kComplexA ? flipped(x[kComplexA][0][0], sign_) : 0;
    return {{x[0][0][0], a_imag}, {y[0][0][0], kComplexB ? y[kComplexB][0][0] : 0}};
  }

  // Whether any of kCount terms, kStep apart, is not zero. B is read only where A is not zero.
  template <int kCount, int kStep>
  TORCH_MMA_DEVICE bool has_term(int k, int end) const {
    float x[kCount][Config::A::kPlanes][1][1], y[kCount][Config::B::kPlanes][1][1];
#pragma unroll
    for (int i = 0; i < kCount; i++) a_.template read<false>(x[i], k + i * kStep, end - k - i * kStep);
#pragma unroll
    for (int i = 0; i < kCount; i++)
      b_.template read<false>(y[i], k + i * kStep, x[i][0][0][0] != 0 || x[i][kComplexA][0][0] != 0);
    bool found = false;
#pragma unroll
    for (int i = 0; i < kCount; i++) found |= y[i][0][0][0] != 0 || y[i][kComplexB][0][0] != 0;
    return found;
  }

  // By one thread. A NaN ends it early.
  TORCH_MMA_DEVICE Complex<float> sum(int first, int end) const {
    Complex<double> total = {};
#pragma unroll 1
    for (int k = first; k < end && total.real == total.real; k += kPiece) {
      Complex<float> piece = {};
#pragma unroll
      for (int i = 0; i < kPiece; i++) term(k + i, end).add_to(piece);
      total = {total.real + piece.real, total.imag + piece.imag};
    }
    return {float(total.real), float(total.imag)};
  }

 private:
  static constexpr int kPiece = 4;

  A a_;
  B b_;
  u32 sign_;
};

}  // namespace torch_mma
