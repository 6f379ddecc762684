// Kernels for test_emulator.py. Each copies or multiplies correctly unless it is told to make one mistake.
#pragma once

#include <ptx/barrier.cuh>
#include <ptx/io.cuh>
#include <ptx/mma.cuh>
#include <ptx/number.cuh>
#include <ptx/tma.cuh>
#include <ptx/warp.cuh>
#include <ptx/wgmma.cuh>

namespace torch_mma {

// test_emulator.py reads these names.
enum class Mistake : i64 {
  kNone,
  kNoAwait,
  kGlobalOverrun,
  kSharedOverrun,
  kPointerOverrun,
  kMisaligned,
  kLonelyBarrier,
  kLonelyShuffle,
  kTooManyBytes,
  kExitedBlock,
  kNoCopyWait,
  kNoBlockSync,
  kEarlyWgmma,
  kNoWgmmaWait,
};

// Reverses 64 floats through shared memory, with 64 threads.
template <class>
struct Reverse {
  struct Params {
    const float* input;
    float* output;
    Mistake mistake;
  };

  static TORCH_MMA_DEVICE void run(const Params& p) {
    const int i = ptx::thread_index();
    float* shared = reinterpret_cast<float*>(ptx::shared_memory());
    if (p.mistake != Mistake::kNoAwait) ptx::await_previous_kernel();
    if (p.mistake == Mistake::kGlobalOverrun) ptx::load(p.input + i + 1);
    if (p.mistake == Mistake::kSharedOverrun) ptx::store(shared + i + 1, 0.f);
    if (p.mistake == Mistake::kPointerOverrun) shared[i + 4096] = 0.f;
    if (p.mistake == Mistake::kMisaligned) ptx::load(reinterpret_cast<const Vector<float, 4>*>(p.input + 1));
    if (p.mistake == Mistake::kLonelyBarrier && i < 32) ptx::named_sync(5, 64);
    if (p.mistake == Mistake::kLonelyShuffle && i == 3) ptx::shuffle(0, 0);
    ptx::cp_async<4>(shared + i, p.input + i);
    ptx::cp_async_commit();
    if (p.mistake != Mistake::kNoCopyWait) ptx::cp_async_wait<0>();
    if (p.mistake != Mistake::kNoBlockSync) ptx::sync_block();
    ptx::store(p.output + i, shared[63 - i]);
  }
};

// A[64, 64] times B[64, 128] in float16, which two blocks of 128 threads both compute from shared loads.
template <class Config>
struct Multiply {
  struct Params {
    ptx::TensorMap a, b, output;
    Mistake mistake;
  };
  static constexpr int kBoxBytes = 64 * 128;

  static TORCH_MMA_DEVICE u64 descriptor(const char* tile, int k) {
    const u32 address = ptx::shared_address(tile) + k * (Config::kKMajor ? 2 : 128);
    return (address & 0x3FFFF) >> 4 | u64{kBoxBytes >> 4} << 16 | u64{1024 >> 4} << 32 | u64{1} << 62;
  }

  static TORCH_MMA_DEVICE void run(const Params& p) {
    const int i = ptx::thread_index(), rank = ptx::cluster_rank();
    char *a = ptx::shared_memory(), *b = a + kBoxBytes, *staged = b + 2 * kBoxBytes;
    u64* full = reinterpret_cast<u64*>(staged + 2 * kBoxBytes);
    if (i == 0) ptx::mbarrier_init(full, 1);
    ptx::fence_barrier_init();
    ptx::sync_cluster();
    ptx::await_previous_kernel();
    if (p.mistake == Mistake::kExitedBlock) return ptx::store_remote(full + 1, 1 - rank, u64{});
    if (i == 0) {
      const int x = Config::kKMajor ? 0 : 64 * rank, y = Config::kKMajor ? 64 * rank : 0;
      ptx::mbarrier_arrive_and_expect(full, 3 * kBoxBytes + 16 * (p.mistake == Mistake::kTooManyBytes));
      ptx::tma_load(a, p.a, full, 0, 0, 0);
      ptx::tma_multicast(b + rank * kBoxBytes, p.b, full, x, y, 0, 0b11);
    }
    if (p.mistake != Mistake::kEarlyWgmma) wait(full);

    float d[64] = {};
    ptx::wgmma_fence();
    for (int k = 0; k < 64; k += 16) {
      ptx::wgmma<Half, -1, Config::kKMajor, Config::kKMajor>(d, descriptor(a, k), descriptor(b, k), k > 0);
    }
    ptx::wgmma_commit();
    if (p.mistake != Mistake::kNoWgmmaWait) ptx::wgmma_wait<0>();
    ptx::pin(d);
    ptx::sync_cluster();
    wait(full);

#pragma unroll
    for (int j = 0; j < 64; j++) {
      const int row = i / 32 * 16 + i % 32 / 4 + j / 2 % 2 * 8, column = j / 4 * 8 + i % 4 * 2 + j % 2;
      char* element = staged + column / 64 * kBoxBytes + row * 128 + (column % 64 * 2 ^ row % 8 * 16);
      *reinterpret_cast<Half*>(element) = ptx::narrow<Half>(-d[j]);
    }
    ptx::fence_async_proxy();
    ptx::sync_block();
    if (i == 0) ptx::tma_store(p.output, staged + rank * kBoxBytes, 64 * rank, 0, 0);
    ptx::tma_store_wait<0>();
  }

