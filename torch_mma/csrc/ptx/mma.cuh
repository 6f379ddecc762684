// ldmatrix and the mma.sync instructions. Each mma adds A * B to `d`. Below, g = lane / 4 and t = lane % 4.
#pragma once

#include <ptx/grid.cuh>

namespace torch_mma::ptx {

// Loads 2 or 4 matrices of 8x8 16-bit elements. Lane i points at row i % 8 of matrix i / 8, and receives, in one
// register a matrix, (row g, columns 2t and 2t + 1), or transposed, (rows 2t and 2t + 1, column g).
template <bool kTranspose, int kMatrices, int kArch = kTargetArch>
TORCH_MMA_DEVICE void ldmatrix(u32 (&r)[kMatrices], const void* row) {
  static_assert(kArch >= 75, "ldmatrix needs sm_75");
#define TORCH_MMA_LDMATRIX(trans)                                                            \
  if constexpr (kMatrices == 2) {                                                            \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" trans ".shared.b16 {%0, %1}, [%2];"         \
                 : "=r"(r[0]), "=r"(r[1])                                                    \
                 : "r"(shared_address(row))                                                  \
                 : "memory");                                                                \
  } else {                                                                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" trans ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                            \
                 : "r"(shared_address(row))                                                  \
                 : "memory");                                                                \
  }
  if constexpr (kTranspose) {
    TORCH_MMA_LDMATRIX(".trans")
  } else {
    TORCH_MMA_LDMATRIX("")
  }
#undef TORCH_MMA_LDMATRIX
}

// In the m16n8 shapes d holds (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
#define TORCH_MMA_M16N8(shape, sum, operand)                                                       \
  asm("mma.sync.aligned." shape " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3])                                                 \
      : operand(a[0]), operand(a[1]), operand(a[2]), operand(a[3]), operand(b[0]), operand(b[1]))

// a: rows g, g + 8, g, g + 8 at k = 2t, 2t, 2t + 8, 2t + 8 and the next k. b: column g at k = 2t, 2t + 8.
template <class Element, int kArch = kTargetArch>
TORCH_MMA_DEVICE void mma_m16n8k16(float* d, const u32* a, const u32* b) {
  static_assert(kArch >= 80, "mma.m16n8k16 needs sm_80");
  if constexpr (kSame<Element, Half>) {
    TORCH_MMA_M16N8("m16n8k16.row.col.f32.f16.f16.f32", "+f", "r");
  } else {
    TORCH_MMA_M16N8("m16n8k16.row.col.f32.bf16.bf16.f32", "+f", "r");
  }
}

// The same on pairs of int8, which makes it m16n8k32.
template <class Element, int kArch = kTargetArch>
TORCH_MMA_DEVICE void mma_m16n8k16(int* d, const u32* a, const u32* b) {
  static_assert(kArch >= 80 && kSame<Element, BytePair>, "mma.m16n8k32 needs sm_80");
  TORCH_MMA_M16N8("m16n8k32.row.col.s32.s8.s8.s32", "+r", "r");
}

// a: rows g, g + 8, g, g + 8 at k = t, t, t + 4, t + 4. b: column g at k = t, t + 4. The low 13 bits are ignored.
template <int kArch = kTargetArch>
TORCH_MMA_DEVICE void mma_m16n8k8_tf32(float* d, const u32* a, const u32* b) {
  static_assert(kArch >= 80, "TF32 needs sm_80");
  TORCH_MMA_M16N8("m16n8k8.row.col.f32.tf32.tf32.f32", "+f", "r");
}

// float64, with kDepth of 4, 8 or 16. a: rows g, g + 8 at k = t, then at t + 4, and so on. b: column g at the same k.
// Before sm_90 it takes instructions of 8x8x4.
template <int kDepth, int kArch = kTargetArch>
TORCH_MMA_DEVICE void mma_m16n8(double* d, const double* a, const double* b) {
  static_assert(kArch >= 80, "float64 on tensor cores needs sm_80");
  if constexpr (kArch < 90) {
#pragma unroll
    for (int i = 0; i < kDepth / 2; i++) {
      asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
          : "+d"(d[i % 2 * 2]), "+d"(d[i % 2 * 2 + 1])
          : "d"(a[i]), "d"(b[i / 2]));
    }
  } else if constexpr (kDepth == 4) {
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
        : "d"(a[0]), "d"(a[1]), "d"(b[0]));
  } else if constexpr (kDepth == 8) {
    TORCH_MMA_M16N8("m16n8k8.row.col.f64.f64.f64.f64", "+d", "d");
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7, %8, %9, %10, %11}, "
        "{%12, %13, %14, %15}, {%0, %1, %2, %3};"
        : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
        : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(a[4]), "d"(a[5]), "d"(a[6]), "d"(a[7]), "d"(b[0]), "d"(b[1]),
          "d"(b[2]), "d"(b[3]));
  }
}
#undef TORCH_MMA_M16N8

// float16. a: rows g, g + 8 at k = 2t and 2t + 1. b: column g at the same k.
template <int kArch = kTargetArch>
TORCH_MMA_DEVICE void mma_m16n8k8(float* d, const u32* a, const u32* b) {
  static_assert(kArch >= 75, "mma.m16n8k8 needs sm_75");
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(b[0]));
}

// float16: four independent 8x8x4 products, one for each quad-pair q, which is lanes 4q..4q+3 and 16+4q..16+4q+3.
// With h = 4 * (lane / 16), a K-major operand holds row or column h + t at k = 0..3; the other kind holds rows or
// columns h..h+3 at k = t. d[i] is row h + (lane & 1) + (i & 2), column (i & 4) + (lane & 2) + (i & 1).
template <bool kKMajorA, bool kKMajorB>
TORCH_MMA_DEVICE void mma_m8n8k4(float* d, const u32* a, const u32* b) {
#define TORCH_MMA_M8N8K4(layouts)                                                                                  \
  asm("mma.sync.aligned.m8n8k4." layouts                                                                           \
      ".f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])             \
      : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]))
  if constexpr (kKMajorA && kKMajorB) TORCH_MMA_M8N8K4("row.col");
  if constexpr (kKMajorA && !kKMajorB) TORCH_MMA_M8N8K4("row.row");
  if constexpr (!kKMajorA && kKMajorB) TORCH_MMA_M8N8K4("col.col");
  if constexpr (!kKMajorA && !kKMajorB) TORCH_MMA_M8N8K4("col.row");
#undef TORCH_MMA_M8N8K4
}

}  // namespace torch_mma::ptx
