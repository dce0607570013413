// How the fused matmuls read a weight, straight from the checkpoint layout.
//
// Compile-time parameters:
//   BITS         1 to 6, or 8
//   TABLE        1 if codes are indices into a codebook; 0 for signed bytes, and for 5 or 6 bits
//   LOWEST       the first of consecutive whole levels, if there are offsets or no table
//   SPAN         what has a scale: a `Span`
//   BY_ROW       1 if that is a row, and there are no offsets. It can then multiply the row's sum
//   NESTED       1 if scales are 8-bit codes
//   OFFSETS      1 if there are offsets or zero points
//   OFFSET_SIGN  the factor from the stored offsets, or 0 for zero points
//   RUN          columns whose scales are loaded together: a power of two that divides the width
//   BLOCK        those of them that share a scale
//   GROUP        those of these that a kernel scales at a time
//   SCALE_* and ZERO_*, each with TYPE, BITS, LOWEST and PER_OUTER: the parameters of `Numbers`
#pragma once

#include "numbers.cuh"

enum Span { kBlockSpan, kRowSpan, kTileSpan };  // a block's size is a power of two

struct Args {
  const u16* x;
  const u16* bias;
  u16* y;
  const u8* codes;
  const void* scales;
  const float* codebook;
  const void* outer_scales;
  const float* scale_codebook;
  const float* scale_offset;
  const void* zeros;
#if ZERO_PER_OUTER
  const void* outer_zeros;
#endif
  i64 bits, block_size, block_shift;
  double unit;
  i64 rows, out_features, in_features;
};

// Which of several weights has `tile`, if they share out the tiles in their order. It is left as
// the index within that weight.
template <int kTileRows, int kCount>
__device__ inline int find_weight(const Args (&each)[kCount], int& tile) {
  int which = 0;
#pragma unroll
  for (int i = 0; i < kCount - 1; i++) {
    const int tiles = (int(each[i].out_features) + kTileRows - 1) / kTileRows;
    if (which == i && tile >= tiles) which++, tile -= tiles;
  }
  return which;
}

// With offsets, the levels are centred on zero. Or else a level times its scale and the offset
// would both be larger than the weight, and so would their rounding errors.
constexpr int kCentre = OFFSETS ? LOWEST + (1 << BITS - 1) : 0;

// Computed levels are divided by 2^kShift, so that scales fit in fp16 whenever the weights do.
constexpr int kShift = TABLE || BY_ROW ? 0 : BITS - 2;

// Shared memory starts with a table. Each pair of codes, or 8-bit code, has a copy of its values
// per bank, so that lookups never conflict.
constexpr int kTableBytes = TABLE * 32 * 4 << (BITS == 8 ? 8 : 2 * BITS);

// What `fill_table` needs from this lane. Loading it early hides the latency.
__device__ inline float load_entry(const Args& args) {
  return TABLE && BITS < 8 ? args.codebook[threadIdx.x % (1 << BITS)] - kCentre : 0;
}

// The power of two that, taken out of the codebook and put into the scales, gives those the size of
// the weights. They then fit in fp16 whenever the weights do.
__device__ inline float codebook_size(const Args& args, float entry) {
  if (BF16 || BY_ROW || !TABLE) return 1;
  u32 exponent = __float_as_uint(entry) & 0x7f800000;
  for (int i = threadIdx.x % 32; BITS == 8 && i < 256; i += 32)
    exponent = max(exponent, __float_as_uint(args.codebook[i]) & 0x7f800000);
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    exponent = max(exponent, __shfl_sync(~0u, exponent, threadIdx.x % 32 ^ distance));
  return exponent == 0 || exponent >= 0x7f000000 ? 1 : __uint_as_float(exponent);
}

