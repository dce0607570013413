// One row of x by a whole register of 4-bit codes, over the add_pairs and WordDecoder of AVX-512.
//
// As in levels.h no code is sorted: a lane keeps its four bytes, and x is arranged to match. That
// is three quarters of the instructions of RowProduct, whose rounding of the codebook it shares.
#pragma once

namespace kbit {
namespace {

class NibbleProduct : public RowProduct {
 public:
  static constexpr int kChunk = 8 * kLanes;

  struct Chunk {
    Ints pairs[4];  // for each four bits of a 16-bit word, the two values that they meet in a lane
    Vec scales[2];
  };

  using RowProduct::RowProduct;

  // Four values share a scale, which is as fine as it can be without their products overflowing.
  static void prepare(const float* x, Chunk& chunk) {
    Vec columns[8];
    for (int i = 0; i < 8; i++) columns[i] = load(x + i * kLanes);
    unzip(columns), unzip(columns), unzip(columns);
    for (int first = 0; first < 4; first += 2) {
      Vec largest = splat(0x1p-90f), mean = splat(0);  // a subnormal scale would be slow
      for (int i = 0; i < 4; i++) {
        const Vec size = max_magnitude(splat(0), columns[first + i % 2 + i / 2 * 4]);
        largest = max_magnitude(largest, size), mean += size * 0.25f;
      }
      // The rounded sizes add up to at most 2 * kMax + 2. Halves of that never become infinite.
      const Vec half = max_magnitude(largest * 0.5f, mean), inverse = kMax / 2 / half;
      const auto rounded = [&](int i) { return Bits(columns[i] * inverse + kRounder); };
      for (int i = first; i < first + 2; i++)  // a byte's first code is in its top bits
        chunk.pairs[i ^ 1] = Ints((rounded(i) & 0xffff) | rounded(i + 4) << 16);
      chunk.scales[first / 2] = half * (2 * kHeadroom / kMax);
    }
  }

  Vec times(const uint8_t* packed, const Chunk& chunk) const {
    const Bits codes = Bits(in_register(read<Vec>(packed)));
    const auto levels = [&](int i) { return decoder_.look_up(codes >> 4 * i); };
    const auto four = [&](int i) {
      const Ints two = multiply_pairs(levels(i), chunk.pairs[i]);
      return __builtin_convertvector(add_pairs(two, levels(i + 1), chunk.pairs[i + 1]), Vec);
    };
    return fma(four(0), chunk.scales[0], four(2) * chunk.scales[1]);
  }

 private:
  // The even values come first, and then the odd ones.
  static void unzip(Vec (&all)[8]) {
    const auto even = __m512i(lane_numbers() * 2), odd = __m512i(lane_numbers() * 2 + 1);
    Vec parted[8];
    for (int i = 0; i < 4; i++) {
      parted[i] = _mm512_permutex2var_ps(all[2 * i], even, all[2 * i + 1]);
      parted[i + 4] = _mm512_permutex2var_ps(all[2 * i], odd, all[2 * i + 1]);
    }
    for (int i = 0; i < 8; i++) all[i] = parted[i];
  }
};

}  // namespace
}  // namespace kbit
