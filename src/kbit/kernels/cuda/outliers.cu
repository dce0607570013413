// Gathers the outlier columns of an int8 matmul: of the weight its codes, and of x what its codes
// lost. Both come out as (steps, rows, 32), padded with zeros. The host never learns how many.
//
// Each thread block lists the columns for itself, which saves a launch. Then a warp takes a row.

#include "common.cuh"

struct Args {
  const u8* marked;
  const u16* x;
  const signed char *x_codes, *weight;
  const float* x_scales;
  u16* lost;
  signed char* outlier_weights;
  int* count;
  int rows, height, width;
};

constexpr int kWarps = 32;

__device__ inline int running_total(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value += before;
  }
  return value;
}

__device__ inline int list_columns(const Args& args, u16* columns, int* totals) {
  const int span = (args.width + 32 * kWarps - 1) / (32 * kWarps), begin = threadIdx.x * span;
  const int end = min(begin + span, args.width);
  int own = 0;
  for (int column = begin; column < end; column++) own += args.marked[column] != 0;
  const int in_warp = running_total(own);
  if (threadIdx.x % 32 == 31) totals[threadIdx.x / 32] = in_warp;
  __syncthreads();
  const int total = totals[threadIdx.x % 32], in_block = running_total(total);
  int at = __shfl_sync(~0u, in_block - total, threadIdx.x / 32) + in_warp - own;
  for (int column = begin; own && column < end; column++)
    if (args.marked[column]) columns[at++] = column;
  __syncthreads();
  return __shfl_sync(~0u, in_block, 31);
}

extern "C" __global__ void __launch_bounds__(32 * kWarps)
    outliers(const __grid_constant__ Args args) {
  await_previous_kernel();
  u16* columns = reinterpret_cast<u16*>(shared + 4 * kWarps);
  const int count = list_columns(args, columns, reinterpret_cast<int*>(shared));
  if (blockIdx.x == 0 && threadIdx.x == 0) *args.count = count;

  const int lane = threadIdx.x % 32, first = blockIdx.x * kWarps + threadIdx.x / 32;
  for (int done = 0; done < count; done += 32) {
    const bool inside = done + lane < count;
    const int column = inside ? columns[done + lane] : 0;
#pragma unroll 4
    for (i64 row = first; row < args.height; row += gridDim.x * kWarps) {
      args.outlier_weights[i64(done) * args.height + row * 32 + lane] =
          inside ? __ldg(args.weight + row * args.width + column) : 0;
    }
#pragma unroll 2
    for (i64 row = first; row < args.rows; row += gridDim.x * kWarps) {
      const i64 at = row * args.width + column;
      const float step = __ldg(args.x_scales + row) * float(1.0 / 127);
      const float lost = inside ? widen(__ldg(args.x + at)) - __ldg(args.x_codes + at) * step : 0;
      args.lost[i64(done) * args.rows + row * 32 + lane] = u16(round_pair(lost, 0));
    }
  }
}
