// Runs after a scaled product, and finds the results that the packing's losses may have harmed.
//
// In scaled units each tiny number loses at most 2^-25, so the 2-norm of what a row loses is at most
// lost = 2^-25 sqrt(tiny). By Cauchy and Schwarz, element (i, j) is then harmed by at most
//
//   harm = lost_i norm_j + norm_i lost_j,   or by nothing if the two spans do not meet.
//
// That is allowed up to share * (|A||B|)_ij, for which any lower bound will do. Each row and column of a tile must also
// keep its harm within line_share of its results, in the 2-norm. The tests come in the order of their cost:
//
// 1. The records alone. If most numbers of a row and a column are large, some of their terms must be large too.
// 2. |c_ij|, for each element and each line.
// 3. Ever more terms of a suspect's own sum. If those run out they have become the dot product, which replaces it.
//
// A tile with a harmed line, an infinity or too many suspects is listed, for a kernel that needs no packing.
#pragma once

#include <gemm/dot.cuh>
#include <gemm/epilogue.cuh>
#include <gemm/row_record.cuh>
#include <gemm/tile_order.cuh>
#include <primitives/warp.cuh>
#include <ptx/barrier.cuh>

namespace torch_mma {

template <class Config>
class Judge {
 public:
  struct Params {
    TORCH_MMA_FIELDS(JudgeParams);
  };

  // A block has up to one tile for each warp to screen. All its threads then judge those that are still in doubt.
  static TORCH_MMA_DEVICE void run(const Params& params) {
    if (!params.work.gate.is_open()) return;
    const auto index = [](u32 warp) { return ptx::block_index() + warp * ptx::block_count(); };
    const u32 warp = ptx::shuffle(ptx::thread_index() / kWarpSize, 0);
    const bool is_doubtful = index(warp) < params.work.items && !Judge(params, index(warp)).is_harmless();
    if (lane() == 0) shared().is_doubtful[warp] = is_doubtful;
    ptx::await_previous_kernel();
    ptx::sync_block();
#pragma unroll 1
    for (int i = 0; i < kWarps; i++) {
      if (shared().is_doubtful[i]) Judge(params, index(i)).judge_tile();
    }
  }

 private:
  using Out = typename Config::Out;
  // A block takes one tile, and has a thread for each of its lines: the rows, then the columns.
  static constexpr int kSide = Config::kJudgedSide, kLines = 2 * kSide, kWarps = kLines / kWarpSize;
  static constexpr int kRowsEach = kSide / kWarps, kColumnsEach = kSide / kWarpSize;  // of a thread, in a whole tile
  static constexpr int kLoads = 4, kStretch = kLoads * kWarpSize;
  static constexpr int kLeapLoads = 16 / Out::kParts, kLeap = kLeapLoads * kWarpSize;  // over terms that are zero
  static_assert(kRowsEach * kColumnsEach <= 64, "a thread's suspects are the bits of one word");

  struct Line {
    float lost, norm;
    float unit;      // takes the operand's numbers to scaled ones
    int first, end;  // its span within this slice of K; empty past the edge
    bool is_faint;   // so many of its numbers are tiny that they may be all its real or its imaginary parts
  };

  struct Shared {
    Line lines[kLines];
    u64 suspects[kWarps][kWarpSize];
    float column_excess[kWarps][kSide];
    u32 is_doubtful[kWarps], is_beyond_repair;
  };
  static_assert(sizeof(Shared) == Config::kSharedBytes, "the scheduler must know the shared memory's size");

  // The squares of an element's harm, and of a lower bound of its (|A||B|)_ij. Both are 0 if a NaN among the
  // inputs, or its addend, decides it. An overflow gives no lower bound, since the harm itself may have caused it.
  struct Measure {
    float harm, size;
    TORCH_MMA_DEVICE float excess(float share) const { return fmaf(-share * share, size, harm); }
  };

  const Params& params_;
  const u32 index_;
  const Tile tile_;
  const int thread_, top_, left_;

