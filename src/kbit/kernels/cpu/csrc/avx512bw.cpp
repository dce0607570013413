// The kernels for AVX-512 without VBMI: Skylake, Cascade Lake and Cooper Lake.
#include "avx512.h"

namespace kbit {
namespace {

// A shuffle brings the two bytes around a place, and a shift does the rest.
inline __m512i pick_bits(Ints places, __m512i words) {
  const Ints own_half = (lane_numbers() & 2) * 0x04040404;
  const Ints bytes = (places >> 3 & 0x00070007) * 0x0101 + 0x01000100 + own_half;
  return _mm512_srlv_epi16(_mm512_shuffle_epi8(words, __m512i(bytes)),
                           __m512i(places & 0x00070007));
}

inline void store_low_bytes(uint8_t* to, const Bits (&lanes)[4]) {
  for (int v = 0; v < 4; v++) write(to + v * kLanes, _mm512_cvtepi32_epi8(__m512i(lanes[v])));
}

// As in avx2.cpp, x gives its signs to the levels.
constexpr int kLevelBias = 0;

struct Factor {
  Factor() = default;
  explicit Factor(Ints bytes)
      : parts{Ints(_mm512_abs_epi8(__m512i(bytes))),
              Ints(_mm512_movm_epi8(_mm512_movepi8_mask(__m512i(bytes))))} {}
  Ints parts[2];
};

inline Ints add_products(Ints sums, Ints levels, const Factor& x) {
  const __m512i pairs = _mm512_maddubs_epi16(__m512i(x.parts[0]), __m512i(levels ^ x.parts[1]));
  sums += multiply_pairs(Ints(pairs), Ints{} + 0x10001);
  asm("" : "+v"(sums));
  return sums;
}

inline Ints add_pairs(Ints sums, Ints a, Ints b) { return sums + multiply_pairs(a, b); }

inline Ints look_up_nibbles(Ints table, Bits codes) {
  return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(codes & 0x0f0f0f0f)));
}

inline void pack_nibbles(uint8_t* to, const Ints (&positions)[kVecs], Ints order) {
  const __m256i bytes = _mm256_set_m128i(_mm512_cvtepi32_epi8(__m512i(positions[1])),
                                         _mm512_cvtepi32_epi8(__m512i(positions[0])));
  const __m256i codes = _mm256_shuffle_epi8(_mm512_castsi512_si256(__m512i(order)), bytes);
  write(to, _mm256_cvtepi16_epi8(_mm256_maddubs_epi16(codes, _mm256_set1_epi16(0x0110))));
}

// Looks bytes up in a table of 256 floats, as their two halves. A permutation chooses among 64.
class ByteDecoder {
 public:
  explicit ByteDecoder(const float* codebook) {
    for (int i = 0; i < 256; i += kLanes) {
      const Bits entries = Bits(load(codebook + i));
      for (int half = 0; half < 2; half++)
        write(planes_[half] + i, _mm512_cvtepi32_epi16(__m512i(entries >> 16 * half)));
    }
  }

  void decode(const uint8_t* bytes, Vec (&values)[4]) const {
    for (int v = 0; v < 4; v += 2) {
      // Unpacking stays within 128 bits, which this order makes up for.
      const __m512i codes = _mm512_cvtepu8_epi16(_mm256_permutevar8x32_epi32(
          read<__m256i>(bytes + v * kLanes), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
      const __mmask32 odd = _mm512_test_epi16_mask(codes, _mm512_set1_epi16(64));
      const __mmask32 upper = _mm512_test_epi16_mask(codes, _mm512_set1_epi16(128));
      const auto among_128 = [&](const uint16_t* from) {
        const auto part = [&](int i) { return read<__m512i>(from + 32 * i); };
        const __m512i even = _mm512_mask2_permutex2var_epi16(part(0), codes, ~odd, part(1));
        return _mm512_mask2_permutex2var_epi16(part(2), even, odd, part(3));
      };
      const auto among_256 = [&](const uint16_t* from) {
        return _mm512_mask_blend_epi16(upper, among_128(from), among_128(from + 128));
      };
      const __m512i low = among_256(planes_[0]), high = among_256(planes_[1]);
      values[v] = Vec(_mm512_unpacklo_epi16(low, high));
      values[v + 1] = Vec(_mm512_unpackhi_epi16(low, high));
    }
  }

 private:
  alignas(64) uint16_t planes_[2][256];
};

}  // namespace
}  // namespace kbit

#include "row_product.h"

#define KBIT_KERNELS avx512bw_kernels
#include "kernels.h"
