// y = x @ weight.T + bias for a few rows of fp16 or bf16, straight from the checkpoint layout.
//
// A thread block owns TILES * 16 rows of the weight, and its warps split the width between them.
// Each warp streams its share through a private ring in shared memory, so the main loop has no
// barrier. Codes become 16-bit floats, by a table or by arithmetic, and are the A operand of
// mma.m16n8k16; the rows of x are its 8 columns. Scales multiply the fp32 sums, so they are never
// rounded.
//
// Compile-time parameters:
//   BF16     1 for bfloat16, 0 for float16
//   BITS     1 to 4, or 8
//   TABLE    1 if codes are indices into a codebook, 0 for signed bytes
//   BY_ROW   1 if there is a scale per row, 0 for blocks whose size is a power of two
//   NESTED   1 if scales are 8-bit codes
//   WIDTH    columns of the weight. As a constant it turns most addresses into immediates.
//   GROUP    16, 32, 64 or 128: a run of columns that never crosses a block
//   TILES    16-row tiles of the weight per thread block
//   BATCHES  8-row batches of x per thread block
//   WARPS    warps per thread block
//   DEPTH    slots in each warp's ring

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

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

constexpr int kThreads = 32 * WARPS;
constexpr int kTileRows = 16 * TILES;
constexpr int kChunk = 128;  // columns in one ring slot
constexpr int kChunkBytes = kChunk * BITS / 8;
constexpr int kSlotStride = BITS == 3 ? 64 : kChunkBytes;
constexpr int kSlotBytes = 16 * kSlotStride;  // one tile of one chunk
constexpr int kGroups = kChunk / GROUP;
constexpr int kChunks = (WIDTH + kChunk - 1) / kChunk;
constexpr int kRowBytes = WIDTH * BITS / 8;
constexpr int kScaleStride = kChunks * kGroups + 1;  // odd, so that rows fall in different banks
constexpr int kCopyBytes = kRowBytes % 16 ? 4 : 16;
// Each pair of codes, or 8-bit code, has a copy of its values per bank, so that lookups never
// conflict.
constexpr int kTableBytes = TABLE * 32 * 4 << (BITS == 8 ? 8 : 2 * BITS);
constexpr int kRingBytes = WARPS * DEPTH * kSlotBytes;
constexpr int kSumStride = kTileRows + 4;  // spreads a fragment's stores over all banks

extern __shared__ __align__(128) u8 shared[];  // the table, the rings, the scales

#if BF16
#define ELEMENT "bf16"
#else
#define ELEMENT "f16"
#endif

__device__ inline u32 round_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float widen(u16 value) {
  if (BF16) return __uint_as_float(u32(value) << 16);
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
  return wide;
}

__device__ inline void mma(float (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// A slot holds 16 rows by 4 pieces of 32 columns. From each row `quad` and `quad + 8` and each
// piece, a lane takes 8 consecutive columns: words[piece][half].
using Words = u32[4][2][BITS == 8 ? 2 : 1];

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

// The `index`th pair of values. One dot product picks their byte and makes its table address.
__device__ inline u32 decode(const u32 (&word)[1], int index) {
  const u32 offset = __dp4a(word[0], 128u << 8 * index, threadIdx.x % 32 * 4);
  return *reinterpret_cast<const u32*>(shared + offset);
}

#elif BITS < 4

__device__ inline u32 slot_offset(int row, int index) {
  return row * kSlotStride + (index ^ row * kSlotStride / 128 % (kSlotStride / 16)) * 16;
}

// A lane's BITS bytes go to the top of a word, the first one highest.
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
    words[i / 2][i % 2][0] = __byte_perm(around[0], around[1], 0x0120 + member * BITS % 4 * 0x1110);
  }
}