  TORCH_MMA_DEVICE Judge(const Params& params, u32 index)
      : params_(params),
        index_(index),
        tile_(params.order.tile(params.work, index)),
        thread_(ptx::thread_index()),
        top_(tile_.row * kSide),
        left_(tile_.column * kSide) {}

  static TORCH_MMA_DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(ptx::shared_memory()); }

  // Where a line's record and scale lie. Past the edge, those of the last line.
  TORCH_MMA_DEVICE i64 line_index(bool is_column, int own) const {
    return is_column ? tile_.place[kScaleB] + smaller(left_ + own, int(params_.epilogue.columns) - 1)
                     : tile_.place[kScaleA] + smaller(top_ + own, int(params_.epilogue.rows) - 1);
  }
  TORCH_MMA_DEVICE RowRecord record_of(bool is_column, int own) const {
    return ptx::load((is_column ? params_.b_records : params_.a_records) + line_index(is_column, own));
  }
  TORCH_MMA_DEVICE int numbers(bool is_column) const {
    return (is_column ? Config::B::kPlanes : Config::A::kPlanes) * int(params_.k);
  }
  static TORCH_MMA_DEVICE bool is_faint(const RowRecord& record, const Tally& tally) {
    return Out::kParts == 2 && tally.tiny > u32(record.end - record.first) / 4;
  }

