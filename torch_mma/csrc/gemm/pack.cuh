// Packing: rewrites operands of any strides as the aligned 16-bit planes that the tensor cores' loads need.
//
// 32-bit rows are scaled by a power of two that takes their peak to [2^14, 2^15), and may be split into float16 high
// and low halves. Elements far below the peak lose accuracy. A few do no harm, but the range flag is raised if over a
// quarter of a row's nonzero elements are tiny, or if at some k all rows' are.
#pragma once

#include <gemm/algebra.cuh>
#include <gemm/strided.cuh>
#include <primitives/axes.cuh>
#include <ptx/barrier.cuh>
#include <ptx/warp.cuh>

namespace torch_mma {

// It starts as zeros. A word for each batch and group of 8 k follows it: bit i says that some row has an element of
// ordinary size at the group's i-th k, and bit 8 + i that some row has a tiny one.
struct RangeRecord {
  u32 flag, finished_blocks;
  TORCH_MMA_DEVICE u32* groups() { return reinterpret_cast<u32*>(this + 1); }
};

// A thread takes kRows rows at a time and 8 of K, which is 16 bytes of each packed row. kLanesK threads share the rows.
template <class Job, int kThreads>
struct PackOperand {
  using Source = typename Job::Source;
  using Packed = typename Job::Packed;
  static constexpr int kGroup = 8, kRows = Source::kVectorRows, kLanesK = Job::kLanesK, kStrips = kThreads / kLanesK;
  using Block = float[Source::kPlanes][kRows][kGroup];
  // A round of a thread is kHeld groups, whose loads are in flight together.
  static constexpr int kHeld = Job::kHeld, kRoundGroups = kHeld * kLanesK;
  using Round = Block[kHeld];
  enum Track { kSource = 0, kTarget = 2, kScale, kRecord, kFirstGroup, kTracks };

  struct Params {
    Strided<Source> source;  // its "rows" lie along whichever axis, rows or batch, has the least stride
    Packed* target;
    float* scales;
    i64 target_row_stride, target_k_stride, target_plane_stride, scale_stride, record_stride, first_record;
    i64 k, groups, groups_per_strip, strips;
    i64 witness_share;  // of 2^32: the strips that report groups in which all is ordinary
    Complex<float> signs;
    Axes<Job::kRank, kTracks> axes;
  };

  static TORCH_MMA_DEVICE void run(const Params& params, u32 block, RangeRecord* record) {
    const u32 thread = ptx::thread_index();
    const u32 strip = Job::kRowsFastest ? thread % kStrips : thread / kLanesK;
    const u32 lane = Job::kRowsFastest ? thread / kStrips : thread % kLanesK;
    const i64 index = i64{block} * kStrips + strip;
    const auto place = params.axes.template locate<typename Job::Index>(smaller(index, params.strips - 1));
    const auto source = params.source.from(place.offset + kSource, 0);
    const int first = place[kFirstGroup] + lane;
    const int end = index < params.strips ? smaller(params.groups, place[kFirstGroup] + params.groups_per_strip) : 0;
    const auto read = [&](Round& x, int group) {
      const auto k = [&](int held) { return i64{group + held * kLanesK} * kGroup; };
      if (k(kHeld - 1) + kGroup <= params.k) {
#pragma unroll
        for (int held = 0; held < kHeld; held++) source.read(x[held], k(held));
      } else {
#pragma unroll
        for (int held = 0; held < kHeld; held++) {
          k(held) + kGroup <= params.k ? source.read(x[held], k(held))
                                       : source.template read<true>(x[held], k(held), params.k);
        }
      }
    };

    Round x;
    float scales[kRows];
    u32* peaks = reinterpret_cast<u32*>(ptx::shared_memory()) + strip * kRows;
    u32* scores = peaks + kStrips * kRows;
#pragma unroll
    for (int r = 0; r < kRows; r++) scales[r] = 1;
    if constexpr (Job::kScaled) {
      find_peaks(x, peaks, scores, lane, first, end, read);
#pragma unroll
      for (int r = 0; r < kRows; r++) {
        const u32 exponent = larger(peaks[r] >> 23, 15u) - 14;
        scales[r] = bit_cast<float>((254 - exponent) << 23);
        if (lane == 0 && end > 0) {
          ptx::store(params.scales + place[kScale] + r * params.scale_stride, bit_cast<float>(exponent << 23));
        }
      }
    }

    // Too few witnesses can only raise the flag needlessly. The multiplier scatters them over the rows.
    const bool is_witness = u32(index) * 0x9E3779B9u < params.witness_share;

    // Backwards: the last round is still in the registers, and the caches most likely hold those just before it.
    int score[kRows] = {};
    const int last = first < end ? end - 1 - (end - 1 - first) % kRoundGroups : -1;
#pragma unroll 1
    for (int round = last; round >= first; round -= kRoundGroups) {
      if (!Job::kScaled || round != last) read(x, round);
#pragma unroll
      for (int held = 0; held < kHeld; held++) {
        const int group = round + held * kLanesK;
        if (held > 0 && group >= end) break;
        u32* words = record->groups() + params.first_record + place[kRecord] + group;
        Finding findings[kRecordWords];
        if constexpr (Job::kScaled) judge(findings, x[held], scales, score, words, params.record_stride, is_witness);
#pragma unroll
        for (int r = 0; r < kRows; r++) {
          write(params, params.target + place[kTarget] + r * params.target_row_stride, group, x[held], r, scales[r]);
        }
#pragma unroll
        for (int i = 0; i < Job::kScaled * kRecordWords; i++) findings[i].report(words + i * params.record_stride);
      }
    }

    if constexpr (Job::kScaled) {
#pragma unroll
      for (int r = 0; r < kRows; r++) {
        const u32 sum = across_lanes(score[r], [](u32 a, u32 b) { return a + b; });
        if (leads_warp(lane)) ptx::atomic_add(scores + r, sum);
      }
      ptx::sync_block();
#pragma unroll
      for (int r = 0; r < kRows; r++) {
        if (lane == 0 && int(scores[r]) > 0) ptx::atomic_or(&record->flag, 1);
      }
    }
  }

