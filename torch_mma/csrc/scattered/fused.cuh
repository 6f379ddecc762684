// A contraction over lists of axes, which reads its operands and writes its result where they lie.
//
// In shared memory the tiles are plain matrices, [batch][k][row] and [batch][k][column], from which each thread sums a
// square of results. Those then take A's place, and leave in the order of the result's memory.
#pragma once

#include <gemm/algebra.cuh>
#include <gemm/halves.cuh>
#include <gemm/macros.cuh>
#include <ptx/warp.cuh>
#include <scattered/walk.cuh>

namespace torch_mma {

// An operand's tile. A thread's kSide rows are vectors that lie `spacing` apart, between those of its neighbours.
template <class Element, int kParts, int kSide>
struct FusedOperand {
  using Number = Vector<Element, kParts>;
  static constexpr int kVector = smaller(kSide, int(16 / sizeof(Number)));

  TORCH_MMA_FIELDS(FusedOperand);

  TORCH_MMA_DEVICE int tile(int stage) const { return int(first_stage) + stage * int(stage_bytes); }
  TORCH_MMA_DEVICE int row(int i) const { return i / kVector * int(spacing) + i % kVector; }

  // From a byte of shared memory on, which then moves to the next k.
  TORCH_MMA_DEVICE void read(RealOf<Element> (&x)[kParts][kSide], int& at) const {
#pragma unroll
    for (int i = 0; i < kSide; i += kVector) {
      const auto chunk = ptx::load(shared_at<Vector<Element, kParts * kVector>>(at + row(i) * sizeof(Number)));
#pragma unroll
      for (int j = 0; j < kParts * kVector; j++) x[j % kParts][i + j / kParts] = ptx::widen(chunk[j]);
    }
    at += int(pitch) * sizeof(Number);
  }
};

template <class Config>
struct FusedContraction {
  static constexpr int kSide = Config::kSide, kParts = larger(Config::kPartsA, Config::kPartsB);
  using A = FusedOperand<typename Config::Element, Config::kPartsA, kSide>;
  using B = FusedOperand<typename Config::Element, Config::kPartsB, kSide>;
  using Real = RealOf<typename Config::Element>;
  using Result = Vector<typename Config::OutElement, kParts>;
  using Square = Real[kParts][kSide][kSide];

  struct Params {
    TORCH_MMA_FIELDS(FusedParams);
  };

  static TORCH_MMA_DEVICE void run(const Params& params) {
    const Walker a(params.a.walk, params.threads), b(params.b.walk, params.threads),
        out(params.writing, params.threads);
    const bool has_seat = ptx::thread_index() < int(params.seat_count);
    const auto seat = params.seats.template locate<u32>(ptx::thread_index());
    const int in_a = seat[0] * sizeof(*params.a.data), in_b = seat[1] * sizeof(*params.b.data);
    // Sums that CUDA cores had a part in need no nudge. There is no register to spare, so a bit of `in_out` says so.
    constexpr int kWasOnCores = Config::kOnTensorCores << 30;
    int in_out = seat[2];
    Square sums = {}, total = {};
    if constexpr (Config::kOnTensorCores) clear_stages(params);

    const auto fetch = [&](Origin origin, u32 step) {
      a.fetch<false>(params.a.tile(step % 2), params.a.data + origin[0]);
      if (step < 2 || params.moves_b) b.fetch<false>(params.b.tile(step % 2), params.b.data + origin[1]);
    };
    params.steps.for_each(fetch, [&](const Origin& origin, u32 step) {
      const int tile = params.a.tile(step % 2), x = tile + in_a, y = params.b.tile(step % 2) + in_b;
      if constexpr (Config::kOnTensorCores) {
        if (!multiply_split(sums, params, x, y)) in_out |= kWasOnCores;
      } else if (has_seat) {
        multiply(sums, params, x, y, params.depth);
      }
      u32 finished_sums = step;
      const bool ends_sum = params.steps.length.peel(finished_sums) == params.steps.length.value - 1;
      if (Config::kInPieces && params.steps.length.value > 1) {
        params.is_compensated ? add(total, sums, true) : add(total, sums, false);
        if (ends_sum) for_each_sum([&](int i, int m, int n) { sums[i][m][n] = total[i][m][n], total[i][m][n] = 0; });
      }
      if (!ends_sum) return;
      ptx::sync_block();
      const float nudge = in_out & kWasOnCores ? kNoNudge : params.nudge;
      in_out &= ~kWasOnCores;
      if (has_seat) put(tile, in_out, params, sums, nudge);
      for_each_sum([&](int part, int m, int n) { sums[part][m][n] = 0; });
      ptx::sync_block();
      out.send(params.out + origin[2], tile);
    });
  }

 private:
  template <class Body>
  static TORCH_MMA_DEVICE void for_each_sum(Body body) {
#pragma unroll
    for (int i = 0; i < kParts * kSide * kSide; i++) body(i / (kSide * kSide), i / kSide % kSide, i % kSide);
  }

