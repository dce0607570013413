// Persistent matmuls on sm_90a. Thread blocks stay resident, and take tiles of 128 rows of the
// weight by ROWS rows of x in turn. Each of two warpgroups has 64 of those rows of the weight.
//
// Compile-time parameters, beside those of the headers:
//   BLOCKS  thread blocks per cluster. They have the same rows of x, and each copies a share.
#pragma once

#include "hopper.cuh"

constexpr int kStagedRows = 64, kStagedBytes = kStagedRows * 128;
constexpr int kStagingBytes = 4 * kStagedBytes;  // two for each warpgroup

// Tiles that run together cover a squarish patch, whose operands fit in the L2 cache.
//
// With `kHalves`, a last round that would leave half of the processors idle has tiles of 64 rows.
template <bool kHalves>
struct Tiles {
  static constexpr int kPatch = 2048 / ROWS;
  int down, across, turn = blockIdx.x / BLOCKS;
  int first_x, first_row;
  bool is_half = false;

  __device__ Tiles(int rows, int height)
      : down((rows + ROWS - 1) / ROWS), across((height + 128 * BLOCKS - 1) / (128 * BLOCKS)) {}

  __device__ bool next() {
    const int clusters = gridDim.x / BLOCKS, count = down * across, last = count % clusters;
    const int past = turn - (count - last);
    is_half = kHalves && 2 * last <= clusters && past >= 0;
    const int index = is_half ? count - last + past / 2 : turn;
    if (index >= count) return false;
    const int first = index / (kPatch * across) * kPatch, within = index % (kPatch * across);
    const int tall = min(down - first, kPatch);
    first_x = (first + within % tall) * ROWS;
    first_row = (within / tall * BLOCKS + blockIdx.x % BLOCKS) * 128 + is_half * (past % 2) * 64;
    turn += clusters;
    return true;
  }
};

// Transposes a warpgroup's results through shared memory, from where bulk copies take them.
template <int kStaging>
__device__ inline void write(const TensorMap& y, int first_x, int first_row,
                             const float (&scale)[2], const float (&bias)[2], const Sums& sums) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4, group = threadIdx.x / 128;
  const bool is_first = threadIdx.x % 128 == 0;
#pragma unroll
  for (int part = 0; part < ROWS / kStagedRows; part++) {
    const u32 staged = shared_address(kStaging + (2 * group + part % 2) * kStagedBytes);
#pragma unroll
    for (int first = 0; first < kStagedRows; first += 16) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const u32* two = sums + (part * kStagedRows + first) / 2 + 2 * i;
        pairs[i] = round_pair(__uint_as_float(two[0]) * scale[i % 2] + bias[i % 2],
                              __uint_as_float(two[1]) * scale[i % 2] + bias[i % 2]);
      }
      const int x_row = first + lane / 16 * 8 + lane % 8, piece = 2 * warp + lane / 8 % 2;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                       staged + x_row * 128 + (piece ^ lane % 8) * 16),
                   "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                   : "memory");
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    if (is_first) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");  // the other half
    sync_threads(1 + group, 128);
    if (is_first) {
      asm volatile(
          "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
          "cp.async.bulk.commit_group;" ::"l"(&y),
          "r"(first_row + 64 * group), "r"(first_x + part * kStagedRows), "r"(staged)
          : "memory");
    }
  }
}

__device__ inline void finish_tiles() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  if (BLOCKS > 1) sync_cluster();  // the others may still be signalling to this block
}
