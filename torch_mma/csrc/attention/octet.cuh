// How tokens lie in memory once they are packed, in the workspace and in shared memory alike.
//
// A number is the sum of its planes, in one of two formats:
//
//   Half      two planes. Each token is first divided by its unit, the power of two below its largest magnitude, and
//             multiplied by kPeak. A product takes three wgmma.
//   BFloat16  three planes, which need no unit since they have float32's range. A product takes six wgmma.
#pragma once

#include <fields.cuh>
#include <ptx/grid.cuh>
#include <ptx/number.cuh>

namespace torch_mma::attention {

TORCH_MMA_ENUM(AttentionLayout);  // kOctetTokens and kConsumerRows
constexpr int kChunkChannels = 8;
constexpr float kPeak = 0x1p14f;

template <class Config>
constexpr bool kHasUnits = kSame<typename Config::Element, Half>;
template <class Config>
constexpr int kPlanes = kHasUnits<Config> ? 2 : 3;

// Eight tokens of one head. A chunk of 8 tokens by 8 channels is 128 contiguous bytes, which wgmma reads along either
// axis with no swizzle and no bank conflict. Any run of octets is thus a tile, and one TMA copy loads it.
template <class Config>
struct alignas(128) Octet {
  static constexpr int kChunks = Config::kChannels / kChunkChannels, kChunkBytes = 128;

  Vector<u32, 4> planes[kPlanes<Config>][kChunks][kOctetTokens];
  float unit[kOctetTokens];  // 0 for a token of zeros
  // Only in the output's gradient: each query's log-sum-exp, and the dot product of its output and that gradient.
  float log_sum[kOctetTokens], delta[kOctetTokens];
};

// A wgmma descriptor of a run of octets in shared memory. The product sums over its channels, or else over its tokens.
template <class Config, bool kSumsChannels>
class TileDescriptor {
  using Tokens = Octet<Config>;

 public:
  TORCH_MMA_DEVICE explicit TileDescriptor(const Tokens* tile)
      : low_((ptx::shared_address(tile) & 0x3FFFF) / 16 | kAlongSum / 16 << 16) {}

  // In units of 16 bytes: the address (bits 0-13), and the distance between chunks along the sum (16-29) and across it
  // (32-45).
  TORCH_MMA_DEVICE u64 at(int plane, int token, int channel) const {
    const u32 chunk = plane * Tokens::kChunks + channel / kChunkChannels;
    const u32 bytes = token / kOctetTokens * sizeof(Tokens) + chunk * Tokens::kChunkBytes;
    return u64{kAcrossSum / 16} << 32 | low_ + bytes / 16;
  }

 private:
  static constexpr u32 kAlongSum = kSumsChannels ? Tokens::kChunkBytes : sizeof(Tokens);
  static constexpr u32 kAcrossSum = kSumsChannels ? sizeof(Tokens) : Tokens::kChunkBytes;
  u32 low_;
};

// Returns the next plane of two numbers, and leaves in them what remains for later planes.
template <class Element>
TORCH_MMA_DEVICE u32 take_plane(float& first, float& second) {
  const Vector<Element, 2> pair = ptx::narrow<Element>(first, second);
  first -= ptx::widen(pair[0]);
  second -= ptx::widen(pair[1]);
  return bit_cast<u32>(pair);
}

// The power of two at or below a magnitude.
TORCH_MMA_DEVICE float unit_of(float magnitude) { return bit_cast<float>(bit_cast<u32>(magnitude) & 0x7F800000); }

// kPeak / unit, for a unit of at least kLeastUnit.
constexpr float kLeastUnit = 0x1p-112f;
TORCH_MMA_DEVICE float peak_over(float unit) {
  return bit_cast<float>(bit_cast<u32>(kPeak) + bit_cast<u32>(1.0f) - bit_cast<u32>(unit));
}

}  // namespace torch_mma::attention