__device__ inline u32 decode(const u32 (&word)[1], int index) {
  const u32 pair = word[0] >> 25 - 2 * BITS * (index + 1) & kTableBytes - 128;
  return *reinterpret_cast<const u32*>(shared + (pair | threadIdx.x % 32 * 4));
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

#if TABLE

__device__ inline u32 decode(const u32 (&word)[2], int index) {
  const auto entry = [&](int byte) {
    const u32 offset = __dp4a(word[index / 2], 128u << 8 * byte, threadIdx.x % 32 * 4);
    return *reinterpret_cast<const u32*>(shared + offset);
  };
  return __byte_perm(entry(index % 2 * 2), entry(index % 2 * 2 + 1), 0x5410);
}

#else

// A signed byte is its low 7 bits less its top bit. Each part, put in the mantissa of a float whose
// last place is 1, comes out as that float plus the part, and their difference is exact.
__device__ inline u32 decode(const u32 (&word)[2], int index) {
  constexpr u32 kBase = BF16 ? 0x43434343 : 0x64646464, kMinusOne = BF16 ? 0xbf80bf80 : 0xbc00bc00;
  const u32 both = __byte_perm(word[index / 2], kBase, index % 2 ? 0x4342 : 0x4140);
  u32 pair;
  asm("fma.rn." ELEMENT "x2 %0, %1, %2, %3;"
      : "=r"(pair)
      : "r"(both & 0xff80ff80), "r"(kMinusOne), "r"(both & 0xff7fff7f));
  return pair;
}

#endif
#endif

// Decodes this block's scales, one per group, with zeros past the end of a row.
__device__ inline void stage_scales(const Args& args, int first_row, float* staged) {
  constexpr int kRows = kTileRows / WARPS;
  constexpr int kColumns = kChunks * kGroups, kAllSteps = (kColumns + 31) / 32;
  constexpr int kSteps =
      kAllSteps * kRows <= 32 ? kAllSteps : (15 + kRows) / kRows;  // loads in flight
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  constexpr int groups = WIDTH / GROUP;
  const int shift = int(args.block_shift) - (GROUP == 64 ? 6 : GROUP == 32 ? 5 : 4);
  const float offset = NESTED ? *args.scale_offset : 0;
  for (int first = lane; first < kColumns; first += 32 * kSteps) {
    float scale[kRows][kSteps];
    u32 code[kRows][kSteps];
#pragma unroll
    for (int r = 0; r < kRows; r++) {
      const i64 row = min(first_row + warp + r * WARPS, int(args.out_features) - 1);
#pragma unroll
      for (int s = 0; s < kSteps; s++) {
        const i64 block = (row * groups + min(first + 32 * s, groups - 1)) >> shift;
        if (NESTED) code[r][s] = static_cast<const u8*>(args.scales)[block];
        scale[r][s] =
            NESTED ? args.outer_scales[block >> 8] : static_cast<const float*>(args.scales)[block];
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; r++) {
#pragma unroll
      for (int s = 0; s < kSteps; s++) {
        const int group = first + 32 * s;
        float value = scale[r][s];
        if (NESTED) value = __fadd_rn(__fmul_rn(args.scale_codebook[code[r][s]], value), offset);
        if (group < kColumns)
          staged[(warp + r * WARPS) * kScaleStride + group] = group < groups ? value : 0;
      }
    }
  }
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

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    linear(const __grid_constant__ Args args) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int quad = lane / 4, member = lane % 4;  // a fragment's row, and the place within it
  const int height = int(args.out_features);
  const int first_row = blockIdx.x * kTileRows, first_x = blockIdx.y * 8 * BATCHES;
  const int x_rows = min(int(args.rows) - first_x, 8 * BATCHES);
  const int last_row = min(height - first_row, kTileRows) - 1;
  const u8* codes = args.codes + i64(first_row) * kRowBytes;

  const u32 ring = u32(__cvta_generic_to_shared(shared)) + kTableBytes + warp * DEPTH * kSlotBytes;
  float* scales = reinterpret_cast<float*>(shared + kTableBytes + kRingBytes);

#if __CUDA_ARCH__ >= 900
  // This kernel may start before the previous one ends. Until the wait it only draws scales into
  // L2, which stays right whatever that kernel still writes. Prefetching codes too was no faster.
  constexpr int kScaleBytes = NESTED ? 1 : 4;
  const i64 begin = (i64(first_row) * WIDTH >> args.block_shift) * kScaleBytes;
  const i64 end = (i64(first_row + last_row + 1) * WIDTH >> args.block_shift) * kScaleBytes;
  for (i64 at = begin + threadIdx.x * 128; !BY_ROW && at < end; at += kThreads * 128) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const u8*>(args.scales) + at));
  }
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif

  // Starts copying the warp's `step`th tile from `chunk` on. Past the end, it copies zeros.
  const auto fetch = [&](int slot, int chunk, int step) {
    constexpr int kPerRow = kSlotStride / kCopyBytes, kRowsAtOnce = 32 / kPerRow;
    const int lane_row = lane / kPerRow, within = lane % kPerRow * kCopyBytes;
    const int byte = (chunk + step / TILES * WARPS) * kChunkBytes + within;
    const u8* source = codes + (lane_row * kRowBytes + byte);
#pragma unroll
    for (int first = 0; first < 16; first += kRowsAtOnce) {
      const int row = step % TILES * 16 + first;
      const bool inside = within < kChunkBytes && byte < kRowBytes && row + lane_row <= last_row;
      const u32 target =
          ring + slot * kSlotBytes + slot_offset(first + lane_row, within / 16) + within % 16;
      if (kCopyBytes == 4) {
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(target),
                     "l"(source + row * kRowBytes), "r"(inside ? 4 : 0)
                     : "memory");
      } else if (kRowsAtOnce <= 16 || lane_row < 16) {
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target),
                     "l"(source + row * kRowBytes), "r"(inside ? 16 : 0)
                     : "memory");
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };

  const float entry = BITS < 8 ? args.codebook[lane % (1 << BITS)] : 0;
