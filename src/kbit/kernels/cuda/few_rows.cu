// y = x @ weight.T + bias for a few rows of fp16 or bf16, straight from the checkpoint layout.
//
// A thread block owns TILES * 16 rows of the weight, and its warps split the width between them.
// Each warp streams its share through a private ring in shared memory, so the main loop has no
// barrier. Codes become 16-bit floats, by a table or by arithmetic, and are the A operand of
// mma.m16n8k16; the rows of x are its 8 columns. Scales multiply the fp32 sums, so they are never
// rounded. An offset multiplies the sum of x over its group. Where groups are too short for that to
// be cheap, both go into the 16-bit weights instead, as before a dense matmul.
//
// Compile-time parameters, beside those of the headers:
//   WIDTH    columns of the weight. As a constant it turns most addresses into immediates.
//   TILES    16-row tiles of the weight per thread block
//   BATCHES  8-row batches of x per thread block
//   WARPS    warps per thread block
//   DEPTH    slots in each warp's ring; 1 before sm_80
//   WHOLE    1 if all thread blocks have TILES whole tiles, which spares checks and registers
//   FOLDED   1 if scales and offsets go into the weights, as they must with groups of 16
//   WEIGHTS  weights of one width and format, which share out the thread blocks in their order
//   EARLY    if not 0, the previous kernel does not write the weight. Then a thread block sets up
//            while that still runs, and draws this many bytes of its codes into L2
//   GROUPED  1 if the weight is a stack of experts. Then blockIdx.y is a row of y, with its own id

#include "copies.cuh"
#include "slots.cuh"
#include "staged_scales.cuh"
#include "weight.cuh"

constexpr int kRowBytes = WIDTH * BITS / 8;
constexpr int kCopyBytes = kRowBytes % 16 ? 4 : 16;
constexpr int kRingBytes = WARPS * DEPTH * kSlotBytes;
constexpr int kSumStride = kTileRows + 4;  // spreads a fragment's stores over all banks

__device__ inline void mma(float (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if ARCH >= 80
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int half = 0; half < 2; half++) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6},"
        " {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
  }
#endif
}

// The B fragments of one chunk: for each 32 columns, 8 of them from one row of each batch.
__device__ inline void load_x(const u16* from, int rows, int chunk, uint4 (&x)[BATCHES][4]) {
  const int quad = threadIdx.x % 32 / 4, column = chunk * kChunk + threadIdx.x % 4 * 8;
  const uint4* source = reinterpret_cast<const uint4*>(from + quad * WIDTH + column);
#pragma unroll
  for (int b = 0; b < BATCHES; b++) {
#pragma unroll
    for (int piece = 0; piece < 4; piece++) {
      const bool in_row = WIDTH % kChunk == 0 || column + 32 * piece < WIDTH;
      x[b][piece] = in_row && 8 * b + quad < rows ? source[b * WIDTH + 4 * piece] : uint4{};
    }
  }
}

constexpr int kMmas = kStretch / 16;
static_assert(FOLDED || (GROUP >= 32 && (ARCH >= 80 || !OFFSETS)));

// Adds the product of `a` and a batch of x, over one stretch of a chunk.
__device__ inline void multiply(float (&sum)[4], const u32 (&a)[kMmas][4], const uint4 (&x)[4],
                                int stretch) {
#pragma unroll
  for (int step = 0; step < kMmas; step++) {
    const uint4 v = x[stretch * kStretch / 32 + step / 2];
    mma(sum, a[step], step % 2 ? v.z : v.x, step % 2 ? v.w : v.y);
  }
}

__device__ inline u32 folded(u32 levels, float staged) {
  const u32 both = __float_as_uint(staged);
  return fma_pairs(levels, doubled(both, 0), OFFSETS ? doubled(both, 1) : 0);
}