  static TORCH_MMA_DEVICE void wait(u64* barrier) {
    while (!ptx::mbarrier_try_wait(barrier, 0)) {
    }
  }
};

// One warp multiplies A[16, 16] by B[16, 8], both row-major float16, with each mma.sync shape in turn.
template <class>
struct MultiplyInWarp {
  struct Params {
    const Vector<Half, 8>*a, *b;
    float* output;  // [4, 16, 8]
  };

  static TORCH_MMA_DEVICE void run(const Params& p) {
    const int lane = ptx::lane_index(), g = lane / 4, t = lane % 4;
    auto* rows = reinterpret_cast<Vector<Half, 8>*>(ptx::shared_memory());
    ptx::await_previous_kernel();
    rows[lane] = ptx::load(p.a + lane);
    if (lane < 16) rows[32 + lane] = ptx::load(p.b + lane);
    ptx::sync_warp();
    const auto a_at = [&](int m, int k) { return rows[2 * m + k / 8][k % 8]; };
    const auto b_at = [&](int k, int n) { return rows[32 + k][n]; };

    u32 a[4], b[2];
    float d[3][4] = {}, volta[8] = {};
    ptx::ldmatrix<false>(a, rows + lane % 16 * 2 + lane / 16);
    ptx::ldmatrix<true>(b, rows + 32 + lane % 16);
    ptx::mma_m16n8k16<Half>(d[0], a, b);
    for (int k = 0; k < 2; k++) ptx::mma_m16n8k8(d[1], a + 2 * k, b + k);
    for (int k = t; k < 16; k += 8) {
      for (int i = 0; i < 4; i++) a[i] = bit_cast<u32>(ptx::widen(a_at(g + i % 2 * 8, k + i / 2 * 4))) | 0x1FFF;
      for (int i = 0; i < 2; i++) b[i] = bit_cast<u32>(ptx::widen(b_at(k + 4 * i, g)));
      ptx::mma_m16n8k8_tf32(d[2], a, b);
    }
    for (int i = 0; i < 12; i++) ptx::store(p.output + (i / 2 * 8 + g) * 8 + 2 * t + i % 2, d[i / 4][i % 4]);

    const int h = lane / 16 * 4, top = g % 2 * 8;
    for (int k = 0; k < 16; k += 4) {
      Vector<Half, 4> row, columns;
      for (int i = 0; i < 4; i++) row[i] = a_at(top + h + t, k + i), columns[i] = b_at(k + t, h + i);
      const auto a_words = bit_cast<Vector<u32, 2>>(row), b_words = bit_cast<Vector<u32, 2>>(columns);
      ptx::mma_m8n8k4<true, false>(volta, a_words.element, b_words.element);
    }
    for (int i = 0; i < 8; i++) {
      ptx::store(p.output + (48 + top + h + (lane & 1) + (i & 2)) * 8 + (i & 4) + (lane & 2) + (i & 1), volta[i]);
    }
  }
};

// Rounds each float to float16 and to bfloat16, and widens it again.
template <class>
struct Round {
  struct Params {
    const float* input;
    Vector<float, 2>* output;
  };

  static TORCH_MMA_DEVICE void run(const Params& p) {
    const u32 i = ptx::block_index() * 256 + ptx::thread_index();
    ptx::await_previous_kernel();
    const float x = ptx::load(p.input + i);
    ptx::store(p.output + i, {ptx::widen(ptx::narrow<Half>(x)), ptx::widen(ptx::narrow<BFloat16>(x))});
  }
};

}  // namespace torch_mma
