// Scales, zero points or offsets in their stored form, as formats/scales.py describes it.
#pragma once

#include "common.cuh"

enum FloatType { kFloat32, kFloat16, kBfloat16 };

// Those of `kRun` consecutive blocks. Loading them and reading them are two steps, so that other
// work can hide the first one's latency. With `kBits` they are packed, and else floats of `kType`.
template <int kRun, int kType, int kBits, int kLowest, int kPerOuter>
struct Numbers {
  static constexpr int kBitsEach = kBits ? kBits : kType == kFloat32 ? 32 : 16;
  static constexpr int kRunBits = kRun * kBits;
  // A run starts at a multiple of this many bits.
  static constexpr int kStep = kRunBits % 8 ? kRunBits & -kRunBits : 8;
  static constexpr int kLoads = kBits ? (8 - kStep + kRunBits + 7) / 8 : kRun;
  static constexpr int kRegisters = kLoads + (kPerOuter > 0) + (kStep < 8);
  static_assert(kPerOuter % kRun == 0);

  u32 loaded[kLoads], outer, phase;

  // `block` is a multiple of kRun. The loads are streaming ones, for the reason of `read_once`.
  __device__ void load(const void* stored, const void* outers, i64 block) {
    if constexpr (kBits > 0) {
      const i64 bit = block * kBits;
      const u8* first = static_cast<const u8*>(stored) + (bit >> 3);
      phase = kStep < 8 ? bit & 7 : 0;
#pragma unroll
      for (int i = 0; i < kLoads; i++)  // the last may repeat, so that none lies past the run
        loaded[i] = __ldcs(first + (i && i == kLoads - 1 ? (phase + kRunBits - 1) / 8 : i));
      if constexpr (kPerOuter > 0)
        outer = __ldcs(static_cast<const u16*>(outers) + u64(block) / kPerOuter);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; i++) {
        loaded[i] = kType == kFloat32 ? __ldcs(static_cast<const u32*>(stored) + block + i)
                                      : __ldcs(static_cast<const u16*>(stored) + block + i);
      }
    }
  }

  __device__ float operator[](int index) const {
    if constexpr (kBits > 0) {
      const int first = index * kBits / 8, last = (8 - kStep + (index + 1) * kBits - 1) / 8;
      u32 window = 0;
#pragma unroll
      for (int i = first; i <= last; i++) window = window << 8 | loaded[i];
      const u32 code = window >> 8 * (last + 1) - (index + 1) * kBits - phase & (1 << kBits) - 1;
      // In the mantissa of 2^23, which is quicker than a conversion.
      const float number = __uint_as_float(code | 0x4b000000) - (8388608 - kLowest);
      return kPerOuter ? __fmul_rn(number, from_float16(outer)) : number;
    } else {
      if (kType == kFloat16) return from_float16(loaded[index]);
      return __uint_as_float(loaded[index] << 32 - kBitsEach);
    }
  }
};

// Draws the numbers of weights `begin` to `end` into L2. A block of 2^shift weights has `kBits`.
template <int kBits>
__device__ inline void prefetch_numbers(const void* const& stored, i64 begin, i64 end, i64 shift,
                                        int thread, int threads) {
  const auto byte = [](i64 block) { return kBits % 8 ? block * kBits >> 3 : block * (kBits / 8); };
  const i64 first = byte(begin >> shift), last = byte(end >> shift);
  for (i64 at = first + thread * 128; at < last; at += threads * 128) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const u8*>(stored) + at));
  }
}
