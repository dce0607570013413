// The kernels for AVX2 with FMA and F16C.
#include <immintrin.h>

#include "common.h"

namespace kbit {
namespace {

using Vec = __m256;

inline __m128i load_bytes(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
inline void store_bytes(void* to, __m128i bytes) {
  _mm_storeu_si128(static_cast<__m128i*>(to), bytes);
}

inline Vec splat(float value) { return _mm256_set1_ps(value); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec root(Vec v) { return _mm256_sqrt_ps(v); }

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
  const __m256i bits = _mm256_castps_si256(v);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
  const __m256i nan = _mm256_castps_si256(_mm256_cmp_ps(v, v, _CMP_UNORD_Q));
  const __m256i top = _mm256_srli_epi32(_mm256_or_si256(rounded, nan), 16);
  store_bytes(to, _mm_packus_epi32(_mm256_castsi256_si128(top), _mm256_extracti128_si256(top, 1)));
}

// The lanes are integers from 0 to 255.
inline void store_low_bytes(uint8_t* to, Vec lanes) {
  const __m256i bits = _mm256_castps_si256(lanes);
  const __m128i words =
      _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packus_epi16(words, words));
}

inline __m128 fold(Vec v) { return _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1); }

inline float sum(Vec v) {
  const __m128 four = fold(v), two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

// Adds each Vec's sum to one of four floats.
inline void add_sums(float* to, Vec a, Vec b, Vec c, Vec d) {
  const Vec halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  _mm_storeu_ps(to, _mm_loadu_ps(to) + fold(halves));
}

// As integers, magnitudes keep their order and a NaN is the largest.
inline Vec max_magnitude(Vec largest, Vec v) {
  const __m256i magnitude = _mm256_castps_si256(_mm256_andnot_ps(splat(-0.0f), v));
  return _mm256_castsi256_ps(_mm256_max_epi32(_mm256_castps_si256(largest), magnitude));
}
inline float max_magnitude(Vec v) {
  v = max_magnitude(v, _mm256_permute2f128_ps(v, v, 1));
  v = max_magnitude(v, _mm256_permute_ps(v, 0b01001110));
  return max_magnitude(v, _mm256_permute_ps(v, 0b10110001))[0];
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

template <class T>
T read(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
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
  uint8_t plane[16];
  for (int code = 0; code < 16; code++) plane[code] = uint32_t(entry(code)) >> 8 * byte;
  return _mm256_broadcastsi128_si256(load_bytes(plane));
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

// Multiplies runs by one row of x, in two thirds of the instructions that decoding to floats takes.
//
// The codebook is rounded to 16-bit integers, and so is x, with a float scale for every two values.
// Each factor is then off by at most 2^-16 of the largest value that shares its scale.
class RowProduct {
 public:
  explicit RowProduct(const float* codebook) {
    const Vec magnitudes =
        max_magnitude(max_magnitude(splat(0), load(codebook)), load(codebook + 8));
    const float largest = max_magnitude(magnitudes);
    const auto rounded = [&](int code) {
      return _mm_cvtss_si32(_mm_set_ss(codebook[code] / largest * kMax));
    };
    for (int byte = 0; byte < 2; byte++) planes_[byte] = byte_plane(rounded, byte);
    unit_ = largest / kMax;
  }

  // Turns each 16 floats of a run, in the decoder's order, into 8 pairs of integers and 8 scales.
  static void prepare(float* run) {
    for (float* x = run; x < run + kRun; x += 2 * kLanes) {
      const Vec first = _mm256_shuffle_ps(load(x), load(x + kLanes), 0b10001000);
      const Vec second = _mm256_shuffle_ps(load(x), load(x + kLanes), 0b11011101);
      const Vec largest = max_magnitude(max_magnitude(splat(0x1p-126f), first), second);
      const __m256i low = _mm256_cvtps_epi32(first / largest * kMax);
      const __m256i high = _mm256_slli_epi32(_mm256_cvtps_epi32(second / largest * kMax), 16);
      store(x, _mm256_castsi256_ps(_mm256_blend_epi16(low, high, 0b10101010)));
      store(x + kLanes, largest * (kHeadroom / kMax));
    }
  }

  template <int kBits>
  Vec add_run(const uint8_t* packed, const float* prepared, Vec sums) const {
    const __m256i codes = load_codes<kBits>(packed);
    const __m256i low = _mm256_shuffle_epi8(planes_[0], codes);
    const __m256i high = _mm256_shuffle_epi8(planes_[1], codes);
    const __m256i values[2] = {_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)};
    for (int half = 0; half < 2; half++) {
      const float* x = prepared + half * 2 * kLanes;
      const __m256i products = _mm256_madd_epi16(values[half], _mm256_castps_si256(load(x)));
      sums = fma(_mm256_cvtepi32_ps(products), load(x + kLanes), sums);
    }
    return sums;
  }

  float finish(Vec sums) const { return sum(sums) * (unit_ / kHeadroom); }

 private:
  static constexpr float kMax = 32767;
  static constexpr float kHeadroom = 0x1p-15f;  // keeps the sums at the size of the true ones
  __m256i planes_[2];
  float unit_;
};

// A binary search over the 15 boundaries. Each step's candidates fit in one register.
class Encoder {
 public:
  Encoder(const float* boundaries, const int32_t* order) {
    for (int step = 0; step < 4; step++) {
      float candidates[kLanes] = {};
      for (int i = 0; i < 1 << step; i++) candidates[i] = boundaries[(2 * i + 1) * (8 >> step) - 1];
      steps_[step] = load(candidates);
    }
    uint8_t codes[16];
    for (int i = 0; i < 16; i++) codes[i] = order[i];
    order_ = _mm256_broadcastsi128_si256(load_bytes(codes));
  }

  void encode(const Vec (&values)[kVecs], uint8_t* packed) const {
    __m256i found[kVecs];
    for (int v = 0; v < kVecs; v++) found[v] = position(values[v]);
    const __m256i mixed = _mm256_packus_epi16(_mm256_packus_epi32(found[0], found[1]),
                                              _mm256_packus_epi32(found[2], found[3]));
    const __m256i positions =
        _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    const __m256i pairs =
        _mm256_maddubs_epi16(_mm256_shuffle_epi8(order_, positions), _mm256_set1_epi16(0x0110));
    store_bytes(packed, _mm_packus_epi16(_mm256_castsi256_si128(pairs),
                                         _mm256_extracti128_si256(pairs, 1)));
  }

  // The nearest of 16 ascending values.
  Vec round(Vec v, const float* values) const {
    const __m256i at = position(v);
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(values), at),
                            _mm256_permutevar8x32_ps(load(values + 8), at),
                            Vec(_mm256_slli_epi32(at, 28)));
  }

 private:
  __m256i position(Vec v) const {
    __m256i path = _mm256_setzero_si256();
    for (int step = 0; step < 4; step++) {
      const Vec boundary = _mm256_permutevar8x32_ps(steps_[step], path);
      const __m256i above = _mm256_castps_si256(_mm256_cmp_ps(v, boundary, _CMP_GT_OQ));
      path = _mm256_sub_epi32(_mm256_add_epi32(path, path), above);
    }
    return path;
  }

  Vec steps_[4];
  __m256i order_;
};

}  // namespace
}  // namespace kbit

#include "codec.h"
#include "int8.h"
#include "linear.h"
#include "rounding.h"
#include "search.h"
#include "update.h"

const kbit::Kernels kbit::avx2_kernels = {quantize,    dequantize,    linear,      quantize_rows,
                                          int8_matmul, round_to_grid, best_scales, update};
