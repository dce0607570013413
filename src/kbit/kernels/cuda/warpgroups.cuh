// How warpgroups multiply by a weight on sm_90a. Each decodes 64 rows of it into registers, while
// its previous 64 columns are being multiplied.
//
// A block's scale and offset go into the 16-bit weights, as before a dense matmul. A row's scale
// is left to multiply its sum.
//
// Compile-time parameters, beside those of the headers:
//   TILES       64-row tiles of the weight per thread block
//   SHARES      warpgroups for each tile, which take turns by chunks of columns
//   CODE_DEPTH  slots for codes, of 128 bytes per row and share
//   X_DEPTH     slots for x, of 64 columns per share
#pragma once

#include "hopper.cuh"
#include "weight.cuh"

constexpr int kTileRows = 64 * TILES;
constexpr int kWorkers = 128 * TILES * SHARES;
constexpr int kSteps = BITS > 4 ? 2 : 4;  // slots of x for each slot of codes
constexpr int kChunk = 64 * kSteps;
constexpr int kChunkBytes = kChunk * BITS / 8;    // any rest of a slot goes unread
constexpr int kGroups = BY_ROW ? 1 : 64 / GROUP;  // in a step

constexpr int kCodeBox = kTileRows * 128, kCodeBytes = SHARES * kCodeBox;
constexpr int kXBox = ROWS * 128, kXBytes = SHARES * kXBox;
constexpr int kCodeStart = (kTableBytes + 1023) / 1024 * 1024;  // as a swizzle needs
constexpr int kXStart = kCodeStart + CODE_DEPTH * kCodeBytes;
constexpr int kRingsEnd = kXStart + X_DEPTH * kXBytes;

template <int kBarriers>
struct Rings {
  using Codes = Ring<kCodeStart, kCodeBytes, CODE_DEPTH, kBarriers>;
  using X = Ring<kXStart, kXBytes, X_DEPTH, kBarriers + Codes::kBarrierBytes>;
  Codes codes;
  X x;
};

__device__ inline int own_share() { return SHARES > 1 ? threadIdx.x / (128 * TILES) : 0; }

// The scales and offsets of a lane's two rows. Each lane of a quad holds those of one step of a
// chunk.
struct Scales {
  static constexpr int kRun = kRunWithin<64>;
  StoredScales<kRun> next[kGroups / kRun][2];
  u32 pairs[kGroups], offsets[kGroups];
  i64 starts[2];
  float nested_offset, factor;

  // Call it once, and it fills the table too.
  template <int kThreads>
  __device__ void prepare(const Args& args, float entry) {
    nested_offset = NESTED ? *args.scale_offset : 0;
    factor = codebook_size(args, entry);
    fill_table<kThreads>(args, entry, 1 / factor);
    sync_threads(1, kThreads);
  }

  // Turns to rows `row` and `row + 8` of the weight.
  __device__ void start(const Args& args, int row, int chunk) {
    if (BY_ROW) return;
#pragma unroll
    for (int half = 0; half < 2; half++)
      starts[half] = row_start(min(row + 8 * half, int(args.out_features) - 1), args.in_features);
    load(args, chunk);
  }

  __device__ void load(const Args& args, int chunk) {
#pragma unroll
    for (int i = 0; i < 2 * kGroups / kRun; i++) {
      const int at = min(column(chunk, i / 2), int(args.in_features) - 1);
      next[i / 2][i % 2].load(args, (starts[i % 2] + at) >> block_shift(args) & -kRun);
    }
  }

  // Decodes the scales that were loaded, which are this chunk's, and loads those of the next.
  __device__ void advance(const Args& args, int chunk) {
#pragma unroll
    for (int group = 0; group < kGroups; group++) {
      const auto& rows = next[group / kRun];
      const int i = group % kRun;
      const u32 pair = round_pair(rows[0].scale(args, nested_offset, i) * factor,
                                  rows[1].scale(args, nested_offset, i) * factor);
      const bool inside = column(chunk, group) < args.in_features;
      pairs[group] = inside ? pair : 0;
      if (OFFSETS) offsets[group] = inside ? round_pair(rows[0].offset(i), rows[1].offset(i)) : 0;
    }
    load(args, chunk + 1);
  }

