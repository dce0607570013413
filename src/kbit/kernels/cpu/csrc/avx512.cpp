// The kernels for AVX-512 with VBMI and VNNI: Ice Lake, Zen 4 and later.
#define KBIT_LANES 16

#include "x86.h"

namespace kbit {
namespace {

constexpr int kRegisters = 32;

inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec root(Vec v) { return _mm512_sqrt_ps(v); }
inline Vec permute(Vec v, Ints from) { return _mm512_permutexvar_ps(__m512i(from), v); }
template <class Index>
[[gnu::always_inline]] inline Vec look_up(const float* table, const Index* at) {
  return _mm512_insertf32x8(_mm512_castps256_ps512(look_up_eight(table, at)),
                            look_up_eight(table, at + 8), 1);
}

inline Ints multiply_pairs(Ints a, Ints b) {
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

inline Vec in_register(Vec v) {
  asm("" : "+v"(v));
  return v;
}

inline Vec load(const float* from) { return _mm512_loadu_ps(from); }
inline Vec load(const int8_t* from) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read<__m128i>(from)));
}
inline Vec load(const Half* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
inline Vec load(const BFloat* from) {
  return Vec(Bits(_mm512_cvtepu16_epi32(read<__m256i>(from))) << 16);
}

inline void store(float* to, Vec v) { _mm512_storeu_ps(to, v); }
inline void store(Half* to, Vec v) { write(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
inline void store(BFloat* to, Vec v) { write(to, _mm512_cvtepi32_epi16(__m512i(bfloat_bits(v)))); }

inline void store_low_bytes(uint8_t* to, const Bits (&lanes)[4]) {
  const auto every_fourth =
      __m512i(generate<Bits>([](int i) { return 0x0c080400u + i % 8 * 0x10101010u; }));
  const auto pair = [&](int i) {
    return _mm512_permutex2var_epi8(__m512i(lanes[i]), every_fourth, __m512i(lanes[i + 1]));
  };
  write(to, _mm512_mask_blend_epi32(0xff00, pair(0), pair(2)));
}

inline float sum(Vec v) { return _mm512_reduce_add_ps(v); }

template <class T, class V>
void add_sums(T* to, V a, V b, V c, V d) {
  const auto neighbours = [](V left, V right) {
    return V(_mm512_shuffle_ps(Vec(left), Vec(right), 0b10001000)) +
           V(_mm512_shuffle_ps(Vec(left), Vec(right), 0b11011101));
  };
  V all = neighbours(neighbours(a, b), neighbours(c, d));
  all += V(_mm512_shuffle_f32x4(Vec(all), Vec(all), 0b01001110));
  all += V(_mm512_shuffle_f32x4(Vec(all), Vec(all), 0b10110001));
  add_four(to, _mm512_castps512_ps128(Vec(all)));
}

inline uint32_t largest_lane(Bits lanes) { return _mm512_reduce_max_epu32(__m512i(lanes)); }

inline Vec to_decoder_order(Vec v) { return v; }
inline Vec from_decoder_order(Vec v) { return v; }

inline void transpose(Ints (&rows)[kLanes]) {
  const auto first = __m512i(generate<Ints>([](int i) { return i / 2 + i % 2 * kLanes; }));
  const auto second = __m512i(Ints(first) + kLanes / 2);
#pragma GCC unroll 4
  for (int round = 0; round < 4; round++) {
    Ints zipped[kLanes];
    for (int i = 0; i < kLanes / 2; i++) {
      const auto a = __m512i(rows[i]), b = __m512i(rows[i + kLanes / 2]);
      zipped[2 * i] = Ints(_mm512_permutex2var_epi32(a, first, b));
      zipped[2 * i + 1] = Ints(_mm512_permutex2var_epi32(a, second, b));
    }
    for (int i = 0; i < kLanes; i++) rows[i] = zipped[i];
  }
}

// VNNI multiplies unsigned bytes by signed ones.
constexpr int kLevelBias = 128;

struct Factor {
  Factor() = default;
  explicit Factor(Ints bytes) : parts{bytes} {}
  Ints parts[1];
};

inline Ints add_products(Ints sums, Ints levels, const Factor& x) {
  // With the intrinsic, GCC 12 copies the sums to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(levels), "v"(x.parts[0]));
  return sums;
}

// The table has a copy in every 16 bytes, so the bits above a code do not matter.
inline Ints look_up_nibbles(Ints table, Bits codes) {
  return Ints(_mm512_permutexvar_epi8(__m512i(codes), __m512i(table)));
}

// 64 bits that hold the first or the second 16 codes of a run. 3-bit codes cross bytes, and are
// whole only in a big-endian word.
template <int kBits>
struct HalfRun {
  static constexpr int start(int half) { return half * (kBits == 4 ? 8 : kBits == 3 ? 4 : 0); }

  static uint64_t word(const uint8_t* packed, int half) {
    if (kBits == 1) return read<uint32_t>(packed);
    const uint64_t stored = read<uint64_t>(packed + start(half));
    return kBits == 3 ? __builtin_bswap64(stored) : stored;
  }

  // The lowest bit of one of the run's codes, in its half's word.
  static constexpr int place(int code) {
    const int end = (code + 1) * kBits - 8 * start(code / 16);
    return kBits == 3 ? 64 - end : (end - 1) ^ 7;
  }
};

// One instruction brings each of 16 codes to the bottom of its lane, and another looks them up.
class Decoder {
 public:
  explicit Decoder(const float* codebook) : table_(load(codebook)) {}

  template <int kBits>
  void decode(const uint8_t* packed, Vec (&values)[kVecs]) const {
    using Halves = HalfRun<kBits>;
    for (int v = 0; v < kVecs; v++) {
      const Ints places = generate<Ints>([&](int i) { return Halves::place(v * kLanes + i); });
      const __m512i word = _mm512_set1_epi64(Halves::word(packed, v));
      values[v] = permute(table_, Ints(_mm512_multishift_epi64_epi8(__m512i(places), word)));
    }
  }

 private:
  Vec table_;  // a narrower codebook repeats, so the bits above a code do not matter
};

// Which pair of a run each lane gets from word_codes, whose 64-bit parts take its halves in turn.
constexpr int pair_in(int lane) { return lane / 2 % 2 * 8 + lane / 4 * 2 + lane % 2; }
inline Ints word_order() { return generate<Ints>(pair_in); }

// A run's codes, each at the bottom of 16 bits.
template <int kBits>
__m512i word_codes(const uint8_t* packed) {
  using Halves = HalfRun<kBits>;
  const Ints places = generate<Ints>([](int i) {
    return Halves::place(2 * pair_in(i)) | Halves::place(2 * pair_in(i) + 1) << 16;
  });
  const __m512i words =
      kBits == 4 ? _mm512_broadcast_i32x4(read<__m128i>(packed))
      : kBits == 3
          ? _mm512_broadcast_i32x4(_mm_set_epi64x(Halves::word(packed, 1), Halves::word(packed, 0)))
          : _mm512_set1_epi64(Halves::word(packed, 0));
  return _mm512_multishift_epi64_epi8(__m512i(places), words);
}

class WordDecoder {
 public:
  template <class Entry>
  explicit WordDecoder(Entry entry)
      : table_(generate<Bits>(
            [&](int i) { return (entry(2 * i % 16) & 0xffff) | entry(2 * i % 16 + 1) << 16; })) {}

  static void split_pairs(Vec (&x)[2]) {
    const Vec first = _mm512_permutex2var_ps(x[0], __m512i(word_order() * 2), x[1]);
    x[1] = _mm512_permutex2var_ps(x[0], __m512i(word_order() * 2 + 1), x[1]), x[0] = first;
  }

  template <int kBits>
  void decode(const uint8_t* packed, Ints (&pairs)[1]) const {
    pairs[0] = Ints(_mm512_permutexvar_epi16(word_codes<kBits>(packed), __m512i(table_)));
  }

 private:
  Bits table_;
};

// Looks up each of a float's four bytes in registers, for 64 codes at a time.
class ByteDecoder {
 public:
  explicit ByteDecoder(const float* codebook) {
    for (int byte = 0; byte < 4; byte++) {
      for (int part = 0; part < 4; part++) {
        Bits entries[4];
        for (int v = 0; v < 4; v++) {
          entries[v] = Bits(load(codebook + (4 * part + v) * kLanes)) >> 8 * byte;
        }
        store_low_bytes(reinterpret_cast<uint8_t*>(&planes_[byte][part]), entries);
      }
    }
  }

  void decode(const uint8_t* bytes, Vec (&values)[4]) const {
    // Unpacking stays within 128 bits, which this order makes up for.
    const Ints order = generate<Ints>([](int i) { return i % 4 * 4 + i / 4; });
    const auto codes = __m512i(permute(read<Vec>(bytes), order));
    const __mmask64 upper = _mm512_movepi8_mask(codes);
    __m512i b[4];
    for (int byte = 0; byte < 4; byte++) {
      const __m512i* plane = planes_[byte];
      b[byte] = _mm512_mask2_permutex2var_epi8(plane[0], codes, ~upper, plane[1]);
      b[byte] = _mm512_mask2_permutex2var_epi8(plane[2], b[byte], upper, plane[3]);
    }
    const __m512i low[2] = {_mm512_unpacklo_epi8(b[0], b[1]), _mm512_unpackhi_epi8(b[0], b[1])};
    const __m512i high[2] = {_mm512_unpacklo_epi8(b[2], b[3]), _mm512_unpackhi_epi8(b[2], b[3])};
    for (int half = 0; half < 2; half++) {
      values[2 * half] = Vec(_mm512_unpacklo_epi16(low[half], high[half]));
      values[2 * half + 1] = Vec(_mm512_unpackhi_epi16(low[half], high[half]));
    }
  }

 private:
  __m512i planes_[4][4];
};

inline void pack_nibbles(uint8_t* to, const Ints (&positions)[kVecs], Ints order) {
  const auto every_fourth =
      __m512i(generate<Bits>([](int i) { return 0x0c080400u + i % 8 * 0x10101010u; }));
  const __m512i bytes =
      _mm512_permutex2var_epi8(__m512i(positions[0]), every_fourth, __m512i(positions[1]));
  const auto codes = __m512i(look_up_nibbles(order, Bits(bytes)));
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm512_castsi512_si256(codes), _mm256_set1_epi16(0x0110));
  write(to, _mm256_cvtepi16_epi8(pairs));
}

}  // namespace
}  // namespace kbit

#include "row_product.h"

#define KBIT_BFLOAT_PAIRS
#define KBIT_KERNELS avx512_kernels
#include "kernels.h"
