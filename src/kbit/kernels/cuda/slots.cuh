// How few_rows.cu keeps codes of each width in a slot of its ring, and makes A fragments of them.
#pragma once

#include "weight.cuh"

constexpr int kChunk = 128;  // columns in one ring slot
constexpr int kChunkBytes = kChunk * BITS / 8;
constexpr int kSlotStride = BITS == 3 ? 64 : kChunkBytes;
constexpr int kSlotBytes = 16 * kSlotStride;  // one tile of one chunk

// A slot holds 16 rows by 4 pieces of 32 columns. From each row `quad` and `quad + 8` and each
// piece, a lane takes 8 consecutive columns: words[piece][half].
using Words = u32[4][2][BITS > 4 ? 2 : 1];

#if BITS == 4

// Where a row's `index`th 16 bytes lie in a slot, swizzled so that reads have no bank conflicts.
__device__ inline u32 slot_offset(int row, int index) {
  return row * kChunkBytes + (index ^ (row >> 1 & 3)) * 16;
}

__device__ inline void read_slot(u32 slot, Words& words) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int p = 0; p < 4; p += 2) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[p][0][0]), "=r"(words[p][1][0]), "=r"(words[p + 1][0][0]),
                   "=r"(words[p + 1][1][0])
                 : "r"(slot + slot_offset(lane % 16, p + lane / 16))
                 : "memory");
  }
}

// The `index`th pair of values.
__device__ inline u32 decode(const u32 (&word)[1], int index) { return look_up(word[0], index); }

#elif BITS < 4

__device__ inline u32 slot_offset(int row, int index) {
  return row * kSlotStride + (index ^ row * kSlotStride / 128 % (kSlotStride / 16)) * 16;
}

#if BITS == 2

__device__ inline void read_slot(u32 slot, Words& words) {
  const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    asm volatile("ld.shared.u16 %0, [%1];"
                 : "=r"(words[i / 2][i % 2][0])
                 : "r"(slot + slot_offset(quad + i % 2 * 8, i / 4) + i / 2 % 2 * 8 + 2 * member)
                 : "memory");
  }
}

__device__ inline u32 decode(const u32 (&word)[1], int index) {
  return index % 2 ? look_up(word[0] & 0x0f0f, index / 2) : look_up(word[0] & 0xf0f0, index / 2, 4);
}

#else

__device__ inline void read_slot(u32 slot, Words& words) {
  const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const u32 first = i / 2 * 4 * BITS + member * BITS;
    u32 around[2] = {};
#pragma unroll
    for (int end = 0; end < (BITS == 3 ? 2 : 1); end++) {
      const u32 byte = first + end * (BITS - 1);
      asm volatile("ld.shared.u32 %0, [%1];"
                   : "=r"(around[end])
                   : "r"(slot + slot_offset(quad + i % 2 * 8, byte / 16) + (byte & 12))
                   : "memory");
    }
    words[i / 2][i % 2][0] = __byte_perm(around[0], around[1], run_selector(member * BITS));
  }
}

__device__ inline u32 decode(const u32 (&word)[1], int index) {
  return narrow_pair(word[0], index);
}

#endif
#elif BITS < 8

// Without a swizzle, whose addresses would spill from registers. At most two lanes share a bank.
__device__ inline u32 slot_offset(int row, int index) { return row * kChunkBytes + index * 16; }

__device__ inline void read_slot(u32 slot, Words& words) {
  const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const u32 first = slot + quad * kChunkBytes + member * BITS / 4 * 4;
#pragma unroll
  for (int i = 0; i < 16; i++) {
    asm volatile("ld.shared.u32 %0, [%1];"
                 : "=r"(words[i / 4][i / 2 % 2][i % 2])
                 : "r"(first + i / 2 % 2 * 8 * kChunkBytes + (i / 4 * BITS + i % 2) * 4)
                 : "memory");
  }
}

__device__ inline u32 decode(const u32 (&word)[2], int index) {
  return wide_pair(word[0], word[1], threadIdx.x % 4 * BITS, index);
}

#else

__device__ inline u32 slot_offset(int row, int index) {
  return row * kChunkBytes + (index ^ row % 4 * 2) * 16;
}

__device__ inline void read_slot(u32 slot, Words& words) {
  const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    asm volatile("ld.shared.v2.u32 {%0,%1}, [%2];"
                 : "=r"(words[i / 2][i % 2][0]), "=r"(words[i / 2][i % 2][1])
                 : "r"(slot + slot_offset(quad + i % 2 * 8, i / 2 * 2) + 8 * member)
                 : "memory");
  }
}

__device__ inline u32 decode(const u32 (&word)[2], int index) {
  const int first = index % 2 * 2;
  if (!TABLE) return signed_pair<kShift>(word[index / 2], 0, first);
  return __byte_perm(look_up(word[index / 2], first), look_up(word[index / 2], first + 1), 0x5410);
}

#endif
