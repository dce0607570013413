// What all kernels share: 16-bit floats, which BF16 chooses between, and overlapping launches.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

extern __shared__ __align__(1024) u8 shared[];

#if BF16
#define ELEMENT "bf16"
#else
#define ELEMENT "f16"
#endif

__device__ inline u32 shared_address(int offset) {
  return u32(__cvta_generic_to_shared(shared)) + offset;
}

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

// Bytes `first` and `first + 1` of eight signed ones, as a pair of floats.
//
// A signed byte is its low 7 bits less its top bit. Each part, put in the mantissa of a float whose
// last place is 1, comes out as that float plus the part, and their difference is exact.
__device__ inline u32 signed_pair(u32 low, u32 high, int first) {
  constexpr u32 kBase = BF16 ? 0x43004300 : 0x64006400, kMinusOne = BF16 ? 0xbf80bf80 : 0xbc00bc00;
  const u32 both = __byte_perm(low, high, first * 0x101 + 0x100);
  const auto in_base = [&](u32 mask) {
    u32 part;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(part) : "r"(both), "r"(mask), "r"(kBase));
    return part;
  };
  u32 pair;
  asm("fma.rn." ELEMENT "x2 %0, %1, %2, %3;"
      : "=r"(pair)
      : "r"(in_base(0x00800080)), "r"(kMinusOne), "r"(in_base(0x007f007f)));
  return pair;
}

// From sm_90 on, a kernel may start before the previous one ends. Until this call it must not
// write global memory, nor read any that kernels in flight may write.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
