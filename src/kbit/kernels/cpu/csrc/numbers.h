// Read packed whole numbers, E4M3 floats, and a weight's scales and zeros however they are stored.
#pragma once

namespace kbit {
namespace {

// A run of fields of 2 to 8 bits, plus `lowest`. Nothing beyond the run is read.
template <int kBits>
struct WholeLevels {
  void operator()(const uint8_t* packed, Vec (&values)[kVecs]) const {
#pragma GCC unroll 8
    for (int v = 0; v < kVecs; v++)
      values[v] = __builtin_convertvector(fields(packed, v) + lowest, Vec);
  }

  [[gnu::always_inline]] static inline Ints fields(const uint8_t* packed, int v) {
    constexpr int kWindow = kLanes * kBits > 64 ? 16 : 8, kLast = 4 * kBits - kWindow;
    const int start = lesser(v * kLanes * kBits / 8, kLast);
    const Ints bit = (lane_numbers() + v * kLanes) * kBits - 8 * start;
    // Each lane gets the byte in which its field starts, and below it the next one.
    const Ints pairs =
        pick_bytes<kWindow>(packed + start, bit >> 3 << 8 | ((bit >> 3) + 1) % kWindow);
    return Ints(Bits(pairs) >> Bits(16 - kBits - (bit & 7))) & ((1 << kBits) - 1);
  }

  int lowest;
};

// Entries of a codebook of up to 4 bits, in the decoder's order.
template <int kBits>
struct TableLevels {
  explicit TableLevels(const Weight& weight) : decoder(Table(weight).values) {}
  void operator()(const uint8_t* packed, Vec (&values)[kVecs]) const {
    decoder.decode<kBits>(packed, values);
  }

  const Decoder decoder;
};

struct SignedLevels {
  void operator()(const uint8_t* packed, Vec (&values)[kVecs]) const {
    for (int v = 0; v < kVecs; v++)
      values[v] = load(reinterpret_cast<const int8_t*>(packed) + v * kLanes);
  }
};

// E4M3 over `kUnit`, with zero for NaN. Its bits fit a float16's, which is faster than a table.
struct Float8Levels {
  static constexpr float kUnit = 256;

  void operator()(const uint8_t* packed, Vec (&values)[kVecs]) const {
    using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
    using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
    for (int v = 0; v < kVecs; v += 2) {
      const Shorts wide = widen_bytes(read<Bytes>(packed + v * kLanes), Shorts{}) * 128;
      Half halves[2 * kLanes];
      write(halves, wide & int16_t(0xbf80) & ((wide & 0x3f80) != 0x3f80));
      values[v] = load(halves), values[v + 1] = load(halves + kLanes);
    }
  }

  static bool are_those_of(const float* codebook) {
    uint8_t codes[kRun];
    Ints differs = {};
    for (int first = 0; first < 256; first += kRun) {
      for (int i = 0; i < kRun; i++) codes[i] = first + i;
      Vec values[kVecs];
      Float8Levels{}(codes, values);
      for (int v = 0; v < kVecs; v++)
        differs |= values[v] * kUnit != load(codebook + first + v * kLanes);
    }
    return !largest_lane(Bits(differs));
  }
};

// Calls `body` with the width of fields as a constant.
template <class Body>
auto with_field_bits(int64_t bits, Body body) {
  return bits == 2   ? body(Constant<2>{})
         : bits == 3 ? body(Constant<3>{})
         : bits == 4 ? body(Constant<4>{})
         : bits == 5 ? body(Constant<5>{})
         : bits == 6 ? body(Constant<6>{})
                     : body(Constant<8>{});
}

template <class T>
float load_one(const void* from, int64_t at) {
  return widen(static_cast<const T*>(from)[at]);
}

// The scales of a weight, or its zeros.
struct Numbers {
  static Numbers scales_of(const Weight& w) {
    return {w, w.scale_encoding, w.scales, w.outer_scales};
  }
  static Numbers zeros_of(const Weight& w) { return {w, w.zero_encoding, w.zeros, w.outer_zeros}; }

  float operator[](int64_t block) const {
    const auto* bytes = static_cast<const uint8_t*>(stored);
    switch (how.kind) {
      case kPlainFloat16:
        return load_one<Half>(stored, block);
      case kPlainBFloat16:
        return load_one<BFloat>(stored, block);
      case kTwoLevel:
        return weight.scale_codebook[bytes[block]] * static_cast<const float*>(outer)[block >> 8] +
               *weight.scale_offset;
      case kPackedWhole: {
        const int64_t bit = block * how.bits;
        const int both = bytes[bit >> 3] << 8 | bytes[(bit + how.bits - 1) >> 3];
        const float whole =
            (both >> (16 - how.bits - (bit & 7)) & ((1 << how.bits) - 1)) + how.lowest;
        return outer ? whole * load_one<Half>(outer, block >> how.outer_shift) : whole;
      }
      case kTiled: {
        const int64_t at = block * weight.block_size;
        return tile_row(at / weight.width)[at % weight.width / kTile];
      }
      default:
        return static_cast<const float*>(stored)[block];
    }
  }

  const float* tile_row(int64_t row) const {
    return static_cast<const float*>(stored) + row / kTile * ceil_div(weight.width, kTile);
  }

  static constexpr int kTile = 128;
  const Weight& weight;
  const Encoding& how;
  const void *stored, *outer;
};

// What turns a block's levels into its values.
struct BlockMap {
  BlockMap(const Weight& weight, int64_t index)
      : scale(Numbers::scales_of(weight)[index]),
        zero(weight.zeros ? Numbers::zeros_of(weight)[index] : 0),
        offset_sign(weight.offset_sign) {}

  template <class V>
  V operator()(V levels) const {
    return offset_sign ? levels * scale + zero * offset_sign : (levels - zero) * scale;
  }

  float scale, zero, offset_sign;
};

}  // namespace
}  // namespace kbit
