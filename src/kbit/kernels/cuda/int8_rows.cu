// Quantizes the rows of x to int8, and marks its outlier columns. `quantize_rows` in interface.py
// defines that. A thread block keeps its row in registers.
//
// Compile-time parameters, beside those of the headers:
//   WIDTH  columns of x, a multiple of 8

#include "common.cuh"

struct Args {
  const uint4* x;
  uint2* codes;
  float* scales;
  u8* marked;  // zeros
  float threshold;
};

constexpr int kThreads = 256, kRowPieces = WIDTH / 8;
constexpr int kPieces = (kRowPieces + kThreads - 1) / kThreads;
constexpr float kBoost = 0x1p64f;

__device__ inline u32 largest_in_block(u32 own) {
  u32* each = reinterpret_cast<u32*>(shared);
  each[threadIdx.x / 32] = __reduce_max_sync(~0u, own);
  __syncthreads();
  return __reduce_max_sync(~0u, each[threadIdx.x % (kThreads / 32)]);
}

// The sum's last place is 1, so it rounds to even and leaves the code in its low byte.
__device__ inline u32 encode(float value, float boost, float factor) {
  const float scaled = value * boost * factor;
  return __float_as_uint(fminf(fmaxf(scaled == scaled ? scaled : 0, -127), 127) + 0x1.8p23f);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    int8_rows(const __grid_constant__ Args args) {
  await_previous_kernel();
  const i64 first = i64(blockIdx.x) * kRowPieces + threadIdx.x;
  const auto is_inside = [](int piece) { return threadIdx.x + piece * kThreads < kRowPieces; };
  uint4 pieces[kPieces];
#pragma unroll
  for (int p = 0; p < kPieces; p++)
    pieces[p] = is_inside(p) ? args.x[first + p * kThreads] : uint4{};

  float values[kPieces][8];
  u32 largest = 0;  // as integers, magnitudes keep their order and a NaN is the largest
#pragma unroll
  for (int p = 0; p < kPieces; p++) {
    const u32 words[4] = {pieces[p].x, pieces[p].y, pieces[p].z, pieces[p].w};
    u32 large = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      values[p][i] = widen(u16(words[i / 2] >> i % 2 * 16));
      if (fabsf(values[p][i]) >= args.threshold) values[p][i] = 0, large |= 1 << i;
      largest = max(largest, __float_as_uint(values[p][i]) & 0x7fffffff);
    }
    // Blocks that race store the same. Looking first spares most of them the store.
    for (; large; large &= large - 1) {
      u8& mark = args.marked[(threadIdx.x + p * kThreads) * 8 + __ffs(large) - 1];
      if (!mark) mark = 1;
    }
  }

  const float scale = __uint_as_float(largest_in_block(largest));
  if (threadIdx.x == 0) args.scales[blockIdx.x] = scale;
  const float boost = scale < 1 / kBoost ? kBoost : 1;
  const float factor = scale == 0 ? 0 : __frcp_rn(scale * boost) * 127;
#pragma unroll
  for (int p = 0; p < kPieces; p++) {
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      pairs[i] = __byte_perm(encode(values[p][2 * i], boost, factor),
                             encode(values[p][2 * i + 1], boost, factor), 0x40);
    }
    if (!is_inside(p)) break;
    args.codes[first + p * kThreads] = make_uint2(__byte_perm(pairs[0], pairs[1], 0x5410),
                                                  __byte_perm(pairs[2], pairs[3], 0x5410));
  }
}
