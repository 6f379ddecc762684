// From accumulated products to stored results: undoes the packing's scales, applies signs, alpha and the addend, and
// rounds once. schedule/work.py writes this struct.
#pragma once

#include <gemm/work.cuh>

namespace torch_mma {

TORCH_MMA_DEVICE Complex<float> multiply_add(Complex<float> a, Complex<float> b, Complex<float> c) {
  return {fmaf(a.real, b.real, fmaf(-a.imag, b.imag, c.real)), fmaf(a.real, b.imag, fmaf(a.imag, b.real, c.imag))};
}

// Out has Element, kParts (1 if real, 2 if complex), kInterleaved, kDenseRows, kVector (columns that one store may
// cover), kScaled, kAlpha, and AddendElement with kAddendParts (0 for none).
template <class Out>
struct Epilogue {
  using Element = typename Out::Element;
  static constexpr int kWidth = Out::kInterleaved ? 2 : 1;  // Elements in a number
  static constexpr int kPlanes = Out::kParts / kWidth;

  i64 rows, columns;
  Element* out;
  i64 row_stride, column_stride, plane_stride;
  const typename Out::AddendElement* addend;
  i64 addend_row_stride, addend_column_stride;
  const float *row_scales, *column_scales;
  Complex<float> signs, alpha, beta, addend_signs;

  // Positions past the edge are allowed, and give values that are never stored.
  template <class Index>
  TORCH_MMA_DEVICE Complex<float> finish(Complex<float> x, const Place& place, Index row, Index column) const {
    row = smaller(row, Index(rows - 1)), column = smaller(column, Index(columns - 1));
    if constexpr (Out::kScaled) {
      const float a = ptx::load(row_scales + place[kScaleA] + row);
      const float b = ptx::load(column_scales + place[kScaleB] + column);
      // a * b may leave float32's range, and so may x times the larger, where the result does not.
      const float first = fminf(a, b), second = fmaxf(a, b);
      x = {x.real * first * second, x.imag * first * second};
    }
    x = {x.real * signs.real, x.imag * signs.imag};
    if constexpr (Out::kAlpha) x = scale_add(alpha, x, {0, 0});
    if constexpr (Out::kAddendParts > 0) {
      using Number = Vector<typename Out::AddendElement, Out::kAddendParts>;
      const i64 offset = place[kAddend] + row * addend_row_stride + column * addend_column_stride;
      const Number y = ptx::load(reinterpret_cast<const Number*>(addend + offset));
      const float imag = Out::kAddendParts == 2 ? ptx::widen(y[Out::kAddendParts - 1]) * addend_signs.imag : 0;
      x = scale_add(beta, {ptx::widen(y[0]) * addend_signs.real, imag}, x);
    }
    return x;
  }

  // kCount neighbouring results, as one plane stores them.
  template <int kCount>
  static TORCH_MMA_DEVICE Vector<Element, kCount * kWidth> round(const Complex<float>* x, int plane) {
    const auto component = [&](int i) { return plane + i % kWidth ? x[i / kWidth].imag : x[i / kWidth].real; };
    if constexpr (kCount * kWidth == 1) {
      return {ptx::narrow<Element>(component(0))};
    } else {
      Vector<Vector<Element, 2>, kCount * kWidth / 2> pairs;
#pragma unroll
      for (int i = 0; i < kCount * kWidth; i += 2) pairs[i / 2] = ptx::narrow<Element>(component(i), component(i + 1));
      return bit_cast<Vector<Element, kCount * kWidth>>(pairs);
    }
  }

  // A place in the result, and how much of the matrix lies below it and to its right.
  struct Corner {
    Element* pointer;
    int rows, columns;
  };

  template <class Index>
  TORCH_MMA_DEVICE Corner corner(const Place& place, Index row, Index column) const {
    constexpr Index kPlenty = 1 << 30;
    return {out + place[kOut] + row * row_stride + column * column_step(), int(smaller(Index(rows) - row, kPlenty)),
            int(smaller(Index(columns) - column, kPlenty))};
  }

  // Stores finished results side by side, as far as they lie inside the matrix. kInside says that all do.
  template <bool kInside = false, int kCount>
  TORCH_MMA_DEVICE void store(const Complex<float> (&x)[kCount], const Corner& corner, int down, int across) const {
    constexpr int kRun = smaller(kCount, Out::kVector);
#pragma unroll
    for (int plane = 0; plane < kPlanes; plane++) {
      Element* row = corner.pointer + plane * plane_stride + down * row_stride;
#pragma unroll
      for (int i = 0; i < kCount; i += kRun) {
        auto* target = reinterpret_cast<Vector<Element, kRun * kWidth>*>(row + (across + i) * column_step());
        const auto rounded = round<kRun>(x + i, plane);
        if (kInside || (down < corner.rows && across + i < corner.columns)) ptx::store(target, rounded);
      }
    }
  }

  TORCH_MMA_DEVICE i64 column_step() const { return Out::kDenseRows ? kWidth : column_stride; }

 private:
  static TORCH_MMA_DEVICE Complex<float> scale_add(Complex<float> factor, Complex<float> x, Complex<float> y) {
    if constexpr (Out::kParts == 1) return {fmaf(factor.real, x.real, y.real), 0};
    return multiply_add(factor, x, y);
  }
};

}  // namespace torch_mma