 private:
  // The threads of one warp that share rows lie this far apart, and there are so many.
  static constexpr int kLaneDistance = Job::kRowsFastest ? kStrips : 1;
  static constexpr int kWarpLanes = larger(1, smaller(kLanesK, kWarpSize / kLaneDistance));

  static TORCH_MMA_DEVICE bool leads_warp(u32 lane) { return lane % kWarpLanes == 0; }

  template <class Combine>
  static TORCH_MMA_DEVICE u32 across_lanes(u32 x, Combine combine) {
#pragma unroll
    for (int i = 1; i < kWarpLanes; i *= 2) x = combine(x, ptx::shuffle_xor(x, i * kLaneDistance));
    return x;
  }

  // Positive floats order as their bits do. A NaN is passed over: it spoils its row whatever the scale.
  template <class Read>
  static TORCH_MMA_DEVICE void find_peaks(Round& x, u32* peaks, u32* scores, u32 lane, int first, int end, Read read) {
    float peak[kRows] = {};
#pragma unroll
    for (int r = 0; r < kRows; r++) {
      if (lane == 0) peaks[r] = scores[r] = 0;
    }
#pragma unroll 1
    for (int round = first; round < end; round += kRoundGroups) {
      read(x, round);
#pragma unroll
      for (int i = 0; i < kHeld * Source::kPlanes * kRows * kGroup; i++) {
        const int r = i / kGroup % kRows, line = i / (kRows * kGroup);
        peak[r] = fmaxf(peak[r], fabsf(x[line / Source::kPlanes][line % Source::kPlanes][r][i % kGroup]));
      }
    }
    ptx::sync_block();
#pragma unroll
    for (int r = 0; r < kRows; r++) {
      const u32 bits = across_lanes(bit_cast<u32>(peak[r]), [](u32 a, u32 b) { return larger(a, b); });
      if (leads_warp(lane)) ptx::atomic_max(peaks + r, bits);
    }
    ptx::sync_block();
  }

  // What a thread saw in a group, and what the record's word held. Only `report` has to wait for that load.
  struct Finding {
    static constexpr u32 kAllOrdinary = (1 << kGroup) - 1;
    u32 seen, known;

    static TORCH_MMA_DEVICE bool is_all_ordinary(u32 bits) { return (bits & kAllOrdinary) == kAllOrdinary; }

    // Once every k of a group is ordinary nothing else matters, and a plain store is much cheaper than an atomic.
    TORCH_MMA_DEVICE void report(u32* word) const {
      if (is_all_ordinary(known) || !(seen & ~known)) return;
      is_all_ordinary(seen) ? ptx::store_cache_global(word, kAllOrdinary) : void(ptx::atomic_or(word, seen));
    }
  };
  static constexpr int kRecordWords = Job::kRowsAreBatches ? kRows : 1;

  // float16's least step is 2^-24. An element is tiny if that is too coarse for the 24 or 11 bits it should keep;
  // for 11 bits with a wide margin, which covers the smaller elements of a column that still counts as ordinary.
  static TORCH_MMA_DEVICE void judge(Finding* findings, const Block& x, const float (&scales)[kRows],
                                     int (&score)[kRows], const u32* words, i64 record_stride, bool is_witness) {
    constexpr float kTiny = Job::kSplit ? 0.5f : 1.0f / 16;
    u32 seen = 0;
#pragma unroll
    for (int r = 0; r < kRows; r++) {
#pragma unroll
      for (int plane = 0; plane < Source::kPlanes; plane++) {
        u32 ordinary = 0, nonzero = 0;
#pragma unroll
        for (int i = 0; i < kGroup; i++) {
          if (fabsf(x[plane][r][i] * scales[r]) >= kTiny) ordinary |= 1 << i;
          if (fabsf(x[plane][r][i]) > 0) nonzero |= 1 << i;
        }
        score[r] += 3 * __popc(nonzero) - 4 * __popc(ordinary);
        seen |= ordinary | (nonzero & ~ordinary) << kGroup;
      }
      if (Job::kRowsAreBatches || r == kRows - 1) {
        const int i = r % kRecordWords;
        const bool is_silent = Finding::is_all_ordinary(seen) && !is_witness;
        findings[i] = {seen, is_silent ? seen : ptx::load_cache_global(words + i * record_stride)};
        seen = 0;
      }
    }
  }

