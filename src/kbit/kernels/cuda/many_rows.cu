// y = x @ weight.T + bias on sm_90a, for more rows of fp16 or bf16 than few_rows.cu does well.
//
// Two threads stream codes and x into rings in shared memory. Each warpgroup decodes 64 rows of the
// weight into registers, while its previous 64 columns are being multiplied. Several warpgroups and
// the thread blocks of a cluster can share the width, and then add up in a fixed order.
//
// A block's scale and offset go into the 16-bit weights, as before a dense matmul. A row's scale
// multiplies its sum.
//
// Compile-time parameters, beside those of the headers:
//   TILES       64-row tiles of the weight per thread block
//   SHARES      warpgroups for each tile
//   SPLIT       thread blocks per cluster
//   CODE_DEPTH  slots for codes, of 128 bytes per row and share
//   X_DEPTH     slots for x, of 64 columns per share

#include "hopper.cuh"
#include "weight.cuh"

struct Launch {
  TensorMap x, codes;
  Args args;
};

constexpr int kTileRows = 64 * TILES;
constexpr int kWorkers = 128 * TILES * SHARES;
constexpr bool kNeedsRegisters = ROWS > 128;
constexpr int kSteps = BITS > 4 ? 2 : 4;  // slots of x for each slot of codes
constexpr int kChunk = 64 * kSteps;
constexpr int kChunkBytes = kChunk * BITS / 8;  // any rest of a slot goes unread
constexpr int kAhead = 2;  // chunks to prefetch while the previous kernel ends; 4 were no faster
constexpr int kGroups = BY_ROW ? 1 : 64 / GROUP;  // in a step
constexpr int kSumStride = kTileRows + 4;         // spreads a fragment's stores over all banks

constexpr int kCodeBox = kTileRows * 128, kCodeBytes = SHARES * kCodeBox;
constexpr int kXBox = ROWS * 128, kXBytes = SHARES * kXBox;
constexpr int kCodeStart = (kTableBytes + 1023) / 1024 * 1024;  // as a swizzle needs
constexpr int kXStart = kCodeStart + CODE_DEPTH * kCodeBytes;
constexpr int kRingsEnd = kXStart + X_DEPTH * kXBytes, kSumsEnd = SHARES * ROWS * kSumStride * 4;
constexpr int kBarriers = kRingsEnd > kSumsEnd ? kRingsEnd : kSumsEnd;
using CodeRing = Ring<kCodeStart, kCodeBytes, CODE_DEPTH, kBarriers>;
using XRing = Ring<kXStart, kXBytes, X_DEPTH, kBarriers + CodeRing::kBarrierBytes>;

__device__ inline int own_share() { return SHARES > 1 ? threadIdx.x / (128 * TILES) : 0; }

// The scales and offsets of a lane's two rows. Each lane of a quad holds those of one step of a
// chunk.
struct Scales {
  static constexpr int kRun = kRunWithin<64>;
  StoredScales<kRun> next[kGroups / kRun][2];
  u32 pairs[kGroups], offsets[kGroups];
  i64 starts[2];
  float nested_offset, factor;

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

__device__ inline void accumulate(const Args& args, int first_row, int row, int begin, int end,
                                  Sums& sums) {
  Scales scales;
  const float entry = load_entry(args);
  if (!BY_ROW) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int own = min(first_row + row + 8 * half, int(args.out_features) - 1);
      scales.starts[half] = row_start(own, args.in_features);
    }
    scales.nested_offset = NESTED ? *args.scale_offset : 0;
    scales.load(args, begin);
  }
  scales.factor = codebook_size(args, entry);
  fill_table<kWorkers>(args, entry, 1 / scales.factor);
  sync_threads(1, kWorkers);

  const int share = __shfl_sync(~0u, own_share(), 0);  // so that it is known to be uniform
  CodeRing codes;
  XRing x, previous;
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
}

