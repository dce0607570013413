// The search for a value's nearest code, over the Vec of the including file.
#pragma once

namespace kbit {
namespace {

// A binary search over 15 boundaries. Each step's candidates fit in one register.
class Encoder {
 public:
  explicit Encoder(const float* boundaries) {
    for (int step = 0; step < 4; step++) {
      steps_[step] = generate<Vec>(
          [&](int i) { return i < 1 << step ? boundaries[(2 * i + 1) * (8 >> step) - 1] : 0; });
    }
  }

  // How many boundaries each lane is above.
  Ints position(Vec v) const {
    Ints path = {};
    for (int step = 0; step < 4; step++) path = path + path - (v > permute(steps_[step], path));
    return path;
  }

 private:
  Vec steps_[4];
};

// Finds 8-bit codes for the Vecs `values(i)` in one lookup each. formats/encoder.py explains the
// bucket table, whose entries are integers that only pass as floats.
template <int kShift, int kCount, class Values>
void encode_in_buckets(uint8_t* codes, const float* table, Values values) {
  // From memory a lane is a load away, where from a register it is two shuffles.
  alignas(64) uint32_t buckets[kCount];
  for (int i = 0; i < kCount; i += kLanes) write(buckets + i, Bits(values(i)) >> kShift);
  asm("" : "+m"(buckets));
  for (int first = 0; first < kCount; first += kLongRun) {
    Bits found[4];
#pragma GCC unroll 4
    for (int v = 0; v < 4; v++) {
      const int at = first + v * kLanes;
      const Bits entries = Bits(look_up(table, buckets + at));
      const Ints bits = Ints(values(at));
      found[v] = (entries + Bits(bits ^ bits >> 31)) >> kShift;
    }
    store_low_bytes(codes + first, found);
  }
}

}  // namespace
}  // namespace kbit
