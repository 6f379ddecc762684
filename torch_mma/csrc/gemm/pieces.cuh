// The pieces of a split product (algebra.cuh) on wgmma, which runs while the warps go on.
#pragma once

#include <ptx/wgmma.cuh>

namespace torch_mma {

// Calls start(Constant<i>, registers) for each piece, and fold(Constant<i>, registers) once its products have ended.
// With two buffers, the tensor cores have the next piece to work on while the CUDA cores fold one.
template <int kCount, int kBuffers, int kRegisters, class Start, class Fold>
TORCH_MMA_DEVICE void for_each_piece(float (&buffers)[kBuffers][kRegisters], Start start, Fold fold) {
  static_for<kCount + kBuffers - 1>([&](auto index) {
    constexpr int kStarted = decltype(index)::kValue, kEnded = kStarted - (kBuffers - 1);
    if constexpr (kStarted < kCount) start(index, buffers[kStarted % kBuffers]);
    if constexpr (kEnded >= 0) {
      ptx::wgmma_wait<smaller(kStarted, kCount - 1) - kEnded>();
      ptx::pin(buffers[kEnded % kBuffers]);
      fold(Constant<kEnded>{}, buffers[kEnded % kBuffers]);
    }
  });
}

}  // namespace torch_mma
