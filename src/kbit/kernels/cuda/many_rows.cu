// y = x @ weight.T + bias on sm_90a, for more rows of fp16 or bf16 than few_rows.cu does well.
//
// Two threads stream codes and x into rings in shared memory. Several warpgroups and the thread
// blocks of a cluster can share the width, and then add up in a fixed order.
//
// Compile-time parameters, beside those of the headers:
//   SPLIT    thread blocks per cluster
//   WEIGHTS  weights of one width and format, which share out the clusters in their order
//   EARLY    1 if the previous kernel does not write them. Then only x waits for that to end

#include "warpgroups.cuh"

struct Launch {
  TensorMap x, codes[WEIGHTS];
  Args each[WEIGHTS];
};

constexpr bool kNeedsRegisters = ROWS > 128;
constexpr int kAhead = 2;  // chunks to prefetch while the previous kernel ends; 4 were no faster
constexpr int kSumStride = kTileRows + 4;  // spreads a fragment's stores over all banks
constexpr int kSumsEnd = SHARES * ROWS * kSumStride * 4;
using OwnRings = Rings<(kRingsEnd > kSumsEnd ? kRingsEnd : kSumsEnd)>;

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
  int tile = blockIdx.x / SPLIT;
  const int which = find_weight<kTileRows>(launch.each, tile);
  const Args& args = launch.each[which];
  const TensorMap& codes = launch.codes[which];
  const int rank = blockIdx.x % SPLIT, chunks = (int(args.in_features) - 1) / (kChunk * SHARES) + 1;
  const int begin = chunks * rank / SPLIT, end = chunks * (rank + 1) / SPLIT;
  const int first_row = tile * kTileRows, first_x = blockIdx.y * ROWS;

  OwnRings rings;
  rings.codes.create(kWorkers / 32);
  rings.x.create(kWorkers / 32);
  if (threadIdx.x == kWorkers) {
    prefetch(codes), prefetch(launch.x);
    // A box that reaches outside the matrix takes microseconds.
    const int inside = first_row + kTileRows <= args.out_features ? args.in_features * BITS / 8 : 0;
    for (int box = begin * SHARES; !EARLY && box < min(begin + kAhead, end) * SHARES; box++)
      if (box * kChunkBytes + 128 <= inside) prefetch(codes, first_row, box * kChunkBytes);
  }
  prefetch_scales(args, first_row, min(int(args.out_features) - first_row, kTileRows),
                  args.in_features, rank * blockDim.x + threadIdx.x, SPLIT * blockDim.x);
  __syncthreads();
  if (!EARLY) await_previous_kernel();

  if (warpgroup() < kWorkers / 128) {
    if (kNeedsRegisters) take_registers();
    const int row = threadIdx.x / 32 % (4 * TILES) * 16 + threadIdx.x % 32 / 4;
    const float entry = load_entry(args);
    Scales scales;
    scales.start(args, first_row + row, begin);
    scales.prepare<kWorkers>(args, entry);
    if (EARLY) await_previous_kernel();
    Sums sums = {};
    multiply_chunks(args, row, begin, end, rings, scales, sums);
    write(args, first_row, first_x, row, rank, sums);
  } else {
    if (kNeedsRegisters) give_registers();
    for (int chunk = begin; threadIdx.x == kWorkers && chunk < end; chunk++) {
      rings.codes.reserve();
      for (int share = 0; share < SHARES; share++)
        rings.codes.fill(codes, first_row, (chunk * SHARES + share) * kChunkBytes,
                         share * kCodeBox);
      rings.codes.advance();
    }
    if (threadIdx.x != kWorkers + 32) return;
    if (EARLY) await_previous_kernel();
    for (int step = begin * kSteps; step < end * kSteps; step++, rings.x.advance()) {
      rings.x.reserve();
      const int first = step / kSteps * kSteps * SHARES + step % kSteps;
      for (int share = 0; share < SHARES; share++)
        rings.x.fill(launch.x, first_x, (first + share * kSteps) * 128, share * kXBox);
    }
  }
}
