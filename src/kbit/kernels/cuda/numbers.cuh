// Scales, zero points or offsets in their stored form, as formats/scales.py describes it.
#pragma once

#include "common.cuh"

enum FloatType { kFloat32, kFloat16, kBfloat16 };

template <class T, bool kOnce>
__device__ inline T read(const u8* from) {
  const T* address = reinterpret_cast<const T*>(from);
  return kOnce ? __ldcs(address) : *address;
}

// The bytes of `kCount` consecutive fields of `kBits`, in loads as wide as their alignment allows.
// Loading them and reading them are two steps, so that other work can hide the first one's latency.
template <int kCount, int kBits>
struct Fields {
  static constexpr int kAllBits = kCount * kBits;
  static constexpr int kStep = kAllBits % 128 ? kAllBits & -kAllBits : 128;  // starts, in bits
  static constexpr int kLoadBytes = kStep < 8 ? 1 : kStep / 8;
  static constexpr int kBytes = (kAllBits + (kStep < 8 ? 15 - kStep : 0)) / 8;
  static constexpr int kPerWord = kLoadBytes < 4 ? kLoadBytes : 4;
  static constexpr int kRegisters = kBytes / kPerWord + (kStep < 8);

  u32 words[kBytes / kPerWord], phase;

  // `first` is a multiple of kCount. With `kOnce`, loads stream for the reason of `read_once`.
  template <bool kOnce>
  __device__ void load(const void* stored, i64 first) {
    const i64 byte = kBits % 8 ? first * kBits >> 3 : first * (kBits / 8);
    phase = kStep < 8 ? first * kBits & 7 : 0;
#pragma unroll
    for (int i = 0; i < kBytes; i += kLoadBytes) {
      // The last byte may repeat, so that none lies past the fields.
      const int at = kStep < 8 && i && i == kBytes - 1 ? (phase + kAllBits - 1) / 8 : i;
      const u8* from = static_cast<const u8*>(stored) + byte + at;
      u32* word = words + i / kPerWord;
      if constexpr (kLoadBytes == 16) {
        const uint4 four = read<uint4, kOnce>(from);
        word[0] = four.x, word[1] = four.y, word[2] = four.z, word[3] = four.w;
      } else if constexpr (kLoadBytes == 8) {
        const uint2 two = read<uint2, kOnce>(from);
        word[0] = two.x, word[1] = two.y;
      } else {
        word[0] = kLoadBytes == 4   ? read<u32, kOnce>(from)
                  : kLoadBytes == 2 ? read<u16, kOnce>(from)
                                    : read<u8, kOnce>(from);
      }
      // Or the compiler would put the load off until its value is needed.
      if (kOnce) asm volatile("" ::"r"(word[0]));
    }
  }

  // One of 8, 16 or 32 bits.
  __device__ u32 whole(int index) const {
    const int byte = index * kBits / 8;
    return words[byte / kPerWord] >> byte % kPerWord * 8 & ~0u >> 32 - kBits;
  }

  // One that is packed as codes are, plus `lowest`. It is put into a float's mantissa, which is
  // quicker than a conversion.
  __device__ float packed(int index, int lowest) const {
    const int first = index * kBits / 8, last = ((index + 1) * kBits - 1) / 8;
    u32 window = 0, place = 0;
    if constexpr (kStep < 8) {
#pragma unroll
      for (int i = 0; i < kBytes; i++) window = window << 8 | words[i];
      window >>= 8 * kBytes - (index + 1) * kBits - phase;
    } else {
      window = __byte_perm(words[last / kPerWord], words[first / kPerWord],
                           0x40 + first % kPerWord * 16 + last % kPerWord);
      place = 8 * (last + 1) - (index + 1) * kBits;
    }
    const u32 bits = insert(window, (1 << kBits) - 1 << place, 150 - place << 23);
    return __uint_as_float(bits) - ((1 << 23 - place) - lowest);
  }
};

// Those of `kCount` consecutive blocks. With `kBits` they are packed, and else floats of `kType`.
template <int kCount, int kType, int kBits, int kLowest, int kPerOuter>
struct Numbers {
  static constexpr int kBitsEach = kBits ? kBits : kType == kFloat32 ? 32 : 16;
  static constexpr int kRegisters = Fields<kCount, kBitsEach>::kRegisters + (kPerOuter > 0);
  static_assert(kPerOuter % kCount == 0);

  Fields<kCount, kBitsEach> fields;
  Fields<1, 16> outer;

  template <bool kOnce>
  __device__ void load(const void* stored, const void* outers, i64 block) {
    fields.template load<kOnce>(stored, block);
    if constexpr (kPerOuter > 0) outer.template load<kOnce>(outers, u64(block) / kPerOuter);
  }

  __device__ float operator[](int index) const {
    if constexpr (kBits > 0) {
      const float number = fields.packed(index, kLowest);
      return kPerOuter ? __fmul_rn(number, from_float16(outer.whole(0))) : number;
    } else {
      if (kType == kFloat16) return from_float16(fields.whole(index));
      return __uint_as_float(fields.whole(index) << 32 - kBitsEach);
    }
  }
};

// Draws the numbers of `count` blocks into L2, each of which has `kBits`.
template <int kBits>
__device__ inline void prefetch_numbers(const void* stored, u64 first, u32 count, u32 thread,
                                        u32 threads) {
  const u8* start = static_cast<const u8*>(stored) + first * kBits / 8;
#pragma unroll 1  // it mostly runs once, and long code delays the kernel's start
  for (u32 at = thread * 128; at < count / 8 * kBits; at += threads * 128)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(start + at));
}
