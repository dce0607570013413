// What sm_90a adds: bulk tensor copies, the rings that they fill, and warpgroup matmuls.
//
// A matmul multiplies 64 rows of the weight by ROWS rows of x, a compile-time parameter.
#pragma once

#include "common.cuh"

struct alignas(64) TensorMap {
  u8 opaque[128];
};

__device__ inline void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Draws a box into L2. That is safe before the previous kernel has ended, whatever it still writes.
__device__ inline void prefetch(const TensorMap& map, int row, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map),
               "r"(column), "r"(row)
               : "memory");
}

// By a shuffle, so that the compiler knows it to be the same in all lanes. Code that branches on it
// can then keep the matmuls' descriptors in uniform registers.
__device__ inline int warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// Waits for some warps only. Barrier 0 is that of __syncthreads.
__device__ inline void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Waits for the threads of the cluster that have not exited.
__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ inline u32 in_block(u32 address, int rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

// With 3 warpgroups a thread has 168 registers. The one that copies gives most to the other two.
__device__ inline void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
__device__ inline void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }

// A thread's place in a ring of slots in shared memory, which one thread fills and some warps read.
// Each slot has a barrier that says it is full, and one that says it is empty.
template <int kStart, int kSlotBytes, int kDepth, int kBarriers>
struct Ring {
  static constexpr int kBarrierBytes = 16 * kDepth;
  int index = 0, phase = 0;

  __device__ int offset() const { return kStart + index * kSlotBytes; }
  __device__ u32 full() const { return shared_address(kBarriers + 16 * index); }
  __device__ u32 empty() const { return full() + 8; }

  __device__ void advance() {
    if (++index == kDepth) index = 0, phase ^= 1;
  }

  // For all threads of the block, before they synchronise.
  __device__ static void create(int readers) {
    if (threadIdx.x >= 2 * kDepth) return;
    asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(
                     shared_address(kBarriers + 8 * threadIdx.x)),
                 "r"(threadIdx.x % 2 ? readers : 1)
                 : "memory");
  }

  __device__ static void wait(u32 barrier, int parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(barrier),
        "r"(parity)
        : "memory");
  }

  __device__ void reserve(int bytes = kSlotBytes) const {
    wait(empty(), phase ^ 1);
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full()), "r"(bytes)
                 : "memory");
  }

  // Copies a box to `at` in the slot, in as many blocks. Outside the matrix, it copies zeros.
  template <int kBlocks = 1>
  __device__ void fill(const TensorMap& map, int row, int column, int at = 0) const {
    const u32 target = shared_address(offset() + at);
    if (kBlocks == 1) {
      asm volatile(
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %3}], [%4];" ::"r"(target),
          "l"(&map), "r"(column), "r"(row), "r"(full())
          : "memory");
    } else {
      asm volatile(
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
          "l"(&map), "r"(column), "r"(row), "r"(full()), "h"(u16((1 << kBlocks) - 1))
          : "memory");
    }
  }

  __device__ void acquire() const { wait(full(), phase); }

  // Tells as many blocks that this warp has done with the slot.
  template <int kBlocks = 1>
  __device__ void release() const {
    __syncwarp();
    const int lane = threadIdx.x % 32;
    if (lane >= kBlocks) return;
    if (kBlocks == 1) {
      asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(empty()) : "memory");
    } else {
      asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(empty(), lane))
                   : "memory");
    }
  }
};

// Describes a matrix in shared memory, whose swizzled rows have 64 or 128 bytes. Adding 2 to the
// result moves on by the 32 bytes that one matmul takes.
__device__ inline u64 describe(int offset, int row_bytes = 128) {
  const u32 high = (row_bytes == 128 ? 1u : 2u) << 30 | 8 * row_bytes / 16;
  return u64(high) << 32 | 1 << 16 | shared_address(offset) % (1 << 18) / 16;
}

// The bits of floats or integers. For lane `4 * quad + member` of a warp, item `4 * j + i` belongs
// to the warp's row `quad + i / 2 * 8` of the weight, and to row `8 * j + 2 * member + i % 2` of x.
// An instruction names only the first ROWS / 2, and the compiler drops the rest.
using Sums = u32[128];

// clang-format off
#define SUMS_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define SUMS_32 SUMS_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SUMS_64 SUMS_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_96 SUMS_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define SUMS_128 SUMS_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SUMS_192 SUMS_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define SUMS_256 SUMS_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109" \
  ",%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define FOUR(s, i) "+r"(s[i]), "+r"(s[i + 1]), "+r"(s[i + 2]), "+r"(s[i + 3])
#define SIXTEEN(s, i) FOUR(s, i), FOUR(s, i + 4), FOUR(s, i + 8), FOUR(s, i + 12)
#define HALF(s, i) SIXTEEN(s, i), SIXTEEN(s, i + 16), SIXTEEN(s, i + 32), SIXTEEN(s, i + 48)
#define ALL(s) HALF(s, 0), HALF(s, 64)
#define WGMMA_FOR(rows, kind) "wgmma.mma_async.sync.aligned.m64n" #rows kind " {" SUMS_##rows "}, "
#define WGMMA(rows, kind) WGMMA_FOR(rows, kind)
// clang-format on

// Matmuls run in the background, in groups. Their registers are off limits until they have ended.
__device__ inline void begin_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Adds 16 columns of floats. `weights` is laid out as the A operand of mma.m16n8k16.
__device__ inline void multiply(Sums& sums, const u32 (&weights)[4], u64 x) {
  asm volatile(WGMMA(ROWS, "k16.f32." ELEMENT "." ELEMENT) "{%128,%129,%130,%131}, %132, 1,1,1,0;"
               : ALL(sums)
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(x));
}

// Adds 32 columns of signed bytes.
__device__ inline void multiply(Sums& sums, u64 weights, u64 x) {
  asm volatile(WGMMA(ROWS, "k32.s32.s8.s8") "%128, %129, 1;" : ALL(sums) : "l"(weights), "l"(x));
}

__device__ inline void end_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ inline void await_previous_group() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

__device__ inline void await_all_groups(Sums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : ALL(sums)::"memory");
}
