// How a product is dealt out: to batches, to slices of K, and to tiles. schedule/work.py writes these structs.
#pragma once

#include <primitives/axes.cuh>
#include <ptx/io.cuh>
#include <ptx/warp.cuh>

namespace torch_mma {

TORCH_MMA_DEVICE u32 lane() { return ptx::thread_index() & kLaneIndexBits; }

// What moves along a product's outer axes: offsets into tensors, then plain positions.
enum Track { kA = 0, kB = 2, kOut = 4, kAddend, kScaleA, kScaleB, kSlice, kRow, kColumn, kGuard, kTracks };
using Place = Offsets<kTracks>;

// An operand has a track for each of its first two planes. Gauss's third lies like the first.
TORCH_MMA_DEVICE constexpr int track(Track operand, int plane) { return operand + plane % 2; }

// Packing raises a flag when float16 cannot hold the inputs. Two kernels are launched, and the flag picks one.
enum Gate { kAlways, kIfInRange, kIfOutOfRange };

template <class Config>
struct Work {
  i64 items;                       // tiles, or threads' shares
  i64 slice_steps, longer_slices;  // the first slices of K have one step more
  Axes<Config::kRank, kTracks> axes;
  const u32* range_flag;

  // Only a gated kernel waits here. The others first work out their addresses, while the kernel ahead still runs.
  TORCH_MMA_DEVICE i64 items_to_do() const {
    if constexpr (Config::kGate == kAlways) return items;
    ptx::await_previous_kernel();
    return (ptx::load_cache_global(range_flag) != 0) == (Config::kGate == kIfOutOfRange) ? items : 0;
  }

  template <class Index>
  TORCH_MMA_DEVICE Index first_step(Index slice) const {
    return slice * Index(slice_steps) + smaller(slice, Index(longer_slices));
  }
};

struct Tile {
  int row, column;  // counted in tiles
  int first_step, steps;
  Place place;
};

// Tiles that run at the same time should form a near-square patch, so that they share operands in L2. They go down
// bands of a few rows, column by column, and every other band runs backwards.
struct TileOrder {
  Divisor tiles, band_tiles, band_rows, last_band_rows;
  i64 whole_bands, columns;

  // A block's tile in one of its kMatrices matrices. Past the batch's end, it does its first matrix again.
  template <int kMatrices, class Config>
  TORCH_MMA_DEVICE Tile tile_in(const Work<Config>& work, u32 block, u32 matrix) const {
    if constexpr (kMatrices == 1) return tile(work, block);
    const u32 within = tiles.peel(block), first = block * kMatrices * u32(tiles.value) + within;
    const i64 index = first + matrix * i64(tiles.value);
    return tile(work, index < work.items ? u32(index) : first);
  }

  template <class Config>
  TORCH_MMA_DEVICE Tile tile(const Work<Config>& work, u32 index) const {
    u32 band = tiles.peel(index);
    u32 column = band_tiles.peel(band);
    const Divisor rows = band < u32(whole_bands) ? band_rows : last_band_rows;
    const int row = band * u32(band_rows.value) + rows.peel(column);
    const Place place = work.axes.template locate<u32>(index);
    const int slice = place[kSlice], first = work.first_step(slice);
    return {row, int(band % 2 ? columns - 1 - column : column), first, work.first_step(slice + 1) - first, place};
  }
};

}  // namespace torch_mma
