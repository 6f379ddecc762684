// Takes a warp's mma.sync results to global memory through shared memory, so that its stores run along whole rows.
#pragma once

#include <gemm/epilogue.cuh>
#include <ptx/barrier.cuh>
#include <ptx/warp.cuh>

namespace torch_mma {

// Sixteen rows of a warp's tile, in float32 and not yet finished.
template <class Out, int kParts, int kColumns>
class ResultStrip {
  static constexpr int kRows = 16, kRun = Out::kVector;
  static constexpr int kPitch = kColumns | 8;  // neighbouring rows' fragments then fall on different banks
  static constexpr int kLanesAcross = common_divisor(kColumns / kRun, kWarpSize), kLanesDown = kWarpSize / kLanesAcross;

 public:
  TORCH_MMA_DEVICE void put(int row, int column, Complex<float> first, Complex<float> second) {
    auto* target = reinterpret_cast<Vector<float, 2 * kParts>*>(number_[row][column]);
    if constexpr (kParts == 1) {
      ptx::store(target, {first.real, second.real});
    } else {
      ptx::store(target, {first.real, first.imag, second.real, second.imag});
    }
  }

  // Finishes and stores all that a warp has put, for the strip whose corner is (row, column). The 32 threads that do so
  // lie kSpacing apart.
  template <int kSpacing>
  TORCH_MMA_DEVICE void flush(const Epilogue<Out>& epilogue, const Place& place, int row, int column) const {
    const auto sync = [] { kSpacing > 1 ? ptx::sync_block() : ptx::sync_warp(); };
    const u32 seat = u32(ptx::thread_index()) / kSpacing % kWarpSize;
    const int top = seat / kLanesAcross, left = seat % kLanesAcross * kRun;
    const auto corner = epilogue.corner(place, row + top, column + left);
    constexpr int kAcross = kColumns / (kLanesAcross * kRun), kRuns = kRows / kLanesDown * kAcross;
    const auto down = [](int run) { return run / kAcross * kLanesDown; };
    const auto across = [](int run) { return run % kAcross * kLanesAcross * kRun; };

    Complex<float> results[kRuns][kRun];
    sync();
#pragma unroll
    for (int run = 0; run < kRuns; run++) get(results[run], top + down(run), left + across(run));
    sync();
#pragma unroll
    for (int i = 0; i < kRuns * kRun; i++) {
      Complex<float>& x = results[i / kRun][i % kRun];
      x = epilogue.finish(x, place, row + top + down(i / kRun), column + left + across(i / kRun) + i % kRun);
    }
    if (row + kRows <= epilogue.rows && column + kColumns <= epilogue.columns) {
#pragma unroll
      for (int run = 0; run < kRuns; run++) epilogue.template store<true>(results[run], corner, down(run), across(run));
    } else {
#pragma unroll
      for (int run = 0; run < kRuns; run++) epilogue.store(results[run], corner, down(run), across(run));
    }
  }

 private:
  TORCH_MMA_DEVICE void get(Complex<float> (&x)[kRun], int row, int column) const {
    constexpr int kAtOnce = smaller(kRun, 4 / kParts);
#pragma unroll
    for (int i = 0; i < kRun; i += kAtOnce) {
      const auto floats = ptx::load(reinterpret_cast<const Vector<float, kAtOnce * kParts>*>(number_[row][column + i]));
#pragma unroll
      for (int j = 0; j < kAtOnce; j++)
        x[i + j] = {floats[j * kParts], kParts == 2 ? floats[j * kParts + kParts - 1] : 0};
    }
  }

  float number_[kRows][kPitch][kParts];
};

}  // namespace torch_mma
