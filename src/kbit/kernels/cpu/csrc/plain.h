// For the instruction sets that have no better way, over the Vec of the including file.
#pragma once

namespace kbit {
namespace {

// Multiplies runs by one row of x, in floats.
template <class Decoder>
class PlainRowProduct {
 public:
  explicit PlainRowProduct(const float* codebook) : decoder_(codebook) {}

  static void prepare(float*) {}

  template <int kBits>
  Vec add_run(const uint8_t* packed, const float* prepared, Vec sums) const {
    Vec values[kVecs];
    decoder_.template decode<kBits>(packed, values);
    for (int v = 0; v < kVecs; v++) sums = fma(values[v], load(prepared + v * kLanes), sums);
    return sums;
  }

  Vec finish(Vec sums) const { return sums; }

 private:
  Decoder decoder_;
};

// Looks bytes up in a table of 256 floats.
class PlainByteDecoder {
 public:
  explicit PlainByteDecoder(const float* codebook) : codebook_(codebook) {}

  void decode(const uint8_t* codes, Vec (&values)[4]) const {
    for (int v = 0; v < 4; v++) values[v] = look_up(codebook_, codes + v * kLanes);
  }

 private:
  const float* codebook_;
};

}  // namespace
}  // namespace kbit