// A chunk's offsets times the sums of x over their groups, which is a matmul of depth 4 in tf32.
// The sums are x times a matrix of ones and zeros, which leaves each in the lane that needs it.
__device__ inline void add_offsets(const float* offsets, int chunk, const uint4 (&x)[BATCHES][4],
                                   float (&total)[TILES][BATCHES][4]) {
  const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  u32 x_sums[BATCHES];
#pragma unroll
  for (int b = 0; b < BATCHES; b++) {
    float sums[4] = {};
#pragma unroll
    for (int piece = 0; piece < 4; piece++) {
      const u32 ones = quad == piece * 32 / kStretch * 2 ? kOnes : 0;
      mma(sums, {x[b][piece].x, x[b][piece].y, x[b][piece].z, x[b][piece].w}, ones, ones);
    }
    x_sums[b] = __float_as_uint(to_tf32(sums[0] + sums[2]));
  }
  offsets += quad * kScaleStride + chunk * kStretches + member % kStretches;
#pragma unroll
  for (int i = 0; i < TILES * BATCHES; i++) {
    const float* rows = offsets + i / BATCHES * 16 * kScaleStride;
    float (&sum)[4] = total[i / BATCHES][i % BATCHES];
    asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5}, {%6},"
        " {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(__float_as_uint(rows[0])), "r"(__float_as_uint(rows[8 * kScaleStride])),
          "r"(x_sums[i % BATCHES]));
  }
}

// `start` is a multiple of 16.
__device__ inline void prefetch_codes(const u8* start, int bytes) {
#if ARCH >= 90
  constexpr int kPiece = 4096;
  const int at = threadIdx.x * kPiece, size = min(bytes - at, kPiece) & ~15;
  if (kCopyBytes == 16 && size > 0) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start + at), "r"(size));
  }
#endif
}

