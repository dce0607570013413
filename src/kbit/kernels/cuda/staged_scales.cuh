// A thread block's scales and offsets in shared memory, where few_rows.cu decodes them all before
// its main loop. The compile-time parameters are that kernel's.
#pragma once

#include "slots.cuh"

constexpr int kThreads = 32 * WARPS;
constexpr int kTileRows = 16 * TILES;
constexpr int kChunks = (WIDTH + kChunk - 1) / kChunk;
// Columns that are decoded and multiplied together: a group, or a piece that has two.
constexpr int kStretch = GROUP < 32 ? 32 : GROUP, kStretches = kChunk / kStretch;
// Each stretch has a staged scale. An odd number of chunks puts rows in different banks.
constexpr int kScaleStride = (kChunks | 1) * kStretches;
// A second plane has the offsets, or else the scales of each piece's second group.
constexpr int kPlanes = 1 + (FOLDED ? GROUP < 32 : OFFSETS), kPlane = kTileRows * kScaleStride + 16;

__device__ inline float to_tf32(float value) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

// If the scale and offset are to be folded, the two make a pair of 16-bit floats.
__device__ inline float staged_value(const Args& args, const StoredScales<RUN>& stored,
                                     float nested_offset, float factor, int stretch, int plane) {
  const int index = (stretch * kStretch + (GROUP < 32) * plane * GROUP) / BLOCK;
  const float scale = stored.scale(args, nested_offset, index);
  const float offset = OFFSETS ? stored.offset(index) : 0;
  if constexpr (FOLDED) {
    return __uint_as_float(round_pair(scale * factor, offset));
  } else {
    return OFFSETS && plane ? to_tf32(offset) : scale;
  }
}

// Decodes this block's scales and offsets, a run at a time, with zeros past the end of a row.
//
// All threads call `meanwhile` once, while the first loads are in flight. It returns the factor
// that it took out of the codebook.
template <class Work>
__device__ inline void stage_scales(const Args& args, int first_row, int last_row, float* staged,
                                    Work meanwhile) {
  using Stored = StoredScales<RUN>;
  constexpr u32 kPerRow = kChunks * kChunk / RUN, kAll = kTileRows * kPerRow;
  constexpr int kAllSteps = (kAll + kThreads - 1) / kThreads, kInFlight = 64 / Stored::kRegisters;
  constexpr int kRounds = (kAllSteps + kInFlight - 1) / kInFlight;
  constexpr int kSteps = (kAllSteps + kRounds - 1) / kRounds;
  constexpr int kPerRun = RUN / kStretch, kAtOnce = kPerRun < 4 ? kPerRun : 4;
  constexpr int kStored = kAtOnce < kStretches ? kAtOnce : kStretches;  // as rows are aligned
  const float nested_offset = NESTED ? *args.scale_offset : 0;
  float factor = 1;
#pragma unroll 1
  for (int round = 0; round < kRounds; round++) {
    const u32 first = round * kSteps * kThreads + threadIdx.x;
    Stored stored[kSteps];
#pragma unroll
    for (int s = 0; s < kSteps; s++) {
      const u32 run = min(first + s * kThreads, (WHOLE ? kTileRows : last_row + 1) * kPerRow - 1);
      const int column = min(run % kPerRow * RUN, u32(WIDTH - RUN));
      const i64 block = BLOCK < RUN && WIDTH % kChunk == 0
                            ? block_at(args, first_row, 0, WIDTH) + run * Stored::kCount
                            : block_at(args, first_row + run / kPerRow, column, WIDTH);
      stored[s].template load<true>(args, block);
    }
    if (!round) factor = meanwhile();
#pragma unroll
    for (int s = 0; s < kSteps; s++) {
      const u32 run = first + s * kThreads;
      if (run >= kAll) break;
      float* target = staged + run / kPerRow * kScaleStride + run % kPerRow * kPerRun;
#pragma unroll
      for (int at = 0; at < kPlanes * kPerRun; at += kStored) {
        const int plane = at / kPerRun, stretch = at % kPerRun;
        Vector<float, kStored> values;
#pragma unroll
        for (int i = 0; i < kStored; i++) {
          const float value =
              staged_value(args, stored[s], nested_offset, factor, stretch + i, plane);
          values.item[i] = run % kPerRow * RUN < WIDTH ? value : 0;
        }
        *reinterpret_cast<Vector<float, kStored>*>(target + plane * kPlane + stretch) = values;
      }
    }
  }
}