template <int kThreads>
__device__ inline void fill_table(const Args& args, float entry, float factor = 1) {
  entry *= factor;
#pragma unroll
  for (int first = 0; first < kTableBytes / 16; first += kThreads) {
    const u32 i = first + threadIdx.x, both = i / 8;
    const u32 pair = BITS == 8 ? round_pair((args.codebook[both] - kCentre) * factor, 0)
                               : round_pair(__shfl_sync(~0u, entry, both >> BITS),
                                            __shfl_sync(~0u, entry, both % (1 << BITS)));
    if (kTableBytes / 16 % kThreads == 0 || i < kTableBytes / 16)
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
  if (!TABLE) return signed_pair<kShift>(low, high, first);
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

// With 5 or 6 bits, the `index`th pair of a run that starts at `byte` of `low` and ends in `high`.
// A pair lies within two bytes.
__device__ inline u32 wide_pair(u32 low, u32 high, u32 byte, u32 index) {
  constexpr u32 kMask = (1 << BITS) - 1;
  constexpr u32 kLess = kBase<kShift> + 0x10001 * (kCentre - LOWEST) | kSigns;
  const u32 bit = 2 * BITS * index;
  const u32 window = __byte_perm(low, high, (byte % 4 + bit / 8) * 0x11 + 1);
  const u32 first = insert(window >> 16 - BITS - bit % 8, kMask, kBase<kShift>);
  return fma_pairs(insert(window << 2 * BITS + bit % 8, kMask << 16, first), kOnes, kLess);
}

// The index of a weight's scale.
__device__ inline i64 block_at(const Args& args, i64 row, int column, i64 width) {
  if (SPAN == kRowSpan) return row;
  if (SPAN == kTileSpan) return (row >> 7) * (width + 127 >> 7) + (column >> 7);
  if (BLOCK < RUN) return row * u32(u64(width) / BLOCK) + u32(column) / BLOCK;
  return row * width + column >> args.block_shift;
}

template <int kCount>
using ScaleNumbers = Numbers<kCount, SCALE_TYPE, SCALE_BITS, SCALE_LOWEST, SCALE_PER_OUTER>;
template <int kCount>
using ZeroNumbers = Numbers<kCount, ZERO_TYPE, ZERO_BITS, ZERO_LOWEST, ZERO_PER_OUTER>;

// The scales and offsets of `kColumns` of a run, in two steps as in `Fields`.
template <int kColumns>
struct StoredScales {
  static constexpr int kCount = (kColumns + BLOCK - 1) / BLOCK;
  using Scales = ScaleNumbers<NESTED ? 1 : kCount>;
  static constexpr int kRegisters = Scales::kRegisters + NESTED * Fields<kCount, 8>::kRegisters +
                                    OFFSETS * ZeroNumbers<kCount>::kRegisters;

  Scales scales;  // or if they are nested, the outer one
  Fields<kCount, 8> codes;
  ZeroNumbers<kCount> zeros;

  template <bool kOnce>
  __device__ void load(const Args& args, i64 block) {
    if (NESTED) codes.template load<kOnce>(args.scales, block);
    NESTED ? scales.template load<false>(args.outer_scales, nullptr, block >> 8)
           : scales.template load<kOnce>(args.scales, args.outer_scales, block);
#if ZERO_PER_OUTER
    zeros.template load<kOnce>(args.zeros, args.outer_zeros, block);
#else
    if (OFFSETS) zeros.template load<kOnce>(args.zeros, nullptr, block);
#endif
  }

  __device__ float scale(const Args& args, float nested_offset, int index) const {
    if (!NESTED) return scales[index] * (1 << kShift);
    return __fadd_rn(__fmul_rn(args.scale_codebook[codes.whole(index)], scales[0]), nested_offset);
  }

  __device__ float offset(int index) const {
    if (!OFFSET_SIGN) return (kCentre - zeros[index]) * scales[index];
    return kCentre * scales[index] + OFFSET_SIGN * zeros[index];
  }
};

// Draws the scales and offsets of some rows into L2. That is safe before the previous kernel has
// ended, whatever it still writes. With few rows, codes too were no faster.
__device__ inline void prefetch_scales(const Args& args, int first_row, int rows, int width,
                                       int thread, int threads) {
  if (SPAN == kTileSpan || ARCH < 90) return;
  const u64 first = block_at(args, first_row, 0, width);
  const u32 count = block_at(args, rows, 0, width);
  constexpr int kScaleBits = NESTED ? 8 : ScaleNumbers<1>::kBitsEach;
  prefetch_numbers<kScaleBits>(args.scales, first, count, thread, threads);
  if (OFFSETS)
    prefetch_numbers<ZeroNumbers<1>::kBitsEach>(args.zeros, first, count, thread, threads);
#if SCALE_PER_OUTER
  prefetch_numbers<16 / SCALE_PER_OUTER>(args.outer_scales, first, count, thread, threads);
#endif
#if ZERO_PER_OUTER
  prefetch_numbers<16 / ZERO_PER_OUTER>(args.outer_zeros, first, count, thread, threads);
#endif
}

// What turns the sum for a row of the weight into its output.
struct Finish {
  float scale, bias;

  __device__ void load(const Args& args, int row) {
    ScaleNumbers<1> stored;
    if (BY_ROW) stored.load<false>(args.scales, nullptr, row);
    scale = BY_ROW ? stored[0] * float(args.unit) : 1;
    bias = args.bias ? widen(args.bias[row]) : 0;
  }

  __device__ float operator()(float sum) const { return sum * scale + bias; }
};
