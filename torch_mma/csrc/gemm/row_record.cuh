// What packing tells the judge of one scaled row.
#pragma once

#include <gemm/halves.cuh>

namespace torch_mma {

// A row that holds an infinity or a NaN has the record of a row of zeros: none of its results is finite, so none can
// be harmed.
struct alignas(16) RowRecord {
  static constexpr float kLarge = 0x1p8f;

  // Its real parts, or its imaginary ones.
  struct Part {
    float squares;  // at least the sum of theirs
    float losses;   // at least the sum of the squares of what the tiny ones lose
    float large;    // at most how many are large. A number below kLarge counts as that fraction of one
  };

  int first, end;  // it is zero outside this span of K, which starts at a multiple of 8
  Part part[2];
};

// A thread's sums over its share of one Part.
struct Tally {
  float squares;
  float losses;  // squared, in Float16Halves' units
  float capped;  // the magnitudes, each taken as kLarge at most
};

// Threads add up their tallies in fixed point, which any order adds alike. A tally is two words: its squares, and in
// the halves of the other its losses and its count of large numbers.
class TallyUnits {
 public:
  // A row has under 2^(square_bits_ + 1) numbers. Their squares are below 2^30, and their squared losses about
  // 2^loss_bits at most. Sums that are rounded up fill only half their field, since each thread may add one.
  TORCH_MMA_DEVICE TallyUnits(int k, int loss_bits)
      : square_bits_(31 - __clz(k)),
        loss_bits_(square_bits_ + 1 + loss_bits - 15),
        large_bits_(square_bits_ + 1 - 16) {}

  TORCH_MMA_DEVICE void encode(const Tally& x, u32* words) const {
    words[0] = ceilf(fminf(x.squares * power_of_two<float>(-square_bits_), 0x1p31f));
    words[1] = u32(ceilf(x.losses * power_of_two<float>(-loss_bits_))) << 16;
    words[1] |= u32(x.capped / RowRecord::kLarge * power_of_two<float>(-large_bits_));
  }

  TORCH_MMA_DEVICE RowRecord::Part decode(const u32* words, float loss_unit) const {
    const float squares = words[0] * power_of_two<float>(square_bits_);
    const float losses = (words[1] >> 16) * power_of_two<float>(loss_bits_);
    const float large = (words[1] & 0xFFFF) * power_of_two<float>(large_bits_);
    return {squares, losses * loss_unit * loss_unit, large};
  }

 private:
  int square_bits_, loss_bits_, large_bits_;
};

}  // namespace torch_mma
