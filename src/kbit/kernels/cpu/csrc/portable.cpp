// The kernels for any processor, in the compiler's generic vectors.
// They are of 128 bits, as in NEON and SSE2: GCC compares wider ones a lane at a time.
#define KBIT_LANES 4

#include "common.h"

namespace kbit {
namespace {

constexpr int kRegisters = 16;

using Words = int16_t __attribute__((vector_size(sizeof(Ints))));

inline float widen(float value) { return value; }
inline float widen(int8_t value) { return value; }
inline float widen(Half value) {
  const uint32_t sign = uint32_t{value.bits} >> 15 << 31, rest = (value.bits & 0x7fff) << 13;
  if (rest >= 0x7c00 << 13) return bit_cast<float>(sign | 0x7f800000 | rest);
  return bit_cast<float>(sign | rest) * 0x1p112f;  // moves the exponent to float32's bias
}

// Drops the `count` low bits, rounding to the nearest and a tie to even.
inline uint32_t round_off(uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

inline void narrow(float* to, float value) { *to = value; }
inline void narrow(BFloat* to, float value) {
  to->bits = value != value ? 0x7fc0 : round_off(bit_cast<uint32_t>(value), 16);
}
inline void narrow(Half* to, float value) {
  const float magnitude = __builtin_fabsf(value);
  uint32_t bits;
  if (!(magnitude < 65520)) {
    bits = value != value ? 0x7e00 : 0x7c00;
  } else if (magnitude < 0x1p-14f) {
    bits = bit_cast<uint32_t>(magnitude + 0.5f) & 0x7ff;  // floats near 0.5 step as subnormals do
  } else {
    bits = round_off(bit_cast<uint32_t>(magnitude) - (112u << 23), 13);
  }
  to->bits = bits | bit_cast<uint32_t>(value) >> 31 << 15;
}

template <class T>
Vec load(const T* from) {
  Vec v;
  for (int i = 0; i < kLanes; i++) v[i] = widen(from[i]);
  return v;
}

template <class T>
void store(T* to, Vec v) {
  for (int i = 0; i < kLanes; i++) narrow(to + i, v[i]);
}

inline void store_low_bytes(uint8_t* to, const Bits (&lanes)[4]) {
  for (int i = 0; i < kLongRun; i++) to[i] = lanes[i / kLanes][i % kLanes];
}

template <class Index>
Vec look_up(const float* table, const Index* at) {
  return generate<Vec>([&](int i) { return table[at[i]]; });
}
template <int kCount>
Ints pick_bytes(const uint8_t* from, Ints which) {
  return generate<Ints>([&](int i) { return from[which[i] >> 8] << 8 | from[which[i] & 255]; });
}
template <class Bytes, class Shorts>
Shorts widen_bytes(Bytes bytes, Shorts) {
  return __builtin_convertvector(bytes, Shorts);
}
inline Vec permute(Vec v, Ints from) {
  return generate<Vec>([&](int i) { return v[from[i]]; });
}
inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
inline Vec root(Vec v) {
  for (int i = 0; i < kLanes; i++) v[i] = __builtin_sqrtf(v[i]);
  return v;
}
inline Ints multiply_pairs(Ints a, Ints b) {
#ifdef __SSE2__
  return __builtin_ia32_pmaddwd128(Words(a), Words(b));
#else
  const auto low = [](Ints pairs) { return Ints(Bits(pairs) << 16) >> 16; };
  return low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}
inline Vec in_register(Vec v) { return v; }
inline Vec to_decoder_order(Vec v) { return v; }
inline Vec from_decoder_order(Vec v) { return v; }

template <class V>
auto sum(V v) {
  return (v[0] + v[1]) + (v[2] + v[3]);
}

template <class T, class V>
void add_sums(T* to, V a, V b, V c, V d) {
  to[0] += sum(a), to[1] += sum(b), to[2] += sum(c), to[3] += sum(d);
}

inline uint32_t largest_lane(Bits lanes) {
  uint32_t largest = 0;
  for (int i = 0; i < kLanes; i++) largest = lanes[i] > largest ? lanes[i] : largest;
  return largest;
}

constexpr int kLevelBias = 0;

struct Factor {
  Factor() = default;
  explicit Factor(Ints bytes)
      : parts{Ints(Words(Bits(bytes) << 8) >> 8), Ints(Words(bytes) >> 8)} {}
  Ints parts[2];
};

inline Ints add_products(Ints sums, Ints levels, const Factor& x) {
  const Factor w(levels);
  return sums + multiply_pairs(w.parts[0], x.parts[0]) + multiply_pairs(w.parts[1], x.parts[1]);
}

inline void pack_nibbles(uint8_t* to, const Ints (&positions)[kVecs], Ints order) {
  uint8_t codes[sizeof order];
  write(codes, order);
  const auto code = [&](int i) { return codes[positions[i / kLanes][i % kLanes]]; };
  for (int i = 0; i < kRun; i += 2) to[i / 2] = code(i) << 4 | code(i + 1);
}

class Decoder {
 public:
  explicit Decoder(const float* codebook) { memcpy(codebook_, codebook, sizeof codebook_); }

  template <int kBits>
  void decode(const uint8_t* packed, Vec (&values)[kVecs]) const {
#pragma GCC unroll 8
    for (int v = 0; v < kVecs; v++) {
      uint32_t word = 0;  // of the eight codes that this Vec is a half of
      for (int i = 0; i < kBits; i++) word = word << 8 | packed[v / 2 * kBits + i];
      values[v] = generate<Vec>([&](int i) {
        return codebook_[word >> (7 - v % 2 * 4 - i) * kBits & ((1 << kBits) - 1)];
      });
    }
  }

 private:
  float codebook_[16];
};

class RowProduct {
 public:
  explicit RowProduct(const float* codebook) : decoder_(codebook) {}

  static void prepare(float*) {}

  template <int kBits>
  Vec add_run(const uint8_t* packed, const float* prepared, Vec sums) const {
    Vec values[kVecs];
    decoder_.decode<kBits>(packed, values);
    for (int v = 0; v < kVecs; v++) sums += values[v] * load(prepared + v * kLanes);
    return sums;
  }

  Vec finish(Vec sums) const { return sums; }

 private:
  Decoder decoder_;
};

}  // namespace
}  // namespace kbit

#include "byte_decoder.h"

#define KBIT_KERNELS portable_kernels
#include "kernels.h"
