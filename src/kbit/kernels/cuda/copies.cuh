// A thread's copies from global to shared memory, which proceed while it computes.
#pragma once

#include "common.cuh"

// A group has up to kCount copies of kBytes, 4 or 16, and kDepth groups are in flight.
template <int kBytes, int kCount, int kDepth>
struct Copies {
#if ARCH >= 80
  // Unless `inside`, it reads nothing and copies zeros.
  __device__ void start(int, u32 target, const u8* source, bool inside) {
    if constexpr (kBytes == 4) {
      asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(target),
                   "l"(source), "r"(inside ? 4 : 0)
                   : "memory");
    } else if constexpr (ARCH == 90) {  // the policy has been measured only there
      asm volatile(
          "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(target),
          "l"(source), "r"(inside ? 16 : 0), "l"(read_once())
          : "memory");
    } else {
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target),
                   "l"(source), "r"(inside ? 16 : 0)
                   : "memory");
    }
  }

  __device__ void end_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

  __device__ void await_oldest_group() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kDepth - 1) : "memory");
  }

  // After this, the targets can be put to other use.
  __device__ void abandon() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
  // Without cp.async, a group waits in registers. A load stalls nothing until its value is used.
  static_assert(kDepth == 1);
  struct __align__(kBytes) Piece {
    u32 words[kBytes / 4];
  };
  Piece pieces[kCount];
  u32 offsets[kCount];
  bool is_idle = true;  // a thread takes part in all of a group's copies, or in none

  __device__ void start(int index, u32 target, const u8* source, bool inside) {
    pieces[index] = inside ? *reinterpret_cast<const Piece*>(source) : Piece{};
    offsets[index] = target - shared_address(0);
    is_idle = false;
  }

  __device__ void end_group() {}

  __device__ void await_oldest_group() {
    if (is_idle) return;
#pragma unroll
    for (int i = 0; i < kCount; i++) *reinterpret_cast<Piece*>(shared + offsets[i]) = pieces[i];
  }

  __device__ void abandon() {}
#endif
};
