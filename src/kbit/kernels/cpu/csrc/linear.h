// y = x @ weight.T + bias, over the Vec and decoders of the including file.
//
// x is widened to float32 and put in the decoder's order once, so the weights never need sorting.
#pragma once

#include "offsets.h"
#include "one_row.h"
#include "rounding.h"
#include "strips.h"
#if KBIT_LANES >= 8
#include "tiles.h"
#include "turned.h"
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

// With `kPlain`, a run has one scale. `levels(packed, values)` decodes one.
template <int kBits, bool kPlain, class X, class Levels>
bool multiply_by_runs(const LinearArgs& args, const X& x, Levels levels, float unit = 1) {
  const auto decode = [=](const uint8_t* packed, int64_t, int64_t, auto scale,
                          Vec(&values)[kVecs]) {
    levels(packed, values);
    for (int v = 0; v < kVecs; v++) {
      const float own = scale(kPlain || v < kVecs / 2 ? 0 : kRun / 2);
      values[v] *= kBits == 8 ? own * unit : own;
    }
  };
  return multiply_scaled<kBits, kRun>(args, x, decode);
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
    return x.fill([from, width = args.in_features, narrow = args.weight.bits <= 4](int64_t row,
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
  if (!weight.codebook) return multiply_by_runs<8, true>(args, x, SignedLevels{}, weight.unit);
  if (weight.bits == 8 && Float8Levels::are_those_of(weight.codebook))
    return multiply_by_runs<8, true>(args, x, Float8Levels{}, Float8Levels::kUnit);
  if (weight.bits == 8) return multiply_byte_codes(args, x);
  if (weight.bits > 4) {
    const int lowest = weight.codebook[0];
    return weight.bits == 5 ? multiply_by_runs<5, false>(args, x, WholeLevels<5>{lowest})
                            : multiply_by_runs<6, false>(args, x, WholeLevels<6>{lowest});
  }
  return with_bits(weight.bits, [&](auto bits) {
    constexpr int kBits = bits.value;
    const TableLevels<kBits> levels(weight);
    return RowScales::shift_for(args) > 4 ? multiply_by_runs<kBits, true>(args, x, levels)
                                          : multiply_by_runs<kBits, false>(args, x, levels);
  });
}

bool multiply(const LinearArgs& args) {
  if (args.weight.zeros) {
    return with_dtype(args.dtype, [&](auto element) {
      return multiply_with_offsets<decltype(element)>(args, multiply);
    });
  }
#ifdef KBIT_BFLOAT_PAIRS
  if (suits_pairs(args)) return multiply_in_pairs(args);
#endif
#if KBIT_LANES >= 8
  if (suits_turning(args)) return multiply_turned(args);
  if (suits_tiles(args)) {
    const Tiles<InFloats> x(args.rows, args.in_features);
    return fill(args, x) && multiply_rows(args, x);
  }
#endif
  const Panels<InFloats> x(args.rows, args.in_features);
  if (!fill(args, x)) return false;
  float* const flat = reinterpret_cast<float*>(x.inputs.data);
  return suits_one_row(args, flat) ? multiply_one_row(args, flat) : multiply_rows(args, x);
}

// The same with only the weight's rows from `begin` to `end`. The caller sees to y.
inline LinearArgs with_weight_rows(LinearArgs args, int64_t begin, int64_t end) {
  args.out_features = end - begin, args.first_row += begin;
  args.weight.codes += begin * args.in_features * args.weight.bits / 8;
  if (args.bias) args.bias = static_cast<const char*>(args.bias) + begin * size_of(args.dtype);
  return args;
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
