// The kernels for any processor, in the compiler's generic vectors.
#include "common.h"

namespace kbit {
namespace {

using Vec = float __attribute__((vector_size(4 * kLanes)));

inline float widen(float value) { return value; }
inline float widen(int8_t value) { return value; }
inline float widen(BFloat value) { return bit_cast<float>(uint32_t{value.bits} << 16); }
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

inline void store_low_bytes(uint8_t* to, Vec lanes) {
  for (int i = 0; i < kLanes; i++) to[i] = bit_cast<uint32_t>(lanes[i]);
}

inline Vec splat(float x) { return Vec{x, x, x, x, x, x, x, x}; }
inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
inline Vec root(Vec v) {
  for (int i = 0; i < kLanes; i++) v[i] = __builtin_sqrtf(v[i]);
  return v;
}
inline Ints multiply_pairs(Ints a, Ints b) {
  for (int i = 0; i < kLanes; i++)
    a[i] = int16_t(a[i]) * int16_t(b[i]) + (a[i] >> 16) * (b[i] >> 16);
  return a;
}
inline Vec in_register(Vec v) { return v; }
inline Vec to_decoder_order(Vec v) { return v; }
inline Vec from_decoder_order(Vec v) { return v; }

inline float sum(Vec v) { return v[0] + v[1] + v[2] + v[3] + v[4] + v[5] + v[6] + v[7]; }

inline void add_sums(float* to, Vec a, Vec b, Vec c, Vec d) {
  to[0] += sum(a), to[1] += sum(b), to[2] += sum(c), to[3] += sum(d);
}

// As integers, magnitudes keep their order and a NaN is the largest.
inline float max_magnitude(float largest, float value) {
  value = __builtin_fabsf(value);
  return bit_cast<int32_t>(value) > bit_cast<int32_t>(largest) ? value : largest;
}
inline Vec max_magnitude(Vec largest, Vec v) {
  for (int i = 0; i < kLanes; i++) largest[i] = max_magnitude(largest[i], v[i]);
  return largest;
}
inline float max_magnitude(Vec v) {
  float largest = 0;
  for (int i = 0; i < kLanes; i++) largest = max_magnitude(largest, v[i]);
  return largest;
}

class Decoder {
 public:
  explicit Decoder(const float* codebook) { memcpy(codebook_, codebook, sizeof codebook_); }

  template <int kBits>
  void decode(const uint8_t* packed, Vec (&values)[kVecs]) const {
    for (int v = 0; v < kVecs; v++) {
      uint32_t word = 0;
      for (int i = 0; i < kBits; i++) word = word << 8 | packed[v * kBits + i];
      const auto at = [&](int i) {
        return codebook_[word >> (7 - i) * kBits & ((1 << kBits) - 1)];
      };
      values[v] = Vec{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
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

  float finish(Vec sums) const { return sum(sums); }

 private:
  Decoder decoder_;
};

class Encoder {
 public:
  Encoder(const float* boundaries, const int32_t* order) : boundaries_(boundaries), order_(order) {}

  void encode(const Vec (&values)[kVecs], uint8_t* packed) const {
    for (int i = 0; i < kRun; i += 2) {
      const Vec& v = values[i / kLanes];
      packed[i / 2] = order_[position(v[i % kLanes])] << 4 | order_[position(v[i % kLanes + 1])];
    }
  }

  Vec round(Vec v, const float* values) const {
    for (int i = 0; i < kLanes; i++) v[i] = values[position(v[i])];
    return v;
  }

 private:
  int position(float value) const {
    int at = 0;
    for (int step = 8; step; step /= 2) at += step * (value > boundaries_[at + step - 1]);
    return at;
  }

  const float* boundaries_;
  const int32_t* order_;
};

}  // namespace
}  // namespace kbit

#include "codec.h"
#include "int8.h"
#include "linear.h"
#include "rounding.h"
#include "search.h"
#include "update.h"

const kbit::Kernels kbit::portable_kernels = {
    quantize, dequantize, linear, quantize_rows, int8_matmul, round_to_grid, best_scales, update};
