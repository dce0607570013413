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

// The scales and offsets of a lane's two rows. The lanes of a quad hold those of four chunks in a
// row, so that loads are wide and rare, and nothing is decoded twice.
struct Scales {
  static constexpr int kRun = RUN < kChunk ? RUN : kChunk, kRuns = kChunk / kRun;
  static constexpr int kPerRun = StoredScales<kRun>::kCount, kCount = kRuns * kPerRun;
  StoredScales<kRun> next[kRuns][2];
  u32 pairs[kCount], offsets[kCount];
  int first_row;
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
    first_row = row;
    if (!BY_ROW) load(args, chunk);
  }

  __device__ void load(const Args& args, int chunk) {
#pragma unroll
    for (int i = 0; i < 2 * kRuns; i++) {
      const int row = min(first_row + i % 2 * 8, int(args.out_features) - 1);
      const int at = min(column(chunk, i / 2), int(args.in_features) - kRun);
      next[i / 2][i % 2].load<false>(args, block_at(args, row, at, args.in_features));
    }
  }

  // Decodes the scales that were loaded, which start with this chunk's, and loads the next ones.
  __device__ void advance(const Args& args, int chunk) {
#pragma unroll
    for (int at = 0; at < kCount; at++) {
      const auto& rows = next[at / kPerRun];
      const int i = at % kPerRun;
      const u32 pair = round_pair(rows[0].scale(args, nested_offset, i) * factor,
                                  rows[1].scale(args, nested_offset, i) * factor);
      const bool inside = kRuns * SHARES == 1 || column(chunk, at / kPerRun) < args.in_features;
      pairs[at] = inside ? pair : 0;
      if (OFFSETS) offsets[at] = inside ? round_pair(rows[0].offset(i), rows[1].offset(i)) : 0;
    }
    load(args, chunk + 4);
  }

  __device__ static int column(int chunk, int run) {
    return ((chunk + threadIdx.x % 4) * SHARES + own_share()) * kChunk + run * kRun;
  }

  // `holder` is the chunk's place among the four.
  __device__ void apply(int holder, int step, u32 (&weights)[4][4]) const {
#pragma unroll
    for (int group = 0; group < kGroups; group++) {
      const int at = (64 * step + GROUP * group) * kCount / kChunk;
      const u32 pair = __shfl_sync(~0u, pairs[at], holder, 4);
      const u32 offset = OFFSETS ? __shfl_sync(~0u, offsets[at], holder, 4) : 0;
#pragma unroll
      for (int i = 0; i < GROUP / 4; i++) {
        u32& weight = weights[group * GROUP / 16 + i / 4][i % 4];
        const u32 scale = doubled(pair, i % 2);
        if (OFFSETS) {
          weight = fma_pairs(weight, scale, doubled(offset, i % 2));
        } else {
          asm("mul.rn." ELEMENT "x2 %0, %0, %1;" : "+r"(weight) : "r"(scale));
        }
      }
    }
  }
};

// Decodes a step of one of a lane's two rows: a pair from each run of 8 columns. x arrives in its
// own order, so all lanes of a quad read the same codes, and each picks its share.
__device__ inline void decode(int slot, int row, int step, u32 (&pairs)[8]) {
  const int member = threadIdx.x % 4;
  constexpr int kCount = BITS % 2 ? 2 : 4;
  Vector<u32, kCount> pieces[2 * BITS / kCount];
#pragma unroll
  for (int i = 0; i < 2 * BITS / kCount; i++) {
    const int byte = step * 8 * BITS + 4 * kCount * i;
    const int at = slot + row * 128 + (byte / 16 ^ row % 8) * 16 + byte % 16;
    pieces[i] = *reinterpret_cast<const Vector<u32, kCount>*>(shared + at);
  }
  const auto word = [&](int byte) { return pieces[byte / 4 / kCount].item[byte / 4 % kCount]; };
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
    const int holder = (chunk - begin) & 3;
    if (!BY_ROW && !holder) scales.advance(args, chunk);
    codes.acquire();
#pragma unroll
    for (int step = 0; step < kSteps; step++) {
      u32 pairs[2][8], weights[4][4];
#pragma unroll
      for (int half = 0; half < 2; half++)
        decode(codes.offset() + share * kCodeBox, row + 8 * half, step, pairs[half]);
#pragma unroll
      for (int i = 0; i < 16; i++) weights[i / 4][i % 4] = pairs[i % 2][i / 2];
      if (!BY_ROW) scales.apply(holder, step, weights);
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