// The sums replace the rings. Then each block of the cluster finishes some rows of x, and each
// thread four outputs at a time.
__device__ inline void write(const Args& args, int first_row, int first_x, int row, int rank,
                             const Sums& sums) {
  const int height = int(args.out_features), own = threadIdx.x % (kTileRows / 4) * 4;
  const int count = min(height - first_row - own, 4);
  Finish finish[4];
#pragma unroll
  for (int i = 0; i < 4; i++) finish[i].load(args, min(first_row + own + i, height - 1));

  sync_threads(1, kWorkers);
#pragma unroll
  for (int i = 0; i < ROWS / 2; i++) {
    const int x_row = own_share() * ROWS + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    reinterpret_cast<u32*>(shared)[x_row * kSumStride + row + i % 4 / 2 * 8] = sums[i];
  }
  SPLIT > 1 ? sync_cluster() : sync_threads(1, kWorkers);

  constexpr int kAtOnce = 8 * SHARES;
  const int x_rows = min(int(args.rows) - first_x, ROWS);
#pragma unroll 4
  for (int x_row = rank * kAtOnce + threadIdx.x / (kTileRows / 4); x_row < x_rows;
       x_row += kAtOnce * SPLIT) {
    float total[4] = {};
#pragma unroll
    for (int i = 0; i < SPLIT * SHARES; i++) {
      const u32 address = shared_address(((i % SHARES * ROWS + x_row) * kSumStride + own) * 4);
      float4 part;
      asm volatile("ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [%4];"
                   : "=f"(part.x), "=f"(part.y), "=f"(part.z), "=f"(part.w)
                   : "r"(SPLIT > 1 ? in_block(address, i / SHARES) : address));
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
    const u32 pairs[2] = {round_pair(finish[0](total[0]), finish[1](total[1])),
                          round_pair(finish[2](total[2]), finish[3](total[3]))};
    u16* y = args.y + i64(first_x + x_row) * height + first_row + own;
    if (height % 4 == 0 && count == 4) {
      *reinterpret_cast<uint2*>(y) = make_uint2(pairs[0], pairs[1]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (i < count) y[i] = u16(pairs[i / 2] >> i % 2 * 16);
    }
  }
  if (SPLIT > 1) sync_cluster();  // the others may still be reading these sums
}

extern "C" __global__ void __launch_bounds__(kWorkers + (kNeedsRegisters ? 128 : 64), 1)
#if SPLIT > 1
    __cluster_dims__(SPLIT)
#endif
        many_rows(const __grid_constant__ Launch launch) {
  const Args& args = launch.args;
  const int rank = blockIdx.x % SPLIT, chunks = (int(args.in_features) - 1) / (kChunk * SHARES) + 1;
  const int begin = chunks * rank / SPLIT, end = chunks * (rank + 1) / SPLIT;
  const int first_row = blockIdx.x / SPLIT * kTileRows, first_x = blockIdx.y * ROWS;

  CodeRing::create(kWorkers / 32);
  XRing::create(kWorkers / 32);
  if (threadIdx.x == kWorkers) {
    prefetch(launch.codes), prefetch(launch.x);
    // A box that reaches outside the matrix takes microseconds.
    const int inside = first_row + kTileRows <= args.out_features ? args.in_features * BITS / 8 : 0;
    for (int box = begin * SHARES; box < min(begin + kAhead, end) * SHARES; box++)
      if (box * kChunkBytes + 128 <= inside) prefetch(launch.codes, first_row, box * kChunkBytes);
  }
  prefetch_scales(args, first_row * args.in_features,
                  min(i64(first_row + kTileRows), args.out_features) * args.in_features,
                  rank * blockDim.x + threadIdx.x, SPLIT * blockDim.x);
  __syncthreads();
  await_previous_kernel();

  if (threadIdx.x < kWorkers) {
    if (kNeedsRegisters) take_registers();
    const int row = threadIdx.x / 32 % (4 * TILES) * 16 + threadIdx.x % 32 / 4;
    Sums sums = {};
    accumulate(args, first_row, row, begin, end, sums);
    write(args, first_row, first_x, row, rank, sums);
  } else {
    if (kNeedsRegisters) give_registers();
    CodeRing codes;
    for (int chunk = begin; threadIdx.x == kWorkers && chunk < end; chunk++, codes.advance()) {
      codes.reserve();
      for (int share = 0; share < SHARES; share++)
        codes.fill(launch.codes, first_row, (chunk * SHARES + share) * kChunkBytes,
                   share * kCodeBox);
    }
    XRing x;
    for (int step = begin * kSteps; threadIdx.x == kWorkers + 32 && step < end * kSteps; step++) {
      x.reserve();
      const int first = step / kSteps * kSteps * SHARES + step % kSteps;
      for (int share = 0; share < SHARES; share++)
        x.fill(launch.x, first_x, (first + share * kSteps) * 128, share * kXBox);
      x.advance();
    }
  }
}
