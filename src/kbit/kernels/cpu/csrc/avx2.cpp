// The kernels for AVX2 with FMA and F16C.
#define KBIT_LANES 8

#include "x86.h"

namespace kbit {
namespace {

constexpr int kRegisters = 16;

inline __m128i load_bytes(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
inline void store_bytes(void* to, __m128i bytes) {
  _mm_storeu_si128(static_cast<__m128i*>(to), bytes);
}

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec root(Vec v) { return _mm256_sqrt_ps(v); }
inline Vec permute(Vec v, Ints from) { return _mm256_permutevar8x32_ps(v, __m256i(from)); }

template <class Index>
[[gnu::always_inline]] inline Vec look_up(const float* table, const Index* at) {
  return look_up_eight(table, at);
}

// The low two bytes of each lane say which of `kCount`, 8 or 16, it gets there. The others are
// junk.
template <int kCount>
Ints pick_bytes(const uint8_t* from, Ints which) {
  static_assert(kCount == 8);
  return Ints(_mm256_shuffle_epi8(_mm256_set1_epi64x(read<int64_t>(from)), __m256i(which)));
}

// Signed bytes as 16-bit integers.
template <class Bytes, class Shorts>
Shorts widen_bytes(Bytes bytes, Shorts) {
  return Shorts(_mm256_cvtepi8_epi16(__m128i(bytes)));
}

// Each lane is two 16-bit integers, and gets the sum of their products.
inline Ints multiply_pairs(Ints a, Ints b) {
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

// Stops the compiler from loading `v` again for each use, which would saturate the load ports.
inline Vec in_register(Vec v) {
  asm("" : "+x"(v));
  return v;
}

inline Vec load(const float* from) { return _mm256_loadu_ps(from); }
inline Vec load(const int8_t* from) {
  return _mm256_cvtepi32_ps(
      _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}
inline Vec load(const Half* from) { return _mm256_cvtph_ps(load_bytes(from)); }
inline Vec load(const BFloat* from) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_bytes(from)), 16));
}

inline void store(float* to, Vec v) { _mm256_storeu_ps(to, v); }
inline void store(Half* to, Vec v) {
  store_bytes(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
inline void store(BFloat* to, Vec v) {
  const auto top = __m256i(bfloat_bits(v));
  store_bytes(to, _mm_packus_epi32(_mm256_castsi256_si128(top), _mm256_extracti128_si256(top, 1)));
}

// The lanes are integers from 0 to 255.
inline __m256i to_bytes(const Ints (&lanes)[4]) {
  const auto pair = [&](int i) {
    return _mm256_packus_epi32(__m256i(lanes[i]), __m256i(lanes[i + 1]));
  };
  return _mm256_permutevar8x32_epi32(_mm256_packus_epi16(pair(0), pair(2)),
                                     _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

inline void store_low_bytes(uint8_t* to, const Bits (&lanes)[4]) {
  const auto low = [&](int v) { return Ints(lanes[v] & 255); };
  write(to, to_bytes({low(0), low(1), low(2), low(3)}));
}

inline float sum(Vec v) {
  const __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

// Adds the sum of each vector's lanes to one of four floats or integers.
template <class T, class V>
void add_sums(T* to, V a, V b, V c, V d) {
  const auto neighbours = [](V left, V right) {
    return V(_mm256_shuffle_ps(Vec(left), Vec(right), 0b10001000)) +
           V(_mm256_shuffle_ps(Vec(left), Vec(right), 0b11011101));
  };
  const V halves = neighbours(neighbours(a, b), neighbours(c, d));
  add_four(to, _mm256_castps256_ps128(
                   Vec(halves + V(_mm256_permute2f128_ps(Vec(halves), Vec(halves), 1)))));
}

inline uint32_t largest_lane(Bits lanes) {
  __m128i four = _mm_max_epu32(_mm256_castsi256_si128(__m256i(lanes)),
                               _mm256_extracti128_si256(__m256i(lanes), 1));
  four = _mm_max_epu32(four, _mm_shuffle_epi32(four, 0b01001110));
  return _mm_cvtsi128_si32(_mm_max_epu32(four, _mm_shuffle_epi32(four, 0b10110001)));
}

inline void transpose(Ints (&rows)[kLanes]) {
  Vec pairs[kLanes], fours[kLanes];
  for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(Vec(rows[i]), Vec(rows[i + 1]));
    pairs[i + 1] = _mm256_unpackhi_ps(Vec(rows[i]), Vec(rows[i + 1]));
  }
  for (int i = 0; i < kLanes; i += 2) {
    const int from = i / 4 * 4 + i % 4 / 2;
    fours[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0b01000100);
    fours[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0b11101110);
  }
  for (int i = 0; i < 4; i++) {
    rows[i] = Ints(_mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20));
    rows[i + 4] = Ints(_mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31));
  }
}

// Levels are stored with this added.
constexpr int kLevelBias = 0;

// Signed bytes of x, ready for add_products.
//
// The instruction wants one factor unsigned, and with a bias a pair of products would overflow its
// 16 bits. So x gives its signs to the levels, by inverting them: negating takes a multiplier's
// turn.
struct Factor {
  Factor() = default;
  explicit Factor(Ints bytes)
      : parts{Ints(_mm256_abs_epi8(__m256i(bytes))),
              Ints(_mm256_cmpgt_epi8(__m256i{}, __m256i(bytes)))} {}
  Ints parts[2];
};

// Each lane gets the sum of its four products, off by what levels of zero would give.
inline Ints add_products(Ints sums, Ints levels, const Factor& x) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(x.parts[0]), __m256i(levels ^ x.parts[1]));
  sums += multiply_pairs(Ints(pairs), Ints{} + 0x10001);
  asm("" : "+x"(sums));  // or the compiler puts the sums off, and spills their terms
  return sums;
}

// For each byte, the entry of a nibble_table at its low half.
inline Ints look_up_nibbles(Ints table, Bits codes) {
  return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(codes & 0x0f0f0f0f)));
}

