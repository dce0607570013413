// What the two builds for AVX-512 share.
#pragma once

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

template <int kCount>
Ints pick_bytes(const uint8_t* from, Ints which) {
  if constexpr (kCount == 8) {
    return Ints(_mm512_shuffle_epi8(_mm512_set1_epi64(read<int64_t>(from)), __m512i(which)));
  } else {
    return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(from)), __m512i(which)));
  }
}

template <class Bytes, class Shorts>
Shorts widen_bytes(Bytes bytes, Shorts) {
  return Shorts(_mm512_cvtepi8_epi16(__m256i(bytes)));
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

// The including file defines it. Each 16 bits of the result start with the bits of their own 64 in
// `words`, from the place that `places` has there. Up to four bits are valid.
inline __m512i pick_bits(Ints places, __m512i words);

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

// Brings each of 16 codes to the bottom of its lane, and looks them up.
class Decoder {
 public:
  explicit Decoder(const float* codebook) : table_(load(codebook)) {}

  template <int kBits>
  void decode(const uint8_t* packed, Vec (&values)[kVecs]) const {
    using Halves = HalfRun<kBits>;
    for (int v = 0; v < kVecs; v++) {
      const Ints places = generate<Ints>([&](int i) { return Halves::place(v * kLanes + i); });
      const __m512i word = _mm512_set1_epi64(Halves::word(packed, v));
      values[v] = permute(table_, Ints(pick_bits(places, word)));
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
  return pick_bits(places, words);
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
    pairs[0] = look_up(Bits(word_codes<kBits>(packed)));
  }

  // By the low four bits of each 16.
  Ints look_up(Bits codes) const {
    return Ints(_mm512_permutexvar_epi16(__m512i(codes), __m512i(table_)));
  }

 private:
  Bits table_;
};

}  // namespace
}  // namespace kbit