  static TORCH_MMA_DEVICE void multiply(Square& sums, const Params& params, int in_a, int in_b, int depth) {
    const auto with_sign = [&](auto sign) {
      using Math = Algebra<Config::kPartsA, Config::kPartsB, decltype(sign)::kValue>;
#pragma unroll Config::kUnroll
      for (int k = 0; k < depth; k++) {
        Real x[Config::kPartsA][kSide], y[Config::kPartsB][kSide];
        params.a.read(x, in_a), params.b.read(y, in_b);
#pragma unroll
        for (int term = 0; term < Math::kTerms; term++) {
          for_each_sum([&](int sum, int m, int n) {
            const Real left = x[Math::plane_a(sum, term)][m], right = y[Math::plane_b(sum, term)][n];
            sums[sum][m][n] = multiply_add(Math::sign(sum, term) < 0 ? -left : left, right, sums[sum][m][n]);
          });
        }
      }
    };
    const bool conjugates = Config::kPartsA + Config::kPartsB == 4 && params.relative_sign < 0;
    conjugates ? with_sign(Constant<-1>{}) : with_sign(Constant<1>{});
  }

  // Tensor cores take whole groups of 8 k, so B's must end in zeros.
  static TORCH_MMA_DEVICE void clear_stages(const Params& params) {
    for (int at = params.a.tile(0) + 16 * ptx::thread_index(); at < params.b.tile(2); at += 16 * int(params.threads))
      ptx::store(shared_at<Vector<u32, 4>>(at), {});
  }

  // complex64 as high + low in TF32, a warp taking 32 x 16 results. An mma's rows g and g + 8 are the rows 2g and 2g +
  // 1 here, and two mma's columns c are 2c and 2c + 1. So fragments are vectors, and a thread still has a square.
  // It returns false if CUDA cores had to take some of K.
  template <int kArch = kTargetArch>
  static TORCH_MMA_DEVICE bool multiply_split(Square& sums, const Params& params, int in_a, int in_b) {
    constexpr int kBytes = sizeof(Complex<float>);
    const int g = lane() / 4, t = lane() % 4, a_pitch = params.a.pitch * kBytes, b_pitch = params.b.pitch * kBytes;
    const Tf32Halves<true> halves;
    bool is_all_split = true;
    const float unscale = 1 / (kLift * kLift), signed_unscale = params.relative_sign * unscale;
#pragma unroll 1
    for (int k = 0; k < int(params.depth); k += 8, in_a += 8 * a_pitch, in_b += 8 * b_pitch) {
      u32 x[2][2][2][4], y[2][2][2][2];  // by mma, high or low, real or imaginary, and register
      // Two rows, at k = 2t and 2t + 1, which stand for the mma's t and t + 4 and lie on different banks.
      // It returns the sum of their squares.
      const auto read = [&](int at, int pitch, auto word) {
        float squares = 0;
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const auto pair = ptx::load(shared_at<Vector<u32, 4>>(at + (2 * t + half) * pitch));
#pragma unroll
          for (int row = 0; row < 2; row++) {
#pragma unroll
            for (int part = 0; part < 2; part++) {
              u32& high = word(row, half, 0, part);
              halves.template split<kArch>(pair[2 * row + part], high, word(row, half, 1, part));
              squares = fmaf(bit_cast<float>(high), bit_cast<float>(high), squares);
            }
          }
        }
        return squares;
      };
      float squares = read(in_b + (2 * g - 4 * t) * kBytes, b_pitch,
                           [&](int n, int half, int level, int part) -> u32& { return y[n][level][part][half]; });
#pragma unroll
      for (int m = 0; m < 2; m++) {
        squares += read(in_a + 16 * m * kBytes, a_pitch, [&](int row, int half, int level, int part) -> u32& {
          return x[m][level][part][row + 2 * half];
        });
      }
      if (ptx::ballot(!(squares < 0x1p120f))) {  // CUDA cores take what might overflow once lifted
        Square piece = {};
        multiply(piece, params, in_a, in_b, smaller(8, int(params.depth) - k));
        add(sums, piece, false);
        is_all_split = false;
        continue;
      }
#pragma unroll
      for (int i = 0; i < 16; i++) {
        const int m = i / 8, n = i / 4 % 2, of_a = i / 2 % 2, of_b = i % 2;
        float d[4] = {};
#pragma unroll
        for (int j = 0; j < kSplitProducts; j++)
          ptx::mma_m16n8k8_tf32<kArch>(d, x[m][level_a(j)][of_a], y[n][level_b(j)][of_b]);
#pragma unroll
        for (int j = 0; j < 4; j++) {
          float& sum = sums[of_a ^ of_b][2 * m + j / 2][n + j % 2 * 2];
          sum = fmaf(d[j], !of_a ? unscale : of_b ? -signed_unscale : signed_unscale, sum);
        }
      }
    }
    return is_all_split;
  }

  static TORCH_MMA_DEVICE void add(Square& total, Square& piece, bool compensates) {
    for_each_sum([&](int part, int m, int n) { add_piece(total[part][m][n], piece[part][m][n], compensates); });
  }

  static TORCH_MMA_DEVICE void put(int tile, int corner, const Params& params, const Square& sums, float nudge) {
    ptx::obscure(corner);  // or all the addresses would be kept in registers from step to step
#pragma unroll
    for (int i = 0; i < kSide * kSide; i++) {
      const int m = i / kSide, n = i % kSide;
      Result result;
#pragma unroll
      for (int part = 0; part < kParts; part++) {
        Real x = sums[part][m][n] * (part ? params.signs.imag : params.signs.real);
        if constexpr (Config::kOnTensorCores) x = nudged(x, nudge);
        if constexpr (kSame<Real, double>) result[part] = x;
        if constexpr (kSame<Real, float>) result[part] = ptx::narrow<typename Config::OutElement>(x);
      }
      const int index = corner + params.a.row(m) + params.b.row(n) * int(params.result_pitch);
      ptx::store(scrambled<Result>(tile, index * sizeof(Result)), result);
    }
  }
};

}  // namespace torch_mma