// A run's positions among the 16 ascending values become its codes, by a nibble_table.
inline void pack_nibbles(uint8_t* to, const Ints (&positions)[kVecs], Ints order) {
  const __m256i codes = _mm256_shuffle_epi8(__m256i(order), to_bytes(positions));
  const __m256i pairs = _mm256_maddubs_epi16(codes, _mm256_set1_epi16(0x0110));
  store_bytes(to,
              _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1)));
}

// The decoder gives each 8 values as the four even ones, then the four odd ones.
inline Vec to_decoder_order(Vec v) {
  return _mm256_permutevar8x32_ps(v, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
}
inline Vec from_decoder_order(Vec v) {
  return _mm256_permutevar8x32_ps(v, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

// A run's codes, a byte each: the even ones in the low 128-bit lane, the odd ones in the high one.
template <int kBits>
__m256i load_codes(const uint8_t* packed);

template <>
inline __m256i load_codes<4>(const uint8_t* packed) {
  const __m256i twice = _mm256_broadcastsi128_si256(load_bytes(packed));
  const __m256i shifted = _mm256_srlv_epi64(twice, _mm256_setr_epi64x(4, 4, 0, 0));
  return _mm256_and_si256(shifted, _mm256_set1_epi8(15));
}

// 16-bit word j of a lane is to hold codes 4j + lane and 4j + lane + 2. Each is brought to the top
// of the two bytes around it by a multiplication, and then down to its place.
template <>
inline __m256i load_codes<3>(const uint8_t* packed) {
  struct Tables {
    constexpr Tables() {
      for (int i = 0; i < 32; i++) {
        const int word = i % 16, bit = 3 * (word % 8 * 4 + word / 8 + i / 16 * 2);
        bytes[i / 16][word] = bit / 8 << 8 | (bit / 8 + 1);
        factors[i / 16][word] = 1 << bit % 8;
      }
    }
    alignas(32) uint16_t bytes[2][16] = {}, factors[2][16] = {};
  };
  static constexpr Tables kTables;
  const __m256i twice =
      _mm256_blend_epi32(_mm256_set1_epi64x(read<int64_t>(packed)),
                         _mm256_set1_epi32(read<int32_t>(packed + 8)), 0b11001100);
  const auto top = [&](int half) {
    const __m256i around = _mm256_shuffle_epi8(twice, read<__m256i>(kTables.bytes[half]));
    return _mm256_mullo_epi16(around, read<__m256i>(kTables.factors[half]));
  };
  return _mm256_or_si256(_mm256_srli_epi16(top(0), 13),
                         _mm256_and_si256(_mm256_srli_epi16(top(1), 5), _mm256_set1_epi16(0x0700)));
}

// Each byte becomes a word with a copy of its low half on top, and one shift places two codes.
template <>
inline __m256i load_codes<2>(const uint8_t* packed) {
  const __m256i words =
      _mm256_unpacklo_epi8(_mm256_set1_epi64x(read<int64_t>(packed)), _mm256_setzero_si256());
  const __m256i copied = _mm256_mullo_epi16(words, _mm256_set1_epi16(0x1001));
  const __m256i shifted = _mm256_srlv_epi64(copied, _mm256_setr_epi64x(6, 6, 4, 4));
  return _mm256_and_si256(shifted, _mm256_set1_epi8(3));
}

template <>
inline __m256i load_codes<1>(const uint8_t* packed) {
  constexpr int kEach = 0x01010101, kEven = 0x02082080, kOdd = 0x01041040;
  const __m256i which =
      _mm256_setr_epi32(0, kEach, 2 * kEach, 3 * kEach, 0, kEach, 2 * kEach, 3 * kEach);
  const __m256i bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(read<int32_t>(packed)), which);
  const __m256i bit = _mm256_setr_epi32(kEven, kEven, kEven, kEven, kOdd, kOdd, kOdd, kOdd);
  return _mm256_min_epu8(_mm256_and_si256(bytes, bit), _mm256_set1_epi8(1));
}

// One byte of each of 16 entries, as a table for _mm256_shuffle_epi8.
template <class Entry>
__m256i byte_plane(Entry entry, int byte) {
  return __m256i(nibble_table([&](int code) { return uint32_t(entry(code)) >> 8 * byte; }));
}

// Looks up each of a float's four bytes with one shuffle, so the values are exact.
class Decoder {
 public:
  explicit Decoder(const float* codebook) {
    const auto bits = [&](int code) { return bit_cast<uint32_t>(codebook[code]); };
    for (int byte = 0; byte < 4; byte++) planes_[byte] = byte_plane(bits, byte);
  }

  template <int kBits>
  void decode(const uint8_t* packed, Vec (&values)[kVecs]) const {
    const __m256i codes = load_codes<kBits>(packed);
    __m256i b[4];
    for (int byte = 0; byte < 4; byte++) b[byte] = _mm256_shuffle_epi8(planes_[byte], codes);
    const __m256i low[2] = {_mm256_unpacklo_epi8(b[0], b[1]), _mm256_unpackhi_epi8(b[0], b[1])};
    const __m256i high[2] = {_mm256_unpacklo_epi8(b[2], b[3]), _mm256_unpackhi_epi8(b[2], b[3])};
    for (int half = 0; half < 2; half++) {
      values[2 * half] = _mm256_castsi256_ps(_mm256_unpacklo_epi16(low[half], high[half]));
      values[2 * half + 1] = _mm256_castsi256_ps(_mm256_unpackhi_epi16(low[half], high[half]));
    }
  }

 private:
  __m256i planes_[4];
};

// Looks codes up in 16-bit entries. Each lane gets two.
class WordDecoder {
 public:
  template <class Entry>
  explicit WordDecoder(Entry entry) : planes_{byte_plane(entry, 0), byte_plane(entry, 1)} {}

  // From the decoder's order to the first and the second value of each lane.
  static void split_pairs(Vec (&x)[2]) {
    const Vec first = _mm256_shuffle_ps(x[0], x[1], 0b10001000);
    x[1] = _mm256_shuffle_ps(x[0], x[1], 0b11011101), x[0] = first;
  }

  template <int kBits>
  void decode(const uint8_t* packed, Ints (&pairs)[2]) const {
    const __m256i codes = load_codes<kBits>(packed);
    const __m256i low = _mm256_shuffle_epi8(planes_[0], codes);
    const __m256i high = _mm256_shuffle_epi8(planes_[1], codes);
    pairs[0] = Ints(_mm256_unpacklo_epi8(low, high));
    pairs[1] = Ints(_mm256_unpackhi_epi8(low, high));
  }

 private:
  __m256i planes_[2];
};

}  // namespace
}  // namespace kbit

#include "byte_decoder.h"
#include "row_product.h"

#define KBIT_KERNELS avx2_kernels
#include "kernels.h"