#pragma unroll
  for (int slot = 0; slot < DEPTH; slot++) fetch(slot, warp, slot);
  if (!BY_ROW) stage_scales(args, first_row, scales);
#pragma unroll
  for (int i = threadIdx.x; i < kTableBytes / 16; i += kThreads) {
    const int both = i / 8;
    const u32 pair = BITS == 8 ? round_pair(args.codebook[both], 0)
                               : round_pair(__shfl_sync(~0u, entry, both >> BITS),
                                            __shfl_sync(~0u, entry, both % (1 << BITS)));
    reinterpret_cast<uint4*>(shared)[i] = make_uint4(pair, pair, pair, pair);
  }
  __syncthreads();

  float total[TILES][BATCHES][4] = {};
  int slot = 0;
#pragma unroll 1
  for (int chunk = warp; chunk < kChunks; chunk += WARPS) {
    uint4 x[BATCHES][4];
    load_x(args.x + i64(first_x) * WIDTH, x_rows, chunk, x);
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      Words words;
      asm volatile("cp.async.wait_group %0;" ::"n"(DEPTH - 1) : "memory");
      __syncwarp();
      read_slot(ring + slot * kSlotBytes, words);
      __syncwarp();
      fetch(slot, chunk, tile + DEPTH);
      slot = slot + 1 == DEPTH ? 0 : slot + 1;

#pragma unroll
      for (int group = 0; group < kGroups; group++) {
        // A step has columns from all over its piece. So a group of 16 takes both of the piece's
        // steps, with zeros for x in the lanes that hold the other 16.
        constexpr int kSteps = GROUP == 16 ? 2 : GROUP / 16;
        const bool is_mine = GROUP > 16 || member / 2 == group % 2;
        const int first_piece = group * GROUP / 32;
        u32 a[kSteps][4];
#pragma unroll
        for (int step = 0; step < kSteps; step++) {
          const auto& piece = words[first_piece + step / 2];
#pragma unroll
          for (int i = 0; i < 4; i++) a[step][i] = decode(piece[i % 2], step % 2 * 2 + i / 2);
        }
        const float* scale = scales + (16 * tile + quad) * kScaleStride + chunk * kGroups + group;
        const float row_scale[2] = {BY_ROW ? 1 : scale[0], BY_ROW ? 1 : scale[8 * kScaleStride]};
#pragma unroll
        for (int b = 0; b < BATCHES; b++) {
          float sum[4] = {};
#pragma unroll
          for (int step = 0; step < kSteps; step++) {
            const uint4 v = is_mine ? x[b][first_piece + step / 2] : uint4{};
            mma(sum, a[step], step % 2 ? v.z : v.x, step % 2 ? v.w : v.y);
          }
#pragma unroll
          for (int i = 0; i < 4; i++) total[tile][b][i] += sum[i] * row_scale[i / 2];
        }
      }
    }
  }

  // Add up the warps' totals, a batch at a time, in the same shared memory.
  float* sums = reinterpret_cast<float*>(shared);
  asm volatile("cp.async.wait_all;" ::: "memory");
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
      if (BY_ROW)
        value *= static_cast<const float*>(args.scales)[first_row + row] * float(args.unit);
      if (args.bias) value += widen(args.bias[first_row + row]);
      args.y[i64(first_x + 8 * b + x_row) * height + first_row + row] = u16(round_pair(value, 0));
    }
  }
}