  static TORCH_MMA_DEVICE void write(const Params& params, Packed* row, int group, const Block& x, int r, float scale) {
    const i64 k = i64{group} * kGroup, position = Job::kSplit ? k + k / kSplitRun * kSplitRun : k;
    const float to_real = scale * params.signs.real, to_imag = scale * params.signs.imag;
    const auto value = [&](int plane, int i) {
      const float real = x[0][r][i] * to_real, imag = x[Source::kPlanes - 1][r][i] * to_imag;
      return plane == 0 ? real : plane == 1 ? imag : fmaf(0.5f, real, 0.5f * imag);
    };
#pragma unroll
    for (int plane = Job::kFirstPlane; plane < Job::kPlanes; plane++) {
      Packed* line = row + (plane - Job::kFirstPlane) * params.target_plane_stride;
      Vector<Vector<Packed, 2>, kGroup / 2> high, low;
#pragma unroll
      for (int i = 0; i < kGroup / 2; i++) {
        const float even = value(plane, 2 * i), odd = value(plane, 2 * i + 1);
        high[i] = ptx::narrow<Packed>(even, odd);
        low[i] = ptx::narrow<Packed>(even - ptx::widen(high[i][0]), odd - ptx::widen(high[i][1]));
      }
      put(params, line, position, high);
      if constexpr (Job::kSplit) put(params, line, position + kSplitRun, low);
    }
  }

  template <class Pairs>
  static TORCH_MMA_DEVICE void put(const Params& params, Packed* row, i64 position, const Pairs& pairs) {
    if constexpr (Job::kKMajor) {
      ptx::store(reinterpret_cast<Pairs*>(row + position), pairs);
    } else {
#pragma unroll
      for (int i = 0; i < kGroup; i++) ptx::store(row + (position + i) * params.target_k_stride, pairs[i / 2][i % 2]);
    }
  }
};

// Both operands in one launch, so that their blocks overlap. If only one needs packing, it is given twice.
template <class Config>
struct Pack {
  using First = PackOperand<typename Config::First, Config::kThreads>;
  using Second = PackOperand<typename Config::Second, Config::kThreads>;

  struct Params {
    typename First::Params first;
    typename Second::Params second;
    i64 first_blocks, blocks;
    RangeRecord* record;
    i64 record_groups;
  };

  static TORCH_MMA_DEVICE void run(const Params& params) {
    ptx::await_previous_kernel();
    // Reporting to `judge_groups` takes as long as short rows do, so a block of scaled rows may take many turns.
    constexpr bool kScaled = Config::First::kScaled;
    u32 block = ptx::block_index();
    do {
      if (block < params.first_blocks) {
        First::run(params.first, block, params.record);
      } else {
        Second::run(params.second, block - params.first_blocks, params.record);
      }
      if constexpr (kScaled) ptx::sync_block();
    } while (kScaled && (block += ptx::block_count()) < params.blocks);
    if constexpr (kScaled) judge_groups(params);
  }

  // The last block to finish looks for a k at which there are only tiny elements.
  static TORCH_MMA_DEVICE void judge_groups(const Params& params) {
    bool& is_last = *reinterpret_cast<bool*>(ptx::shared_memory());
    if (ptx::thread_index() == 0) {
      ptx::fence_device();
      is_last = ptx::atomic_add(&params.record->finished_blocks, 1) == ptx::block_count() - 1;
      if (is_last) ptx::fence_device();
    }
    ptx::sync_block();
    if (!is_last) return;
    u32 only_tiny = 0;
#pragma unroll 8
    for (i64 group = ptx::thread_index(); group < params.record_groups; group += Config::kThreads) {
      const u32 seen = ptx::load_cache_global(params.record->groups() + group);
      only_tiny |= seen >> 8 & ~seen;
    }
    if (only_tiny) ptx::atomic_or(&params.record->flag, 1);
  }
};

// Zeroes the range record ahead of the packing.
template <class Config>
struct Clear {
  struct Params {
    u32* words;
    i64 count;
  };

  static TORCH_MMA_DEVICE void run(const Params& params) {
    ptx::await_previous_kernel();
    const i64 index = i64{ptx::block_index()} * Config::kThreads + ptx::thread_index();
    if (index < params.count) ptx::store(params.words + index, 0u);
  }
};

}  // namespace torch_mma
