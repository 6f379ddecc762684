// Host version of csrc/ptx/mma.cuh, over runtime/mma.cpp.
#pragma once

#include <ptx/grid.cuh>

namespace torch_mma::emulator {

enum class Format { kHalf, kBFloat16, kTf32, kBytes, kDouble };
template <class Element>
constexpr Format kFormat = kSame<Element, Half>       ? Format::kHalf
                           : kSame<Element, BytePair> ? Format::kBytes
                                                      : Format::kBFloat16;

void ldmatrix(u32* r, const void* row, int matrices, bool transpose);
void mma_m16n8(void* d, const void* a, const void* b, Format format, int b_registers);
void mma_m8n8k4(float* d, const u32* a, const u32* b, bool k_major_a, bool k_major_b);

}  // namespace torch_mma::emulator

namespace torch_mma::ptx {

template <bool kTranspose, int kMatrices, int kArch = kTargetArch>
void ldmatrix(u32 (&r)[kMatrices], const void* row) {
  static_assert(kArch >= 75, "ldmatrix needs sm_75");
  static_assert(kMatrices == 2 || kMatrices == 4, "ldmatrix loads 2 or 4 matrices");
  emulator::ldmatrix(r, row, kMatrices, kTranspose);
}

template <class Element, int kArch = kTargetArch, class Real>
void mma_m16n8k16(Real* d, const u32* a, const u32* b) {
  static_assert(kSame<Real, int> == kSame<Element, BytePair>, "int8 is summed in int32, and all else in float32");
  static_assert(kArch >= 80, "mma.m16n8k16 needs sm_80");
  emulator::mma_m16n8(d, a, b, emulator::kFormat<Element>, 2);
}

template <int kArch = kTargetArch>
void mma_m16n8k8_tf32(float* d, const u32* a, const u32* b) {
  static_assert(kArch >= 80, "TF32 needs sm_80");
  emulator::mma_m16n8(d, a, b, emulator::Format::kTf32, 2);
}

template <int kArch = kTargetArch>
void mma_m16n8k8(float* d, const u32* a, const u32* b) {
  static_assert(kArch >= 75, "mma.m16n8k8 needs sm_75");
  emulator::mma_m16n8(d, a, b, emulator::Format::kHalf, 1);
}

template <int kDepth, int kArch = kTargetArch>
void mma_m16n8(double* d, const double* a, const double* b) {
  static_assert(kArch >= 80, "float64 on tensor cores needs sm_80");
  if constexpr (kDepth == 4) {
    const double padded_a[4] = {a[0], a[1]}, padded_b[2] = {b[0]};
    emulator::mma_m16n8(d, padded_a, padded_b, emulator::Format::kDouble, 2);
  } else {
    for (int i = 0; i < kDepth / 8; i++) emulator::mma_m16n8(d, a + 4 * i, b + 2 * i, emulator::Format::kDouble, 2);
  }
}

template <bool kKMajorA, bool kKMajorB>
void mma_m8n8k4(float* d, const u32* a, const u32* b) {
  emulator::mma_m8n8k4(d, a, b, kKMajorA, kKMajorB);
}

}  // namespace torch_mma::ptx