  // By one warp. For u and v in [0, 1], uv >= u + v - 1. So where shares f and g of a row and a column are large, their
  // terms average (f + g - 1) kLarge^2 or more. The worst harm is held against K such terms with random signs.
  TORCH_MMA_DEVICE bool is_harmless() const {
    ptx::await_previous_kernel();
    float lost[2], norm[2], shares = -1;
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const RecordUnits units(numbers(side));
      u32 squares = 0, tiny = 0, capped = bit_cast<u32>(0x1p127f);
#pragma unroll
      for (int i = 0; i < kSide; i += kWarpSize) {
        const RowRecord record = record_of(side, i + lane());
        const Tally tally = units.tally(record);
        const bool is_unsound = record.counts == RowRecord::kInfinite || is_faint(record, tally);
        squares = larger(squares, bit_cast<u32>(tally.squares)), tiny = larger(tiny, tally.tiny);
        if (record.end) capped = smaller(capped, is_unsound ? 0 : bit_cast<u32>(tally.capped));
      }
      lost[side] = 0x1p-25f * sqrtf(warp_reduce<Max>(tiny));
      norm[side] = sqrtf(bit_cast<float>(warp_reduce<Max>(squares)));
      shares += fminf(bit_cast<float>(warp_reduce<Min>(capped)) / (RowRecord::kLarge * numbers(side)), 1);
    }
    const float mean = RowRecord::kLarge * RowRecord::kLarge * fmaxf(shares - 0x1p-10f, 0);  // clear of their rounding
    const float size = mean * sqrtf(int(params_.k));
    return fmaf(lost[0], norm[1], norm[0] * lost[1]) <= params_.line_share / 4 * size;
  }

  TORCH_MMA_DEVICE void judge_tile() {
    if (thread_ == 0) shared().is_beyond_repair = 0;
    ptx::sync_block();
    read_line();
    ptx::sync_block();
    shared().suspects[thread_ / kWarpSize][lane()] = measure_all();
    const bool is_worth_repairing = !shared().is_beyond_repair;
    ptx::sync_block();
    if (is_worth_repairing && !clear_or_repair()) ptx::atomic_or(&shared().is_beyond_repair, 1);
    ptx::sync_block();
    if (thread_ == 0 && shared().is_beyond_repair) {
      u32* listed = params_.work.listed;
      ptx::store(listed + 1 + ptx::atomic_add(listed, 1), index_);
    }
  }

  TORCH_MMA_DEVICE void read_line() {
    const bool is_column = thread_ >= kSide;
    const int own = thread_ % kSide;
    Line line = {};
    if (is_column ? left_ + own < params_.epilogue.columns : top_ + own < params_.epilogue.rows) {
      const RowRecord record = record_of(is_column, own);
      const u32 scale = ptx::load((is_column ? params_.b_scales : params_.a_scales) + line_index(is_column, own));
      const Tally tally = RecordUnits(numbers(is_column)).tally(record);
      const Span slice = params_.work.span(tile_, params_.k);
      line.lost = 0x1p-25f * sqrtf(tally.tiny), line.norm = sqrtf(tally.squares);
      line.unit = bit_cast<float>((254u << 23) - scale), line.is_faint = is_faint(record, tally);
      line.first = larger(record.first, slice.first), line.end = smaller(record.end, slice.end);
      if (record.counts == RowRecord::kInfinite) ptx::atomic_or(&shared().is_beyond_repair, 1);
    }
    shared().lines[thread_] = line;
  }

  TORCH_MMA_DEVICE Coordinates<int> element(int index, int warp, int lane) const {
    return {index / kColumnsEach * kWarps + warp, index % kColumnsEach * kWarpSize + lane};
  }

  // Tests the lines, and returns which of this thread's elements their own size does not clear.
  TORCH_MMA_DEVICE u64 measure_all() {
    constexpr int kAtOnce = 2 * kColumnsEach;
    float column_excess[kColumnsEach] = {};
    bool is_harmed = false;
    u64 suspects = 0;
#pragma unroll 1
    for (int first = 0; first < kRowsEach * kColumnsEach; first += kAtOnce) {
      Measure measures[kAtOnce];
      measure(measures, [&](int i) {
        const auto at = element(i, thread_ / kWarpSize, lane());
        return Coordinates<int>{at.row + first / kColumnsEach * kWarps, at.column};
      });
      float row_excess[2] = {};
      u32 bits = 0;
#pragma unroll
      for (int i = 0; i < kAtOnce; i++) {
        const float excess = measures[i].excess(params_.line_share);
        row_excess[i / kColumnsEach] += excess, column_excess[i % kColumnsEach] += excess;
        bits |= u32{measures[i].excess(params_.share) > 0} << i;
      }
      suspects |= u64{bits} << first;
#pragma unroll
      for (const float excess : row_excess) is_harmed |= warp_reduce<Sum>(excess) > 0;
    }
#pragma unroll
    for (int i = 0; i < kColumnsEach; i++)
      shared().column_excess[thread_ / kWarpSize][element(i, 0, lane()).column] = column_excess[i];
    ptx::sync_block();
    float excess = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; warp++) excess += shared().column_excess[warp][thread_ % kSide];
    if (is_harmed || excess > 0) ptx::atomic_or(&shared().is_beyond_repair, 1);
    ptx::sync_block();
    return suspects;
  }

  static TORCH_MMA_DEVICE float harm(const Line& row, const Line& column) {
    const bool meet = larger(row.first, column.first) < smaller(row.end, column.end);
    return meet ? fmaf(row.lost, column.norm, row.norm * column.lost) : 0;
  }

  // where(i) gives the Coordinates of element i within the tile.
  template <int kCount, class Where>
  TORCH_MMA_DEVICE void measure(Measure (&measures)[kCount], Where where) const {
    const auto& epilogue = params_.epilogue;
    const auto corner = epilogue.corner(tile_.place, top_, left_);
    Complex<float> stored[kCount], addends[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; i++) stored[i] = epilogue.load(corner, where(i).row, where(i).column);
    if constexpr (Out::kAffine) {
      epilogue.add_addend(addends, tile_.place,
                          [&](int i) { return Coordinates<int>{top_ + where(i).row, left_ + where(i).column}; });
    }
    const float over_alpha =
        Out::kAffine ? 1 / fmaxf(fabsf(epilogue.alpha.real) + fabsf(epilogue.alpha.imag), 0x1p-126f) : 1;
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      const Line &row = shared().lines[where(i).row], &column = shared().lines[kSide + where(i).column];
      const auto squared = [&](float x, float addend) {
        // The addend is no part of the product, but its rounding hides a harm as small.
        if constexpr (Out::kAffine) x = fmaxf(fabsf(x) * params_.rounding, fabsf(x - addend)) * over_alpha;
        x = x * fminf(row.unit, column.unit) * fmaxf(row.unit, column.unit);  // in the order that cannot overflow early
        return x * x;
      };
      const float real = squared(stored[i].real, addends[i].real), bound = harm(row, column);
      const float imag = Out::kParts == 2 ? squared(stored[i].imag, addends[i].imag) : 0;
      const bool has_two_parts = Config::A::kPlanes + Config::B::kPlanes > 2;
      const float size = has_two_parts && (row.is_faint || column.is_faint) ? fminf(real, imag) : real + imag;
      const bool overflows = fmaxf(fabsf(stored[i].real), fabsf(stored[i].imag)) > 0x1.FFFFFEp127f &&
                             is_finite(addends[i].real + addends[i].imag);
      measures[i] = is_finite(real + imag) ? Measure{bound * bound, size} : Measure{overflows ? bound * bound : 0, 0};
    }
  }

  // A warp takes suspects in turn, and gives up once they have cost as much as a few whole dot products. Each of its
  // lanes takes over from another warp, so the suspects of one row, or of one column, are spread over all warps.
  TORCH_MMA_DEVICE bool clear_or_repair() {
    const auto finder = [&](u32 lane) { return (thread_ / kWarpSize + lane) % kWarps; };
    u64 suspects = shared().suspects[finder(lane())][lane()];
    const Span slice = params_.work.span(tile_, params_.k);
    int stretches = 2 * kRowsEach + 4 * ((slice.end - slice.first) / kStretch);
#pragma unroll 1
    while (const u32 lanes = ptx::ballot(suspects != 0)) {
      const u32 owner = ptx::lowest_lane(lanes), low = suspects, high = suspects >> 32;
      const int index = ptx::shuffle(low ? __ffs(low) - 1 : __ffs(high) + 31, owner);
      if (lane() == owner) suspects &= suspects - 1;
      if (!walk(element(index, finder(owner), owner), stretches)) return false;
    }
    return true;
  }

  TORCH_MMA_DEVICE bool walk(Coordinates<int> at, int& stretches) {
    const Line &row = shared().lines[at.row], &column = shared().lines[kSide + at.column];
    const Dot<Config> dot(params_, tile_.place, top_ + at.row, left_ + at.column);
    const auto magnitude = [](Complex<float> x) { return fmaxf(fabsf(x.real), fabsf(x.imag)); };
    const int end = smaller(row.end, column.end);
    Complex<double> total = {};
    float size = 0;
#pragma unroll 1
    for (int k = larger(row.first, column.first); k < end; k += kStretch) {
      if (--stretches < 0) return false;
      Complex<float> piece = {};
#pragma unroll
      for (int i = 0; i < kLoads; i++) {
        const auto term = dot.term(k + i * kWarpSize + lane(), end);
        term.add_to(piece);
        size = fmaf(magnitude(term.a) * row.unit, magnitude(term.b) * column.unit, size);
      }
      total = {total.real + piece.real, total.imag + piece.imag};
      const float bound = warp_reduce<Sum>(size);
      if (harm(row, column) <= params_.share * bound) return true;
      // Two sparse lines may have no term at all.
#pragma unroll 1
      for (; bound == 0 && k + kStretch < end; k += kLeap, stretches--) {
        if (ptx::ballot(dot.template has_term<kLeapLoads, kWarpSize>(k + kStretch + lane(), end))) break;
      }
    }
    Complex<float> sum[1] = {warp_reduce<Sum>(Complex<float>{float(total.real), float(total.imag)})};
    const auto& epilogue = params_.epilogue;
    epilogue.finish(sum, tile_.place, [&](int) { return Coordinates<int>{top_ + at.row, left_ + at.column}; });
    epilogue.template store<1>(sum, epilogue.corner(tile_.place, top_, left_), at.row, at.column, lane() == 0);
    return true;
  }
};

}  // namespace torch_mma
