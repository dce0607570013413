// The scaled int8 matmul on sm_90a, with a 16-bit result. `Scaling` in interface.py defines it.
//
// One thread fills a ring, and runs ahead into the next tile while two warpgroups write the last.
// The outlier columns, which outliers.cu has gathered, pass through the same ring as floats.
//
// Compile-time parameters, beside those of the headers:
//   DEPTH  slots in the ring, of 128 columns

#include "tiles.cuh"

struct Launch {
  TensorMap x, weight, y, lost, outlier_weights;
  const float *x_scales, *weight_scales;
  const u16* bias;
  const int* outlier_count;
  int rows, height, width;
};

constexpr float kUnit = 1.0 / 127;
constexpr int kWeightBytes = 128 * 128, kSlotBytes = kWeightBytes + ROWS * 128;
constexpr int kOutlierStep = 32;
constexpr int kStaging = DEPTH * kSlotBytes, kScales = kStaging + kStagingBytes;
using Slots = Ring<0, kSlotBytes, DEPTH, kScales + 2 * ROWS * 4>;

__device__ inline void copy_operands(const Launch& launch, int outlier_steps) {
  const int share = blockIdx.x % BLOCKS * ROWS / BLOCKS;
  Slots slots;
  for (Tiles<false> tile(launch.rows, launch.height); tile.next();) {
    for (int column = 0; column < launch.width; column += 128, slots.advance()) {
      slots.reserve();
      slots.fill(launch.weight, tile.first_row, column);
      slots.fill<BLOCKS>(launch.x, tile.first_x + share, column, kWeightBytes + share * 128);
    }
    for (int step = 0; step < outlier_steps; step++, slots.advance()) {
      slots.reserve((128 + 2 * ROWS) * kOutlierStep);
      slots.fill(launch.outlier_weights, step * launch.height + tile.first_row, 0);
      slots.fill(launch.lost, step * launch.rows + tile.first_x, 0, kWeightBytes);
    }
  }
}

__device__ inline void multiply_codes(int width, Slots& slots, Sums& sums) {
  Slots previous;
#pragma unroll 1
  for (int column = 0; column < width; column += 128) {
    const u64 weights = describe(slots.offset() + threadIdx.x / 128 * 64 * 128);
    const u64 x = describe(slots.offset() + kWeightBytes);
    slots.acquire();
    begin_group();
#pragma unroll
    for (int i = 0; i < 4; i++) multiply(sums, weights + 2 * i, x + 2 * i);
    end_group();
    await_previous_group();
    if (column) previous.release<BLOCKS>();
    previous = slots;
    slots.advance();
  }
  await_all_groups(sums);
  previous.release<BLOCKS>();
}

__device__ inline void multiply_outliers(int steps, int row, Slots& slots, Sums& sums) {
#pragma unroll 1
  for (int step = 0; step < steps; step++, slots.advance()) {
    slots.acquire();
    const uint4* codes = reinterpret_cast<const uint4*>(shared + slots.offset()) + 2 * row;
    u32 weights[2][4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const uint4 bytes = codes[i / 2 + i % 2 * 16];
      weights[i / 2][i % 2] = signed_pair(bytes.x, bytes.y, threadIdx.x % 4 * 2);
      weights[i / 2][i % 2 + 2] = signed_pair(bytes.z, bytes.w, threadIdx.x % 4 * 2);
    }
    begin_group();
#pragma unroll
    for (int i = 0; i < 2; i++)
      multiply(sums, weights[i], describe(slots.offset() + kWeightBytes, 64) + 2 * i);
    end_group();
    await_all_groups(sums);
    slots.release<BLOCKS>();
  }
}

__device__ inline void multiply_tiles(const Launch& launch, int outlier_steps) {
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, group = threadIdx.x / 128;
  float* x_scales = reinterpret_cast<float*>(shared + kScales) + group * ROWS;
  Slots slots;
  for (Tiles<false> tile(launch.rows, launch.height); tile.next();) {
    float own[ROWS / 128], scale[2], bias[2];
#pragma unroll
    for (int i = 0; i < ROWS / 128; i++)
      own[i] = launch.x_scales[min(tile.first_x + 128 * i + threadIdx.x % 128, launch.rows - 1)];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int at = min(tile.first_row + row + 8 * half, launch.height - 1);
      scale[half] = launch.weight_scales[at] * kUnit;
      bias[half] = launch.bias ? widen(launch.bias[at]) : 0;
    }

    Sums sums = {};
    multiply_codes(launch.width, slots, sums);
#pragma unroll
    for (int i = 0; i < ROWS / 128; i++) x_scales[128 * i + threadIdx.x % 128] = own[i] * kUnit;
    sync_threads(1 + group, 128);
#pragma unroll
    for (int i = 0; i < ROWS / 2; i++)
      sums[i] = __float_as_uint(int(sums[i]) * x_scales[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2]);
    multiply_outliers(outlier_steps, row, slots, sums);
    write<kStaging>(launch.y, tile.first_x, tile.first_row, scale, bias, sums);
  }
  finish_tiles();
}

extern "C" __global__ void __launch_bounds__(384, 1)
#if BLOCKS > 1
    __cluster_dims__(BLOCKS)
#endif
        int8_matmul(const __grid_constant__ Launch launch) {
  Slots::create(8 * BLOCKS);
  BLOCKS > 1 ? sync_cluster() : __syncthreads();
  await_previous_kernel();
  const int outlier_steps =
      launch.outlier_count ? (*launch.outlier_count + kOutlierStep - 1) / kOutlierStep : 0;
  if (threadIdx.x < 256) {
    take_registers();
    multiply_tiles(launch, outlier_steps);
  } else {
    give_registers();
    if (threadIdx.x == 256) copy_operands(launch, outlier_steps);
  }
}
