// How the fused matmuls read a weight, straight from the checkpoint layout.
//
// Compile-time parameters:
//   BITS     1 to 4, or 8
//   TABLE    1 if codes are indices into a codebook, 0 for signed bytes
//   BY_ROW   1 if there is a scale per row, 0 for blocks whose size is a power of two
//   NESTED   1 if scales are 8-bit codes
//   GROUP    a run of columns that never crosses a block
#pragma once

#include "common.cuh"

struct Args {
  const u16* x;
  const u16* bias;
  u16* y;
  const u8* codes;
  const void* scales;
  const float* codebook;
  const float* outer_scales;
  const float* scale_codebook;
  const float* scale_offset;
  const float* zeros;  // always null
  i64 bits, block_size, block_shift;
  double unit;
  i64 rows, out_features, in_features;
};

// Shared memory starts with a table. Each pair of codes, or 8-bit code, has a copy of its values
// per bank, so that lookups never conflict.
constexpr int kTableBytes = TABLE * 32 * 4 << (BITS == 8 ? 8 : 2 * BITS);

// What `fill_table` needs from this lane. Loading it early hides the latency.
__device__ inline float load_entry(const Args& args) {
  return BITS < 8 ? args.codebook[threadIdx.x % (1 << BITS)] : 0;
}

template <int kThreads>
__device__ inline void fill_table(const Args& args, float entry, float factor = 1) {
  entry *= factor;
#pragma unroll
  for (int i = threadIdx.x; i < kTableBytes / 16; i += kThreads) {
    const int both = i / 8;
    const u32 pair = BITS == 8 ? round_pair(args.codebook[both] * factor, 0)
                               : round_pair(__shfl_sync(~0u, entry, both >> BITS),
                                            __shfl_sync(~0u, entry, both % (1 << BITS)));
    reinterpret_cast<uint4*>(shared)[i] = make_uint4(pair, pair, pair, pair);
  }
}

// The entry for a byte of `word`, whose lowest `shift` bits must be zero and are left out. One dot
// product picks the byte and makes the address.
__device__ inline u32 look_up(u32 word, int byte, int shift = 0) {
  const u32 offset = __dp4a(word, 128u >> shift << 8 * byte, threadIdx.x % 32 * 4);
  return *reinterpret_cast<const u32*>(shared + offset);
}

// The values of codes `first` and `first + 1` of eight 8-bit ones.
__device__ inline u32 byte_pair(u32 low, u32 high, int first) {
  if (!TABLE) return signed_pair(low, high, first);
  const u32 both = __byte_perm(low, high, first * 0x11 + 0x10);
  return __byte_perm(look_up(both, 0), look_up(both, 1), 0x5410);
}

// Below 4 bits, a run of 8 codes is BITS bytes. This makes __byte_perm put those from `byte` on at
// the top of a word, the first one highest.
__device__ inline u32 run_selector(u32 byte) { return 0x0120 + byte % 4 * 0x1110; }

// The values of the `index`th pair of such a run.
__device__ inline u32 narrow_pair(u32 run, int index) {
  const u32 pair = run >> 25 - 2 * BITS * (index + 1) & kTableBytes - 128;
  return *reinterpret_cast<const u32*>(shared + (pair | threadIdx.x % 32 * 4));
}

// A block's scale in two steps, so that other work can hide the first one's latency.
struct StoredScale {
  float value;
  u32 code;

  __device__ void load(const Args& args, i64 block) {
    if (NESTED) code = static_cast<const u8*>(args.scales)[block];
    value = NESTED ? args.outer_scales[block >> 8] : static_cast<const float*>(args.scales)[block];
  }

  __device__ float decode(const Args& args, float offset) const {
    return NESTED ? __fadd_rn(__fmul_rn(args.scale_codebook[code], value), offset) : value;
  }
};

// Draws the scales of weights `begin` to `end` into L2. That is safe before the previous kernel has
// ended, whatever it still writes. With few rows, codes too were no faster.
__device__ inline void prefetch_scales(const Args& args, i64 begin, i64 end, int thread,
                                       int threads) {
  if (BY_ROW || __CUDA_ARCH__ < 900) return;
  constexpr int kBytes = NESTED ? 1 : 4;
  const i64 first = (begin >> args.block_shift) * kBytes, last = (end >> args.block_shift) * kBytes;
  for (i64 at = first + thread * 128; at < last; at += threads * 128) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const u8*>(args.scales) + at));
  }
}

// What turns the sum for a row of the weight into its output.
struct Finish {
  float scale, bias;

  __device__ void load(const Args& args, int row) {
    scale = BY_ROW ? static_cast<const float*>(args.scales)[row] * float(args.unit) : 1;
    bias = args.bias ? widen(args.bias[row]) : 0;
  }

  __device__ float operator()(float sum) const { return sum * scale + bias; }
};
