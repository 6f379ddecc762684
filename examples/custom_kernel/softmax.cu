// A row softmax on torch_mma's headers. A block holds two teams of four warps. Each team takes one row and has a named
// barrier of its own, so the teams never wait for each other.
#include <primitives/barrier.cuh>
#include <primitives/warp.cuh>

namespace mma = torch_mma;

constexpr int kTeams = 2, kTeamWarps = 4, kTeamThreads = kTeamWarps * mma::kWarpSize;

// Gives every thread of the team the result.
template <class Op>
__device__ float team_reduce(float value, float (&of_warp)[kTeamWarps], mma::NamedBarrier barrier) {
  const int lane = threadIdx.x & mma::kLaneIndexBits;
  value = mma::warp_reduce<Op>(value);
  if (lane == 0) of_warp[threadIdx.x / mma::kWarpSize] = value;
  barrier.arrive_and_wait();
  return mma::warp_reduce<Op>(lane < kTeamWarps ? of_warp[lane] : mma::identity<Op, float>());
}

__global__ void softmax_rows(const float* input, float* output, long rows, long width) {
  __shared__ float peaks[kTeams][kTeamWarps], sums[kTeams][kTeamWarps];
  const int team = threadIdx.y;
  const long row = long{blockIdx.x} * kTeams + team;
  if (row >= rows) return;
  const mma::NamedBarrier barrier(kTeamThreads, team);
  input += row * width;
  output += row * width;

  float peak = mma::identity<mma::Max, float>(), sum = 0;
  for (long i = threadIdx.x; i < width; i += kTeamThreads) peak = fmaxf(peak, input[i]);
  peak = team_reduce<mma::Max>(peak, peaks[team], barrier);
  for (long i = threadIdx.x; i < width; i += kTeamThreads) sum += expf(input[i] - peak);
  sum = team_reduce<mma::Sum>(sum, sums[team], barrier);
  for (long i = threadIdx.x; i < width; i += kTeamThreads) output[i] = expf(input[i] - peak) / sum;
}

cudaError_t launch_softmax(const float* input, float* output, long rows, long width, cudaStream_t stream) {
  softmax_rows<<<(rows + kTeams - 1) / kTeams, dim3(kTeamThreads, kTeams), 0, stream>>>(input, output, rows, width);
  return cudaGetLastError();
}
