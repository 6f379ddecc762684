// Takes a warp's mma.sync results to global memory through shared memory, so that its stores run along whole rows.
#pragma once

#include <gemm/epilogue.cuh>
#include <gemm/macros.cuh>
#include <gemm/tile_order.cuh>
#include <ptx/barrier.cuh>
#include <ptx/warp.cuh>

namespace torch_mma {

// Sixteen rows of a warp's tile, in 32 bits and not yet finished.
template <class Out, int kParts, int kColumns>
class ResultStrip {
  using Real = typename Epilogue<Out>::Real;
  static constexpr int kRows = 16;
  static constexpr int kPitch = kColumns | 8;  // neighbouring rows' fragments then fall on different banks

 public:
  TORCH_MMA_DEVICE void put(Position at, Complex<Real> first, Complex<Real> second) {
    auto* target = reinterpret_cast<Vector<Real, 2 * kParts>*>(number_[at.row][at.column]);
    if constexpr (kParts == 1) {
      ptx::store(target, {first.real, second.real});
    } else {
      ptx::store(target, {first.real, first.imag, second.real, second.imag});
    }
  }

  // Finishes and stores all that a warp has put, for the strip whose corner is (row, column). The 32 threads that do so
  // lie kSpacing apart, and each takes runs of kRun columns.
  template <int kRun, int kSpacing>
  TORCH_MMA_DEVICE void flush(const Epilogue<Out>& epilogue, const Place& place, int row, int column) const {
    constexpr int kLanesAcross = common_divisor(kColumns / kRun, kWarpSize), kLanesDown = kWarpSize / kLanesAcross;
    const auto sync = [] { kSpacing > 1 ? ptx::sync_block() : ptx::sync_warp(); };
    const u32 seat = u32(ptx::thread_index()) / kSpacing % kWarpSize;
    const int top = seat / kLanesAcross, left = seat % kLanesAcross * kRun;
    const auto corner = epilogue.corner(place, row + top, column + left);
    constexpr int kAcross = kColumns / (kLanesAcross * kRun), kRuns = kRows / kLanesDown * kAcross;
    const auto down = [](int run) { return run / kAcross * kLanesDown; };
    const auto across = [](int run) { return run % kAcross * kLanesAcross * kRun; };

    Complex<Real> results[kRuns * kRun];
    sync();
#pragma unroll
    for (int run = 0; run < kRuns; run++) get<kRun>(results + run * kRun, top + down(run), left + across(run));
    sync();
    epilogue.finish(results, place, [&](int i) -> Coordinates<int> {
      return {row + top + down(i / kRun), column + left + across(i / kRun) + i % kRun};
    });
    const auto store = [&](bool is_inside) {
#pragma unroll
      for (int run = 0; run < kRuns; run++) {
        const bool is_wanted = is_inside || (down(run) < corner.rows && across(run) < corner.columns);
        epilogue.template store<kRun>(results + run * kRun, corner, down(run), across(run), is_wanted);
      }
    };
    const bool is_usual = kRun > 1 || kSpacing > 1;  // and so worth a second copy of the code, with no checks
    const bool is_inside = row + kRows <= epilogue.rows && column + kColumns <= epilogue.columns;
    (is_usual && is_inside) ? store(true) : store(false);
  }

 private:
  template <int kRun>
  TORCH_MMA_DEVICE void get(Complex<Real>* x, int row, int column) const {
    constexpr int kAtOnce = smaller(kRun, 4 / kParts);
#pragma unroll
    for (int i = 0; i < kRun; i += kAtOnce) {
      const auto floats = ptx::load(reinterpret_cast<const Vector<Real, kAtOnce * kParts>*>(number_[row][column + i]));
#pragma unroll
      for (int j = 0; j < kAtOnce; j++)
        x[i + j] = {floats[j * kParts], kParts == 2 ? floats[j * kParts + kParts - 1] : 0};
    }
  }

  Real number_[kRows][kPitch][kParts];
};

}  // namespace torch_mma
