// Multiplies runs by one row of x in 16-bit integers, over the WordDecoder of the including file.
#pragma once

namespace kbit {
namespace {

// It takes two thirds of the instructions that decoding to floats does.
//
// The codebook is rounded to 16-bit integers, and so is x, with a float scale for every two values.
// Each factor is then off by at most 2^-16 of the largest value that shares its scale.
class RowProduct {
 public:
  explicit RowProduct(const float* codebook) : RowProduct(codebook, largest_of(codebook)) {}

  // Turns each two Vecs of a run, in the decoder's order, into pairs of integers and their scales.
  static void prepare(float* run) {
    for (float* x = run; x < run + kRun; x += 2 * kLanes) {
      Vec halves[2] = {load(x), load(x + kLanes)};
      WordDecoder::split_pairs(halves);
      const Vec largest = max_magnitude(max_magnitude(splat(0x1p-126f), halves[0]), halves[1]);
      const auto rounded = [&](Vec v) { return Bits(v / largest * kMax + kRounder); };
      store(x, Vec((rounded(halves[0]) & 0xffff) | rounded(halves[1]) << 16));
      store(x + kLanes, largest * (kHeadroom / kMax));
    }
  }

  template <int kBits>
  Vec add_run(const uint8_t* packed, const float* prepared, Vec sums) const {
    Ints pairs[kVecs / 2];
    decoder_.decode<kBits>(packed, pairs);
    for (int i = 0; i < kVecs / 2; i++) {
      const float* x = prepared + i * 2 * kLanes;
      const Ints products = multiply_pairs(pairs[i], Ints(load(x)));
      sums = fma(__builtin_convertvector(products, Vec), load(x + kLanes), sums);
    }
    return sums;
  }

  Vec finish(Vec sums) const { return sums * (unit_ / kHeadroom); }

 protected:
  RowProduct(const float* codebook, float largest)
      : decoder_([=](int code) {
          return bit_cast<uint32_t>(codebook[code] / largest * kMax + kRounder);
        }),
        unit_(largest / kMax) {}

  static float largest_of(const float* codebook) {
    const Vec both =
        max_magnitude(max_magnitude(splat(0), load(codebook)), load(codebook + 16 - kLanes));
    return bit_cast<float>(largest_lane(Bits(both)));
  }

  static constexpr float kMax = 32767;
  static constexpr float kHeadroom = 0x1p-15f;  // keeps the sums at the size of the true ones
  WordDecoder decoder_;
  float unit_;
};

}  // namespace
}  // namespace kbit
