// y = x @ weight.T + bias on sm_90a, for so many rows of fp16 or bf16 that arithmetic is the limit.
//
// Two threads stream codes and x into rings, and run ahead into the next tile while the last one
// is written. Sharing x within a cluster was no faster.

#include "tiles.cuh"
#include "warpgroups.cuh"

struct Launch {
  TensorMap x, codes, y;
  Args args;
};

using OwnRings = Rings<kRingsEnd + kStagingBytes>;
static_assert(TILES == 2 && SHARES == 1 && BLOCKS == 1);

__device__ inline void copy_operands(const Launch& launch, int chunks) {
  OwnRings rings;
  auto& [codes, x] = rings;
  for (Tiles<true> tile(launch.args.rows, launch.args.out_features); tile.next();) {
    if (threadIdx.x == kWorkers) {
      for (int chunk = 0; chunk < chunks; chunk++, codes.advance()) {
        codes.reserve();
        codes.fill(launch.codes, tile.first_row, chunk * kChunkBytes);
      }
    } else {
      for (int step = 0; step < chunks * kSteps; step++, x.advance()) {
        x.reserve();
        x.fill(launch.x, tile.first_x, step * 128);
      }
    }
  }
}

// For the warpgroup that has no rows in half a tile.
__device__ inline void skip_chunks(int chunks, OwnRings& rings) {
  auto& [codes, x] = rings;
  for (int chunk = 0; chunk < chunks; chunk++) {
    codes.acquire(), codes.release(), codes.advance();
    for (int step = 0; step < kSteps; step++) x.acquire(), x.release(), x.advance();
  }
}

__device__ inline void multiply_tiles(const Launch& launch, int chunks) {
  const Args& args = launch.args;
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const float entry = load_entry(args);
  OwnRings rings;
  Scales scales;
  Tiles<true> tile(args.rows, args.out_features);
  bool goes_on = tile.next();
  scales.start(args, tile.first_row + row, 0);
  scales.prepare<kWorkers>(args, entry);
  while (goes_on) {
    if (tile.is_half && warpgroup()) return skip_chunks(chunks, rings);
    const int first_x = tile.first_x, first_row = tile.first_row;
    Finish finish[2];
#pragma unroll
    for (int half = 0; half < 2; half++)
      finish[half].load(args, min(first_row + row + 8 * half, int(args.out_features) - 1));
    Sums sums = {};
    multiply_chunks(args, row, 0, chunks, rings, scales, sums);
    goes_on = tile.next();
    scales.start(args, tile.first_row + row, 0);  // they arrive while the sums are written
    write<kRingsEnd>(launch.y, first_x, first_row, {finish[0].scale, finish[1].scale},
                     {finish[0].bias, finish[1].bias}, sums);
  }
}

// Each thread block must have a tile, or half of one.
extern "C" __global__ void __launch_bounds__(kWorkers + 128, 1)
    persistent(const __grid_constant__ Launch launch) {
  const int chunks = (int(launch.args.in_features) - 1) / kChunk + 1;
  OwnRings::Codes::create(kWorkers / 32);
  OwnRings::X::create(kWorkers / 32);
  if (threadIdx.x == kWorkers) prefetch(launch.codes), prefetch(launch.x), prefetch(launch.y);
  __syncthreads();
  await_previous_kernel();
  if (warpgroup() < kWorkers / 128) {
    take_registers();
    multiply_tiles(launch, chunks);
    finish_tiles();
  } else {
    give_registers();
    if (threadIdx.x == kWorkers || threadIdx.x == kWorkers + 32) copy_operands(launch, chunks);
  }
}
