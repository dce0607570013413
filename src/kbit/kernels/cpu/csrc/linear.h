// y = x @ weight.T + bias, over the Vec and decoders of the including file.
//
// x is widened to float32 and put in the decoder's order once, so the weights never need sorting.
#pragma once

#include "one_row.h"
#include "rounding.h"
#include "strips.h"
#if KBIT_LANES >= 8
#include "tiles.h"
#endif
#ifdef KBIT_BFLOAT_PAIRS
#include "bfloat.h"
#endif

namespace kbit {
namespace {

struct InFloats {
  using Input = Vec;
  using Sums = Vec;
  // The sums take three quarters of the registers, and the operands the rest.
  static constexpr int kColumns = kLanes, kRows = kRegisters * 3 / 4 / kStrip;
  static Vec add(Vec sums, Vec weights, Vec x) { return fma(weights, x, sums); }
};

// With `kPlain`, a run has one scale and no zero point.
template <int kBits, bool kPlain, class X>
bool multiply_narrow_codes(const LinearArgs& args, const X& x) {
  const auto decode = [decoder = Decoder(Table(args.weight).values), &args](
                          const uint8_t* packed, int64_t row, int64_t column, auto scale,
                          Vec(&values)[kVecs]) {
    decoder.decode<kBits>(packed, values);
    if (!kPlain && args.weight.zeros) {
      const int64_t at = (args.first_row + row) * args.in_features + column;
      for (Vec& v : values) v -= args.weight.zeros[block_of(args.weight, at)];
    }
    for (int v = 0; v < kVecs; v++) values[v] *= scale(kPlain || v < kVecs / 2 ? 0 : kRun / 2);
  };
  return multiply_scaled<kBits, kRun>(args, x, decode);
}

// These have a scale per row.
template <bool kZeros, class X>
bool multiply_signed_bytes(const LinearArgs& args, const X& x) {
  const float unit = args.weight.unit;
  const float* const zeros = kZeros ? args.weight.zeros + args.first_row : nullptr;
  const auto decode = [=](const uint8_t* packed, int64_t row, int64_t, auto scale,
                          Vec(&values)[kVecs]) {
    for (int v = 0; v < kVecs; v++) {
      const Vec levels = load(reinterpret_cast<const int8_t*>(packed) + v * kLanes);
      values[v] = (kZeros ? levels - zeros[row] : levels) * (scale(0) * unit);
    }
  };
  return multiply_scaled<8, kRun>(args, x, decode);
}

template <class X>
bool multiply_byte_codes(const LinearArgs& args, const X& x) {
  const ByteDecoder decoder(args.weight.codebook);
  const auto decode = [&](const uint8_t* packed, int64_t, int64_t, auto scale, Vec(&values)[4]) {
    decoder.decode(packed, values);
    for (int v = 0; v < 4; v++) values[v] *= scale(v / kVecs * kRun);
  };
  return multiply_scaled<8, kLongRun>(args, x, decode);
}

// `x` is Panels or Tiles.
template <class X>
bool fill(const LinearArgs& args, const X& x) {
  return with_dtype(args.dtype, [&](auto element) {
    const auto* from = static_cast<const decltype(element)*>(args.x);
    return x.fill([from, width = args.in_features, narrow = args.weight.bits < 8](int64_t row,
                                                                                  int64_t column) {
      const Vec values =
          column < width ? load_first(from + row * width + column, width - column) : splat(0);
      return narrow ? to_decoder_order(values) : values;
    });
  });
}

template <class X>
bool multiply_rows(const LinearArgs& args, const X& x) {
  const Weight& weight = args.weight;
  if (!weight.codebook)
    return weight.zeros ? multiply_signed_bytes<true>(args, x)
                        : multiply_signed_bytes<false>(args, x);
  if (weight.bits == 8) return multiply_byte_codes(args, x);
  return with_bits(weight.bits, [&](auto bits) {
    return !weight.zeros && RowScales::shift_for(args) > 4
               ? multiply_narrow_codes<bits.value, true>(args, x)
               : multiply_narrow_codes<bits.value, false>(args, x);
  });
}

bool multiply(const LinearArgs& args) {
#ifdef KBIT_BFLOAT_PAIRS
  if (suits_pairs(args)) return multiply_in_pairs(args);
#endif
#if KBIT_LANES >= 8
  if (suits_tiles(args)) {
    const Tiles x(args.rows, args.in_features);
    return fill(args, x) && multiply_rows(args, x);
  }
#endif
  const Panels<InFloats> x(args.rows, args.in_features);
  if (!fill(args, x)) return false;
  float* const flat = reinterpret_cast<float*>(x.inputs.data);
  return suits_one_row(args, flat) ? multiply_one_row(args, flat) : multiply_rows(args, x);
}

bool linear(const LinearArgs* args) {
  if (args->input_grid.scale) {
    const int64_t width = args->in_features, count = args->rows * width;
    const Buffer<float> rounded(count);
    const RoundingArgs how = {args->x,     rounded.data,    {}, {}, {}, {}, count, width, width,
                              args->dtype, args->input_grid};
    LinearArgs rest = *args;
    rest.x = rounded.data, rest.input_grid = {};
    return rounded.data && round_to_grid(&how) && linear(&rest);
  }
  return multiply(*args);
}

}  // namespace
}  // namespace kbit
