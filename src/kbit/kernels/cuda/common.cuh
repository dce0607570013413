// What all kernels share: 16-bit floats, and overlapping launches.
//
// Compile-time parameters:
//   BF16  1 for bfloat16, and 0 for float16
//   ARCH  such as 86 for sm_86: the newest instructions that may be used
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

// Moves to or from shared memory in one instruction.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T item[kCount];
};

__device__ inline u32 shared_address(int offset) {
  return u32(__cvta_generic_to_shared(shared)) + offset;
}

__device__ inline u32 round_pair(float low, float high) {
  u32 pair;
#if ARCH >= 80
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {b, a};}"
      : "=r"(pair)
      : "f"(high), "f"(low));
#endif
  return pair;
}

__device__ inline float from_float16(u16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
  return wide;
}

__device__ inline float widen(u16 value) {
  return BF16 ? __uint_as_float(u32(value) << 16) : from_float16(value);
}

constexpr u32 kOnes = BF16 ? 0x3f803f80 : 0x3c003c00, kSigns = 0x80008000;

// A pair of floats whose last place is 2^-kShift, and whose mantissas are zero.
template <int kShift>
constexpr u32 kBase = 0x10001 * (BF16 ? 0x4300 - (kShift << 7) : 0x6400 - (kShift << 10));

__device__ inline u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn." ELEMENT "x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// One of a pair, twice. Unlike a byte permutation, this costs nothing as an operand of arithmetic.
__device__ inline u32 doubled(u32 pair, int half) {
  u32 both;
  asm("mov.b32 %0, {%1, %1};" : "=r"(both) : "h"(u16(pair >> 16 * half)));
  return both;
}

// `bits & mask | rest`, which the compiler would make two instructions of.
__device__ inline u32 insert(u32 bits, u32 mask, u32 rest) {
  u32 both;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(both) : "r"(bits), "r"(mask), "r"(rest));
  return both;
}

// Bytes `first` and `first + 1` of eight signed ones, as a pair of floats, times 2^-kShift.
//
// A signed byte is its low 7 bits less its top bit. Each part, put in the mantissa of `kBase`,
// comes out as that float plus the part, and their difference is exact.
template <int kShift = 0>
__device__ inline u32 signed_pair(u32 low, u32 high, int first) {
  const u32 both = __byte_perm(low, high, first * 0x101 + 0x100);
  const u32 top = insert(both, 0x00800080, kBase<kShift>);
  return fma_pairs(top, kOnes | kSigns, insert(both, 0x007f007f, kBase<kShift>));
}

// A cache policy for what is read once. Otherwise a token's weights would sweep all else out of L2,
// the kernels' own code included.
__device__ inline u64 read_once() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// From sm_90 on, a kernel may start before the previous one ends. Until this call it must not
// write global memory, nor read any that kernels in flight may write.
__device__ inline void await_previous_kernel() {
#if ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
