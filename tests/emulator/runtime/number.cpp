// Conversions between the float formats.
#include "machine.h"

namespace torch_mma::emulator {

// Free of branches and of float32 subnormals, so that it is fast in the tensor cores' loops.
float widen(Half x) {
  const u32 magnitude = x.bits & 0x7FFF, sign = u32(x.bits & 0x8000) << 16;
  const u32 subnormal = bit_cast<u32>(int(magnitude) * 0x1p-24f), is_subnormal = -u32(magnitude < 0x400);
  const u32 normal = ((magnitude << 13) + (112 << 23)) | (-u32(magnitude >= 0x7C00) & 0x7F800000);
  return bit_cast<float>(sign | (subnormal & is_subnormal) | (normal & ~is_subnormal));
}

float widen(BFloat16 x) { return bit_cast<float>(u32{x.bits} << 16); }

u32 round_off(float x, int bits, bool to_even) {
  const u32 word = bit_cast<u32>(x), half = 1u << (bits - 1);
  const u32 rounded = x != x ? 0x7FFFFFFF : word + (to_even ? half - 1 + (word >> bits & 1) : half);
  return rounded >> bits << bits;
}

Half to_half(float x) {
  if (x != x) return {0x7FFF};
  const float magnitude = fabsf(x);
  const u32 sign = bit_cast<u32>(x) >> 16 & 0x8000;
  // Beside 0.5, float32's last place is float16's smallest subnormal.
  if (magnitude < 0x1p-14f) return {u16(sign | (bit_cast<u32>(magnitude + 0.5f) & 0x7FF))};
  return {u16(sign | smaller((round_off(magnitude, 13, true) >> 13) - (112 << 10), 0x7C00u))};
}

}  // namespace torch_mma::emulator
