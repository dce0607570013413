// The kernels for AVX-512 with VBMI and VNNI: Ice Lake, Zen 4 and later.
#include "avx512.h"

namespace kbit {
namespace {

inline __m512i pick_bits(Ints places, __m512i words) {
  return _mm512_multishift_epi64_epi8(__m512i(places), words);
}

inline void store_low_bytes(uint8_t* to, const Bits (&lanes)[4]) {
  const auto every_fourth =
      __m512i(generate<Bits>([](int i) { return 0x0c080400u + i % 8 * 0x10101010u; }));
  const auto pair = [&](int i) {
    return _mm512_permutex2var_epi8(__m512i(lanes[i]), every_fourth, __m512i(lanes[i + 1]));
  };
  write(to, _mm512_mask_blend_epi32(0xff00, pair(0), pair(2)));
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

inline Ints add_pairs(Ints sums, Ints a, Ints b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}

// The table has a copy in every 16 bytes, so the bits above a code do not matter.
inline Ints look_up_nibbles(Ints table, Bits codes) {
  return Ints(_mm512_permutexvar_epi8(__m512i(codes), __m512i(table)));
}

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