  __device__ static int column(int chunk, int group) {
    return (chunk * SHARES + own_share()) * kChunk + threadIdx.x % 4 * 64 + group * GROUP;
  }

  __device__ void apply(int step, u32 (&weights)[4][4]) const {
#pragma unroll
    for (int group = 0; group < kGroups; group++) {
      const u32 pair = __shfl_sync(~0u, pairs[group], step, 4);
      const u32 offset = OFFSETS ? __shfl_sync(~0u, offsets[group], step, 4) : 0;
#pragma unroll
      for (int i = 0; i < GROUP / 4; i++) {
        u32& weight = weights[group * GROUP / 16 + i / 4][i % 4];
        const u32 row = i % 2 ? 0x3232 : 0x1010, scale = __byte_perm(pair, 0, row);
        if (OFFSETS) {
          weight = fma_pairs(weight, scale, __byte_perm(offset, 0, row));
        } else {
          asm("mul.rn." ELEMENT "x2 %0, %0, %1;" : "+r"(weight) : "r"(scale));
        }
      }
    }
  }
};

template <int kCount>
struct alignas(4 * kCount) Words {
  u32 word[kCount];
};

// Decodes a step of one of a lane's two rows: a pair from each run of 8 columns. x arrives in its
// own order, so all lanes of a quad read the same codes, and each picks its share.
__device__ inline void decode(int slot, int row, int step, u32 (&pairs)[8]) {
  const int member = threadIdx.x % 4;
  constexpr int kCount = BITS % 2 ? 2 : 4;
  Words<kCount> pieces[2 * BITS / kCount];
#pragma unroll
  for (int i = 0; i < 2 * BITS / kCount; i++) {
    const int byte = step * 8 * BITS + 4 * kCount * i;
    const int at = slot + row * 128 + (byte / 16 ^ row % 8) * 16 + byte % 16;
    pieces[i] = *reinterpret_cast<const Words<kCount>*>(shared + at);
  }
  const auto word = [&](int byte) { return pieces[byte / 4 / kCount].word[byte / 4 % kCount]; };
#pragma unroll
  for (int run = 0; run < 8; run++) {
    const u32 first = word(run * BITS), last = word(run * BITS + BITS - 1);
    if (BITS == 8) {
      pairs[run] = byte_pair(first, last, 2 * member);
    } else if (BITS > 4) {
      pairs[run] = wide_pair(first, last, run * BITS, member);
    } else if (BITS == 4) {
      pairs[run] = look_up(first, member);
    } else {
      pairs[run] = narrow_pair(__byte_perm(first, last, run_selector(run * BITS)), member);
    }
  }
}

// Adds chunks `begin` to `end`, for rows `row` and `row + 8` of the tile.
template <int kBarriers>
__device__ inline void multiply_chunks(const Args& args, int row, int begin, int end,
                                       Rings<kBarriers>& rings, Scales& scales, Sums& sums) {
  const int share = SHARES > 1 ? warpgroup() / TILES : 0;
  auto& [codes, x] = rings;
  auto previous = x;
  __builtin_assume(begin < end);  // or the compiler would make each matmul wait for the last
#pragma unroll 1
  for (int chunk = begin; chunk < end; chunk++) {
    if (!BY_ROW) scales.advance(args, chunk);
    codes.acquire();
#pragma unroll
    for (int step = 0; step < kSteps; step++) {
      u32 pairs[2][8], weights[4][4];
#pragma unroll
      for (int half = 0; half < 2; half++)
        decode(codes.offset() + share * kCodeBox, row + 8 * half, step, pairs[half]);
#pragma unroll
      for (int i = 0; i < 16; i++) weights[i / 4][i % 4] = pairs[i % 2][i / 2];
      if (!BY_ROW) scales.apply(step, weights);
      x.acquire();
      begin_group();
#pragma unroll
      for (int i = 0; i < 4; i++)
        multiply(sums, weights[i], describe(x.offset() + share * kXBox) + 2 * i);
      end_group();
      if (step == kSteps - 1) codes.release(), codes.advance();
      await_previous_group();
      if (step || chunk > begin) previous.release();
      previous = x;
      x.advance();
    }
  }
  await_all_groups(sums);
  previous.release();
}
