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

inline Ints look_up_nibbles(Ints table, Bits codes) {
  return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(codes & 0x0f0f0f0f)));
}

inline void pack_nibbles(uint8_t* to, const Ints (&positions)[kVecs], Ints order) {
  const __m256i bytes = _mm256_set_m128i(_mm512_cvtepi32_epi8(__m512i(positions[1])),
                                         _mm512_cvtepi32_epi8(__m512i(positions[0])));
  const __m256i codes = _mm256_shuffle_epi8(_mm512_castsi512_si256(__m512i(order)), bytes);
  write(to, _mm256_cvtepi16_epi8(_mm256_maddubs_epi16(codes, _mm256_set1_epi16(0x0110))));
}

}  // namespace
}  // namespace kbit

#include "byte_decoder.h"
#include "row_product.h"

#define KBIT_KERNELS avx512bw_kernels
#include "kernels.h"
