// One row of x by a weight of evenly spaced whole levels with row scales, in integers.
//
// No code is looked up or sorted: each lane keeps its four bytes of codes, and x is arranged to
// match, in 16 bits with a scale per lane. That is half the instructions of RowProduct.
#pragma once

namespace kbit {
namespace {

template <int kBits>
class LevelProduct {
 public:
  static constexpr int kFields = 16 / kBits;  // codes in a 16-bit word
  static constexpr int kChunk = 2 * kFields * kLanes;
  static constexpr int kStep = kBits == 1 ? 2 : 1;  // between levels

  struct Chunk {
    Ints pairs[kFields];
    Ints offset;  // the products with the lowest level
    Vec scale;
  };

  static bool suits(const LinearArgs& args) {
    const Weight& weight = args.weight;
    if (weight.block_size != args.in_features) return false;
    for (int code = 0; code < 1 << kBits; code++) {
      if (weight.codebook[code] != kLowest + code * kStep) return false;
    }
    return true;
  }

  // `x` is padded to whole chunks.
  static void prepare(const float* x, Chunk& chunk) {
    constexpr int kEach = 2 * kFields;
    Vec values[kEach], largest = splat(0x1p-100f);
    for (int i = 0; i < kEach; i++) {
      values[i] = generate<Vec>([&](int lane) { return x[lane * kEach + i]; });
      largest = max_magnitude(largest, values[i]);
    }
    const Vec inverse = 32767 / largest;
    const auto rounded = [&](int i) {
      return Ints(values[i] * inverse + kRounder) - bit_cast<int32_t>(kRounder);
    };
    chunk.offset = Ints{}, chunk.scale = largest * (1.0f / 32767);
    for (int field = 0; field < kFields; field++) {
      // A byte's first code is in its top bits, and a word's first byte in its low ones.
      const int first = field ^ (kFields / 2 - 1);
      const Ints low = rounded(first), high = rounded(first + kFields);
      chunk.pairs[field] = (low & 0xffff) | high * 0x10000;
      chunk.offset += (low + high) * kLowest;
    }
  }

  static Vec add_chunk(const uint8_t* packed, const Chunk& chunk, Vec sums) {
    Ints words, products = {};
    memcpy(&words, packed, sizeof words);
    for (int field = 0; field < kFields; field++) {
      const Ints codes = words >> field * kBits & ((1 << kBits) - 1) * 0x10001;
      products += multiply_pairs(codes, chunk.pairs[field]);
    }
    return fma(__builtin_convertvector(products * kStep + chunk.offset, Vec), chunk.scale, sums);
  }

 private:
  static constexpr int kLowest = -(1 << (kBits - 1));
};

}  // namespace
}  // namespace kbit
