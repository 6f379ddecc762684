// The seven reductions, and the types they accumulate in. Integers wrap, and NaN propagates.
#pragma once

#include <ptx/number.cuh>
#include <ptx/warp.cuh>

namespace torch_mma {

template <class T>
constexpr bool kIsHalfWidth = kSame<T, Half> || kSame<T, BFloat16>;
template <class T>
constexpr bool kIsFloat = kIsHalfWidth<T> || kSame<T, float> || kSame<T, double>;
template <class T>
constexpr bool kIsComplex = false;
template <class T>
constexpr bool kIsComplex<Complex<T>> = true;
template <class T>
constexpr bool kIsInteger = !kIsFloat<T> && !kIsComplex<T>;

// 16-bit floats accumulate in float, and every other type in itself.
template <class T>
TORCH_MMA_DEVICE auto to_accumulator(const T& x) {
  if constexpr (kIsHalfWidth<T>) {
    return ptx::widen(x);
  } else if constexpr (kSame<T, Complex<Half>>) {
    return Complex<float>{ptx::widen(x.real), ptx::widen(x.imag)};
  } else {
    return x;
  }
}
// Element `i`. The upper bfloat16 of a word widens with one mask, which the compiler does not find by itself.
template <class T, int kSize>
TORCH_MMA_DEVICE auto to_accumulator(const Vector<T, kSize>& vector, int i) {
  if constexpr (kSame<T, BFloat16> && kSize > 1) {
    const u32 pair = bit_cast<Vector<u32, kSize / 2>>(vector)[i / 2];
    return bit_cast<float>(i % 2 ? pair & 0xFFFF0000 : pair << 16);
  } else {
    return to_accumulator(vector[i]);
  }
}
template <class T>
using Accumulator = decltype(to_accumulator(T{}));

template <class T>
TORCH_MMA_DEVICE T from_accumulator(const Accumulator<T>& x) {
  if constexpr (kIsHalfWidth<T>) {
    return ptx::narrow<T>(x);
  } else if constexpr (kSame<T, Complex<Half>>) {
    return {ptx::narrow<Half>(x.real), ptx::narrow<Half>(x.imag)};
  } else {
    return x;
  }
}

namespace detail {
// Signed overflow is undefined, so integer arithmetic goes through these.
template <class T>
TORCH_MMA_DEVICE auto wrapping(T x) {
  if constexpr (!kIsInteger<T>) {
    return x;
  } else if constexpr (sizeof(T) == 8) {
    return static_cast<u64>(x);
  } else {
    return static_cast<u32>(x);
  }
}

template <class T, bool kHighest>
TORCH_MMA_DEVICE T extreme() {
  if constexpr (kIsFloat<T>) {
    return bit_cast<float>(kHighest ? 0x7F800000u : 0xFF800000u);
  } else if constexpr (T(-1) < T(1)) {
    constexpr u64 kSign = u64{1} << (8 * sizeof(T) - 1);
    return T(kHighest ? kSign - 1 : kSign);
  } else {
    return T(kHighest ? ~u64{0} : 0);
  }
}
}  // namespace detail

// `identity` and `combine` take accumulator types. `kRedux` names the warp-wide instruction, if there is one.
struct Sum {
  static constexpr ptx::Redux kRedux = ptx::Redux::kAdd;
  template <class T>
  static constexpr bool kTakes = true;
  template <class T>
  static TORCH_MMA_DEVICE T identity() {
    return T{};
  }
  template <class T>
  static TORCH_MMA_DEVICE T combine(T a, T b) {
    if constexpr (kIsComplex<T>) {
      return {a.real + b.real, a.imag + b.imag};
    } else {
      return T(detail::wrapping(a) + detail::wrapping(b));
    }
  }
};

struct Prod {
  template <class T>
  static constexpr bool kTakes = true;
  template <class T>
  static TORCH_MMA_DEVICE T identity() {
    return T{1};
  }
  template <class T>
  static TORCH_MMA_DEVICE T combine(T a, T b) {
    if constexpr (kIsComplex<T>) {
      return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
    } else {
      return T(detail::wrapping(a) * detail::wrapping(b));
    }
  }
};

template <bool kMax>
struct Extremum {
  static constexpr ptx::Redux kRedux = kMax ? ptx::Redux::kMax : ptx::Redux::kMin;
  template <class T>
  static constexpr bool kTakes = !kIsComplex<T>;
  template <class T>
  static TORCH_MMA_DEVICE T identity() {
    return detail::extreme<T, !kMax>();
  }
  template <class T>
  static TORCH_MMA_DEVICE T combine(T a, T b) {
    return (kMax ? a < b : b < a) || b != b ? b : a;
  }
};
using Min = Extremum<false>;
using Max = Extremum<true>;

template <ptx::Redux kOp>
struct Bitwise {
  static constexpr ptx::Redux kRedux = kOp;
  template <class T>
  static constexpr bool kTakes = kIsInteger<T>;
  template <class T>
  static TORCH_MMA_DEVICE T identity() {
    return T(kOp == ptx::Redux::kAnd ? ~u64{0} : 0);
  }
  template <class T>
  static TORCH_MMA_DEVICE T combine(T a, T b) {
    return T(kOp == ptx::Redux::kAnd ? a & b : kOp == ptx::Redux::kOr ? a | b : a ^ b);
  }
};
using And = Bitwise<ptx::Redux::kAnd>;
using Or = Bitwise<ptx::Redux::kOr>;
using Xor = Bitwise<ptx::Redux::kXor>;

// The identity as an element: every type holds it exactly.
template <class Op, class T>
TORCH_MMA_DEVICE T identity() {
  return from_accumulator<T>(Op::template identity<Accumulator<T>>());
}

// Reduces the elements of one vector, as a tree.
template <class Op, class T, int kSize>
TORCH_MMA_DEVICE Accumulator<T> fold(const Vector<T, kSize>& vector) {
  Accumulator<T> value[kSize];
#pragma unroll
  for (int i = 0; i < kSize; i++) value[i] = to_accumulator(vector, i);
#pragma unroll
  for (int i = kSize - 1; i > 0; i--) value[i / 2] = Op::combine(value[i / 2], value[i]);
  return value[0];
}

}  // namespace torch_mma
