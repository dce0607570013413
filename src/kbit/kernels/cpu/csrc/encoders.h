// The search for a value's nearest code, over the Vec of the including file.
#pragma once

namespace kbit {
namespace {

// The entries `at` of a table of `kSize` floats, which is padded to a whole Vec.
template <int kSize>
Vec pick(const float* table, Ints at) {
#ifdef KBIT_NEON
  return permute_among<kSize>(table, at);
#elif KBIT_LANES < 8
  return generate<Vec>([&](int i) { return table[at[i]]; });
#else
  if (kSize <= kLanes) return permute(load(table), at);
  return at < kLanes ? permute(load(table), at) : permute(load(table + kLanes), at);
#endif
}

// A binary search over 15 boundaries. Each step has at most 8 candidates.
class Encoder {
 public:
  explicit Encoder(const float* boundaries) {
    for (int step = 0; step < 4; step++) {
      for (int i = 0; i < 1 << step; i++)
        steps_[step][i] = boundaries[(2 * i + 1) * (8 >> step) - 1];
    }
  }

  // How many boundaries each lane is above.
  Ints position(Vec v) const {
    Ints path = -(v > steps_[0][0]);
    for (int step = 1; step < 4; step++) path = path + path - (v > pick<8>(steps_[step], path));
    return path;
  }

 private:
  alignas(64) float steps_[4][16] = {};
};

// Finds 8-bit codes for the Vecs `values(i)` in one lookup each. formats/levels.py explains the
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