struct AllArgs {
  Args each[WEIGHTS];
#if GROUPED
  const i64* ids;
  i64 count, ids_per_row;
#elif EARLY
  const u8* following;  // what a later kernel reads
  i64 share;            // bytes of that for each thread block to draw into L2
#endif
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    few_rows(const __grid_constant__ AllArgs all) {
  int block = blockIdx.x;
  const Args& args = all.each[find_weight<kTileRows>(all.each, block)];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int quad = lane / 4, member = lane % 4;  // a fragment's row, and the place within it
  const int first_column = block * kTileRows;    // of y
#if GROUPED
  const int height = int(args.out_features) / int(all.count);
  const int first_y = blockIdx.y, first_x = first_y / int(all.ids_per_row), x_rows = 1;
  const int last_row = min(height - first_column, kTileRows) - 1;
  await_previous_kernel();  // it may be choosing the experts
  const i64 expert = all.ids[first_y];
  if (expert < 0 || expert >= all.count) {
    if (threadIdx.x <= last_row) args.y[i64(first_y) * height + first_column + threadIdx.x] = 0;
    return;
  }
  const int first_row = int(expert) * height + first_column;
#else
  const int height = int(args.out_features);
  const int first_row = first_column, first_x = blockIdx.y * 8 * BATCHES, first_y = first_x;
  const int x_rows = min(int(args.rows) - first_x, 8 * BATCHES);
  const int last_row = min(height - first_row, kTileRows) - 1;
#endif
  const u8* codes = args.codes + i64(first_row) * kRowBytes;

  const u32 ring = shared_address(kTableBytes + warp * DEPTH * kSlotBytes);
  float* scales = reinterpret_cast<float*>(shared + kTableBytes + kRingBytes);

  prefetch_scales(args, first_row, last_row + 1, WIDTH, threadIdx.x, kThreads);
  if (!EARLY && !GROUPED) await_previous_kernel();

  constexpr int kPerRow = (BITS > 4 ? 128 : kSlotStride) / kCopyBytes, kRowsAtOnce = 32 / kPerRow;
  Copies<kCopyBytes, (15 + kRowsAtOnce) / kRowsAtOnce, DEPTH> copies;

  // Starts copying the warp's `step`th tile from `chunk` on. Past the end, it copies zeros.
  const auto fetch = [&](int slot, int chunk, int step) {
    const int lane_row = lane / kPerRow, within = lane % kPerRow * kCopyBytes;
    const int byte = (chunk + step / TILES * WARPS) * kChunkBytes + within;
    const u8* source = codes + (lane_row * kRowBytes + byte);
#pragma unroll
    for (int first = 0; first < 16; first += kRowsAtOnce) {
      if (kPerRow * kCopyBytes > kSlotStride && within >= kSlotStride) break;
      const int row = step % TILES * 16 + first;
      const bool inside =
          within < kChunkBytes && byte < kRowBytes && (WHOLE || row + lane_row <= last_row);
      const u32 target =
          ring + slot * kSlotBytes + slot_offset(first + lane_row, within / 16) + within % 16;
      if (kRowsAtOnce <= 16 || lane_row < 16)
        copies.start(first / kRowsAtOnce, target, source + row * kRowBytes, inside);
    }
    copies.end_group();
  };

  // Loads return in order, so the scales, which are in L2 by now, go before the codes.
  const float entry = load_entry(args);
  const auto start = [&] {
    __syncwarp();  // the compiler moves no load across this
#pragma unroll
    for (int slot = 0; slot < DEPTH; slot++) fetch(slot, warp, slot);
    // This loop also keeps the compiler from making the copies wait for the codebook.
    prefetch_numbers<16>(args.bias, first_row, args.bias ? last_row + 1 : 0, threadIdx.x, kThreads);
    const float factor = FOLDED ? codebook_size(args, entry) : 1;
    fill_table<kThreads>(args, entry, 1 / factor);
    return factor;
  };
  if constexpr (BY_ROW) {
    start();
  } else {
    stage_scales(args, first_row, last_row, scales, start);
  }
#if EARLY
  prefetch_codes(codes, min((last_row + 1) * kRowBytes, EARLY));
  prefetch_codes(all.following + blockIdx.x * all.share, all.share);
#endif
  __syncthreads();
  if (EARLY) await_previous_kernel();

  float total[TILES][BATCHES][4] = {};
  int slot = 0;
#pragma unroll 1
  for (int chunk = warp; chunk < kChunks; chunk += WARPS) {
    uint4 x[BATCHES][4];
    load_x(args.x + i64(first_x) * WIDTH, x_rows, chunk, x);
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      Words words;
      copies.await_oldest_group();
      __syncwarp();
      read_slot(ring + slot * kSlotBytes, words);
      __syncwarp();
      fetch(slot, chunk, tile + DEPTH);
      slot = slot + 1 == DEPTH ? 0 : slot + 1;

      // The branch also keeps the compiler from mixing tiles, which would spill registers.
      if (BATCHES == 1 && 16 * tile > last_row) continue;
      using Staged = Vector<float, kStretches>;
      const float* own = scales + (GROUP < 32) * (member / 2) * kPlane +
                         (16 * tile + quad) * kScaleStride + chunk * kStretches;
      Staged staged[2];
#pragma unroll
      for (int half = 0; half < 2 * !BY_ROW; half++)
        staged[half] = *reinterpret_cast<const Staged*>(own + 8 * half * kScaleStride);
#pragma unroll
      for (int stretch = 0; stretch < kStretches; stretch++) {
        const int first_piece = stretch * kStretch / 32;
        const float row_scale[2] = {BY_ROW ? 1 : staged[0].item[stretch],
                                    BY_ROW ? 1 : staged[1].item[stretch]};
        u32 a[kMmas][4];
#pragma unroll
        for (int step = 0; step < kMmas; step++) {
          const auto& piece = words[first_piece + step / 2];
#pragma unroll
          for (int i = 0; i < 4; i++) {
            const u32 levels = decode(piece[i % 2], step % 2 * 2 + i / 2);
            a[step][i] = FOLDED ? folded(levels, row_scale[i % 2]) : levels;
          }
        }
#pragma unroll
        for (int b = 0; b < BATCHES; b++) {
          float sum[4] = {};
          multiply(FOLDED ? total[tile][b] : sum, a, x[b], stretch);
#pragma unroll
          for (int i = 0; i < 4 * !FOLDED; i++) total[tile][b][i] += sum[i] * row_scale[i / 2];
        }
      }
    }
    if constexpr (OFFSETS && !FOLDED) add_offsets(scales + kPlane, chunk, x, total);
  }

  // Add up the warps' totals, a batch at a time, in the same shared memory.
  float* sums = reinterpret_cast<float*>(shared);
  copies.abandon();
#pragma unroll
  for (int b = 0; b < BATCHES; b++) {
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int x_row = 2 * member + i % 2, row = 16 * tile + quad + i / 2 * 8;
        sums[(warp * 8 + x_row) * kSumStride + row] = total[tile][b][i];
      }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < min(x_rows - 8 * b, 8) * kTileRows; i += kThreads) {
      const int x_row = i / kTileRows, row = i % kTileRows;
      if (row > last_row) continue;
      float value = 0;
#pragma unroll
      for (int w = 0; w < WARPS; w++) value += sums[(w * 8 + x_row) * kSumStride + row];
      Finish finish;
      finish.load(args, first_row + row);
      args.y[i64(first_y + 8 * b + x_row) * height + first_column + row] =
          u16(round_pair(finish(value), 0));
    }
  }
}
