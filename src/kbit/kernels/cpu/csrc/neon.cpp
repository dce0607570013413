// The kernels for 64-bit Arm with NEON's dot products of bytes.
#define KBIT_LANES 4
#define KBIT_NEON

#include <arm_neon.h>

#include "common.h"

namespace kbit {
namespace {

constexpr int kRegisters = 32;

// The instructions' own types, into which a cast keeps the bits.
using U8 = uint8x16_t;
using S8 = int8x16_t;
using U16 = uint16x8_t;
using S16 = int16x8_t;

inline float widen(Half value) { return bit_cast<__fp16>(value); }

inline Vec fma(Vec a, Vec b, Vec c) {
#ifdef __clang__
  return vfmaq_f32(c, a, b);
#else
  // With the intrinsic, GCC 12 stores each sum of a loop on every turn.
  asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  return c;
#endif
}
inline Vec root(Vec v) { return vsqrtq_f32(v); }
inline Vec in_register(Vec v) { return v; }
inline Vec to_decoder_order(Vec v) { return v; }
inline Vec from_decoder_order(Vec v) { return v; }

// Where the four bytes of the floats `at` are.
inline U8 bytes_of(Ints at) { return U8(Bits(at) * 0x04040404 + 0x03020100); }
inline Vec permute(Vec v, Ints from) { return Vec(vqtbl1q_u8(U8(v), bytes_of(from))); }

// As `permute`, from 8 or 16 floats.
template <int kSize>
Vec permute_among(const float* table, Ints at) {
  const auto* const bytes = reinterpret_cast<const uint8_t*>(table);
  if constexpr (kSize == 8) return Vec(vqtbl2q_u8(vld1q_u8_x2(bytes), bytes_of(at)));
  return Vec(vqtbl4q_u8(vld1q_u8_x4(bytes), bytes_of(at)));
}

template <class Index>
[[gnu::always_inline]] inline Vec look_up(const float* table, const Index* at) {
  return generate<Vec>([&](int i) { return table[at[i]]; });
}

// 4, 8, 12 or 16 bytes, and then junk.
template <int kCount>
U8 load_bytes(const void* from) {
  if constexpr (kCount == 4) return U8(vdupq_n_u32(read<uint32_t>(from)));
  if constexpr (kCount == 8) return U8(vdupq_n_u64(read<uint64_t>(from)));
  if constexpr (kCount == 12) {
    const auto last = read<uint32_t>(static_cast<const uint8_t*>(from) + 8);
    return U8(vsetq_lane_u32(last, uint32x4_t(load_bytes<8>(from)), 2));
  }
  return read<U8>(from);
}

template <int kCount>
Ints pick_bytes(const uint8_t* from, Ints which) {
  return Ints(vqtbl1q_u8(load_bytes<kCount>(from), U8(which)));
}

template <class Bytes, class Shorts>
Shorts widen_bytes(Bytes bytes, Shorts) {
  return Shorts(vmovl_s8(int8x8_t(bytes)));
}

inline Ints multiply_pairs(Ints a, Ints b) {
  return vpaddq_s32(vmull_s16(vget_low_s16(S16(a)), vget_low_s16(S16(b))),
                    vmull_high_s16(S16(a), S16(b)));
}

inline Vec load(const float* from) { return vld1q_f32(from); }
// Each byte goes to the top of its lane, and the conversion takes the rest as a fraction.
inline Vec load(const int8_t* from) {
  const Bits to_top = Bits(lane_numbers()) << 24 | 0xffffff;
  return vcvtq_n_f32_s32(Ints(vqtbl1q_u8(load_bytes<4>(from), U8(to_top))), 24);
}
inline Vec load(const Half* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
inline Vec load(const BFloat* from) { return Vec(vshll_n_u16(read<uint16x4_t>(from), 16)); }

inline void store(float* to, Vec v) { vst1q_f32(to, v); }
inline void store(Half* to, Vec v) { write(to, vcvt_f16_f32(v)); }
inline void store(BFloat* to, Vec v) { write(to, vmovn_u32(bfloat_bits(v))); }

template <class V>
U8 low_bytes(const V* lanes) {
  const auto pair = [&](int i) { return U8(vuzp1q_u16(U16(lanes[i]), U16(lanes[i + 1]))); };
  return vuzp1q_u8(pair(0), pair(2));
}

inline void store_low_bytes(uint8_t* to, const Bits (&lanes)[4]) { write(to, low_bytes(lanes)); }

inline float sum(Vec v) { return vaddvq_f32(v); }

inline Vec add_neighbours(Vec a, Vec b) { return vpaddq_f32(a, b); }
inline Bits add_neighbours(Bits a, Bits b) { return vpaddq_u32(a, b); }

template <class T, class V>
void add_sums(T* to, V a, V b, V c, V d) {
  write(to, read<V>(to) + add_neighbours(add_neighbours(a, b), add_neighbours(c, d)));
}

inline uint32_t largest_lane(Bits lanes) { return vmaxvq_u32(lanes); }

inline void transpose(Ints (&rows)[kLanes]) {
  const int32x4x2_t even = vzipq_s32(rows[0], rows[2]), odd = vzipq_s32(rows[1], rows[3]);
  for (int half = 0; half < 2; half++) {
    rows[2 * half] = vzip1q_s32(even.val[half], odd.val[half]);
    rows[2 * half + 1] = vzip2q_s32(even.val[half], odd.val[half]);
  }
}

// The instruction takes both factors signed, so neither needs preparing.
constexpr int kLevelBias = 0;

struct Factor {
  Factor() = default;
  explicit Factor(Ints bytes) : parts{bytes} {}
  Ints parts[1];
};

inline Ints add_products(Ints sums, Ints levels, const Factor& x) {
  return vdotq_s32(sums, S8(levels), S8(x.parts[0]));
}

inline Ints look_up_nibbles(Ints table, Bits codes) {
  return Ints(vqtbl1q_u8(U8(table), U8(codes) & 15));
}

inline void pack_nibbles(uint8_t* to, const Ints (&positions)[kVecs], Ints order) {
  const uint8x16x2_t sorted = vuzpq_u8(low_bytes(positions), low_bytes(positions + 4));
  const auto codes = [&](int odd) { return vqtbl1q_u8(U8(order), sorted.val[odd]); };
  write(to, vsliq_n_u8(codes(1), codes(0), 4));
}

template <class Entry, int... kIndices>
constexpr U8 each_byte(Entry entry, std::integer_sequence<int, kIndices...>) {
  return U8{uint8_t(entry(kIndices))...};
}

// A run's codes, a byte each.
struct RunCodes {
  U8 even, odd;
};

// First each pair of codes is brought to the top of a byte of its own, where 4-bit ones are.
template <int kBits>
[[gnu::always_inline]] inline RunCodes load_codes(const uint8_t* packed) {
  U8 pairs = load_bytes<4 * kBits>(packed);
  if constexpr (kBits < 4) {
    constexpr std::make_integer_sequence<int, 16> kAll;
    const U8 bit = each_byte([](int pair) { return 2 * kBits * pair; }, kAll), bytes = pairs;
    const S8 shift = S8(bit & 7);
    pairs = vshlq_u8(vqtbl1q_u8(bytes, bit >> 3), shift);
    if (kBits == 3) pairs |= vshlq_u8(vqtbl1q_u8(bytes, (bit >> 3) + 1), shift - 8);
  }
  constexpr uint8_t kMask = (1 << kBits) - 1;
  return {pairs >> (8 - kBits), pairs >> (8 - 2 * kBits) & kMask};
}

// Looks up each of a float's four bytes with one instruction, so the values are exact.
class Decoder {
 public:
  explicit Decoder(const float* codebook) {
    const uint8x16x4_t planes = vld4q_u8(reinterpret_cast<const uint8_t*>(codebook));
    for (int byte = 0; byte < 4; byte++) planes_[byte] = planes.val[byte];
  }

  template <int kBits>
  [[gnu::always_inline]] inline void decode(const uint8_t* packed, Vec (&values)[kVecs]) const {
    const RunCodes codes = load_codes<kBits>(packed);
    decode_half(vzip1q_u8(codes.even, codes.odd), values);
    decode_half(vzip2q_u8(codes.even, codes.odd), values + 4);
  }

 private:
  [[gnu::always_inline]] inline void decode_half(U8 codes, Vec* values) const {
    const auto plane = [&](int byte) { return vqtbl1q_u8(planes_[byte], codes); };
    const uint8x16x2_t low = vzipq_u8(plane(0), plane(1)), high = vzipq_u8(plane(2), plane(3));
    for (int i = 0; i < 2; i++) {
      values[2 * i] = Vec(vzip1q_u16(U16(low.val[i]), U16(high.val[i])));
      values[2 * i + 1] = Vec(vzip2q_u16(U16(low.val[i]), U16(high.val[i])));
    }
  }

  U8 planes_[4];
};

// Multiplies runs by one row of x in 16-bit integers, as row_product.h does, but with a scale for
// every 8 values of x. Each integer is two signed bytes, so that dot products can multiply them.
class RowProduct {
 public:
  explicit RowProduct(const float* codebook) {
    Vec all = splat(0);
    for (int i = 0; i < 16; i += kLanes) all = max_magnitude(all, load(codebook + i));
    const float largest = bit_cast<float>(largest_lane(Bits(all)));
    Ints entries[4];
    for (int v = 0; v < 4; v++) entries[v] = rounded(load(codebook + v * kLanes), splat(largest));
    table_ = split(entries), unit_ = largest / kMax;
  }

  // Turns a run into its even values, its odd ones, and their scales. Lane i has values 8i on.
  static void prepare(float* run) {
    Ints whole[kVecs];
    float scales[kLanes];
    for (int lane = 0; lane < kLanes; lane++) {
      const Vec a = load(run + 8 * lane), b = load(run + 8 * lane + kLanes);
      const Vec both = max_magnitude(max_magnitude(splat(0x1p-126f), a), b);
      const Vec largest = splat(bit_cast<float>(largest_lane(Bits(both))));
      whole[lane] = rounded(vuzp1q_f32(a, b), largest);
      whole[kLanes + lane] = rounded(vuzp2q_f32(a, b), largest);
      scales[lane] = largest[0] * (256 * kHeadroom / kMax);
    }
    write(run, Prepared{split(whole), split(whole + kLanes), load(scales)});
  }

  template <int kBits>
  [[gnu::always_inline]] inline Vec add_run(const uint8_t* packed, const float* prepared,
                                            Vec sums) const {
    const auto part = [&](int i) { return S8(load(prepared + i * kLanes)); };
    const Halves x_even = {part(0), part(1)}, x_odd = {part(2), part(3)};
    const RunCodes codes = load_codes<kBits>(packed);
    const Halves even = look_up(codes.even), odd = look_up(codes.odd);
    const auto dot = [&](Ints to, S8 Halves::* of_weight, S8 Halves::* of_x) {
      return vdotq_s32(vdotq_s32(to, even.*of_weight, x_even.*of_x), odd.*of_weight, x_odd.*of_x);
    };
    // In units of 256, or it would not fit a lane.
    Ints products = vshlq_n_s32(dot(Ints{}, &Halves::high, &Halves::high), 8);
    products = dot(dot(products, &Halves::high, &Halves::low), &Halves::low, &Halves::high);
    products = vrsraq_n_s32(products, dot(Ints{}, &Halves::low, &Halves::low), 8);
    return fma(vcvtq_f32_s32(products), Vec(part(4)), sums);
  }

  Vec finish(Vec sums) const { return sums * (unit_ / kHeadroom); }

 private:
  // Of 16 integers, each of which is `256 * high + low`.
  struct Halves {
    S8 high, low;
  };

  struct Prepared {
    Halves even, odd;
    Vec scales;
  };

  static Ints rounded(Vec v, Vec largest) { return vcvtnq_s32_f32(v / largest * kMax); }

  static Halves split(const Ints* whole) {
    Ints high[4];
    for (int v = 0; v < 4; v++) high[v] = vrshrq_n_s32(whole[v], 8);
    return {S8(low_bytes(high)), S8(low_bytes(whole))};
  }

  Halves look_up(U8 codes) const {
    return {vqtbl1q_s8(table_.high, codes), vqtbl1q_s8(table_.low, codes)};
  }

  static constexpr float kMax = 127 * 256 + 127;
  static constexpr float kHeadroom = 0x1p-15f;  // keeps the sums at the size of the true ones
  Halves table_;
  float unit_;
};

}  // namespace
}  // namespace kbit

#include "byte_decoder.h"

#define KBIT_KERNELS neon_kernels
#include "kernels.h"
