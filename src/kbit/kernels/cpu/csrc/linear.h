// y = x @ weight.T + bias, over the Vec and decoders of the including file.
//
// x is widened to float32 and put in the decoder's order once, so the weights never need sorting.
#pragma once

#include "matmul.h"
#include "one_row.h"
#include "rounding.h"

namespace kbit {
namespace {

constexpr int kPanel = 1024;  // columns decoded at a time: a strip's 16 kB stay in L1
constexpr int kBand = 66;     // rows of x per pass over the weight: their 264 kB panel stays in L2
constexpr int kStrips = 32;   // strips that reuse one panel of x

// x is padded with zeros to whole runs, and so a row's last run may go on into the next row.
inline int64_t padded_width(const LinearArgs& args) {
  return ceil_div(args.in_features, kRun) * kRun;
}

// Where rows of x have their panel. The rows of one panel are adjacent, and are read in sequence.
inline int64_t panel_offset(const LinearArgs& args, int64_t row, int64_t column) {
  return column * args.rows + row * lesser(kPanel, padded_width(args) - column);
}

template <class T>
void widen_rows(const LinearArgs& args, float* wide, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; row++) {
    const T* x = static_cast<const T*>(args.x) + row * args.in_features;
    for (int64_t column = 0; column < args.in_features; column += kPanel) {
      float* panel = wide + panel_offset(args, row, column);
      for (int64_t k = 0; k < lesser(kPanel, padded_width(args) - column); k += kLanes) {
        const Vec values = load_first(x + column + k, args.in_features - column - k);
        store(panel + k, args.weight.bits < 8 ? to_decoder_order(values) : values);
      }
    }
  }
}

// Where a weight row's panel is. Rows past the last one repeat it.
struct PanelRow {
  int64_t first;  // value
  const float* scales;
  int64_t shift;  // from a column of the panel to its scale
};

// Calls `decode(row, k, values)` for each `kCount` Vecs of a strip's panel, and stores them with
// the rows interleaved.
template <int kCount, class Decode>
void fill_strip(const PanelRow (&rows)[kStrip], int64_t width, float* strip, Decode decode) {
  for (int r = 0; r < kStrip; r++) {
    const PanelRow row = rows[r];
#pragma GCC unroll 2
    for (int64_t k = 0; k < width; k += kCount * kLanes) {
      Vec values[kCount];
      decode(row, k, values);
      for (int v = 0; v < kCount; v++)
        store(strip + (k + v * kLanes) * kStrip + r * kLanes, values[v]);
    }
  }
}

template <int kBits>
void decode_strip(const LinearArgs args, const Decoder decoder, const PanelRow (&rows)[kStrip],
                  int64_t width, float* strip) {
  const Weight& weight = args.weight;
  const int64_t count = args.out_features * args.in_features;
  const bool plain = !weight.zeros && rows[0].shift > 4 && rows[kStrip - 1].first + width <= count;
  if (plain) {
    return fill_strip<kVecs>(rows, width, strip, [&](PanelRow row, int64_t k, Vec(&values)[kVecs]) {
      const uint8_t* packed = weight.codes + (row.first >> 3) * kBits + (k >> 3) * kBits;
      decoder.decode<kBits>(packed, values);
      for (Vec& v : values) v *= row.scales[k >> row.shift];
    });
  }
  fill_strip<kVecs>(rows, width, strip, [&](PanelRow row, int64_t k, Vec(&values)[kVecs]) {
    const Run<kBits> run(weight, row.first + k, count);
    decoder.decode<kBits>(run.packed, values);
    const float zero = weight.zeros ? weight.zeros[block_of(weight, row.first + k)] : 0;
    for (int v = 0; v < kVecs; v++) {
      values[v] = (values[v] - zero) * row.scales[(k + v * kLanes) >> row.shift];
    }
  });
}

template <class Decode>
void decode_byte_strip(const LinearArgs args, Decode decode, const PanelRow (&rows)[kStrip],
                       int64_t width, float* strip) {
  const Weight& weight = args.weight;
  const int64_t count = args.out_features * args.in_features;
  const float unit = weight.unit;
  fill_strip<4>(rows, width, strip, [&](PanelRow row, int64_t k, Vec(&values)[4]) {
    const Run<8, kLongRun> run(weight, row.first + k, count);
    decode(run.packed, values);
    if (weight.zeros) {
      for (Vec& v : values) v -= weight.zeros[block_of(weight, row.first)];
    }
    for (int v = 0; v < 4; v++) values[v] *= row.scales[(k + v / kVecs * kRun) >> row.shift] * unit;
  });
}

// The sums take three quarters of the registers, and the operands the rest.
template <int kRows>
void dot_strip(const float* strip, const float* x, int64_t width, float (*sums)[kStrips * kStrip],
               int64_t at) {
  Vec total[kRows][kStrip];
  for (int m = 0; m < kRows; m++) {
    for (int r = 0; r < kStrip; r++) total[m][r] = splat(0);
  }
  for (int64_t k = 0; k < width; k += kLanes) {
    Vec inputs[kRows];
    for (int m = 0; m < kRows; m++) inputs[m] = load(x + m * width + k);
    for (int r = 0; r < kStrip; r++) {
      const Vec values = in_register(load(strip + k * kStrip + r * kLanes));
      for (int m = 0; m < kRows; m++) total[m][r] = fma(values, inputs[m], total[m][r]);
    }
  }
  for (int m = 0; m < kRows; m++) {
    add_sums(sums[m] + at, total[m][0], total[m][1], total[m][2], total[m][3]);
  }
}

// `decode(rows, width, strip)` fills a strip.
template <class Decode>
bool multiply_rows(const LinearArgs& args, const float* wide, int64_t begin, int64_t end,
                   Decode decode) {
  const RowScales row_scales(args, lesser(kStrips * kStrip, end - begin));
  if (!row_scales.ready()) return false;
  alignas(64) float strip[kStrip * kPanel], sums[kBand][kStrips * kStrip];
  for (int64_t band = 0; band < args.rows; band += kBand) {
    const int64_t rows = lesser(kBand, args.rows - band);
    for (int64_t first = begin; first < end; first += kStrips * kStrip) {
      const int64_t count = lesser(kStrips * kStrip, end - first);
      const float* scales = row_scales.of_rows(first, count);
      memset(sums, 0, rows * sizeof sums[0]);
      const uint8_t* next =
          args.weight.codes + (first + count) * args.in_features / 8 * args.weight.bits;
      for (int64_t column = 0; column < args.in_features; column += kPanel) {
        const int64_t width = lesser(kPanel, padded_width(args) - column);
        const float* x = wide + panel_offset(args, band, column);
        for (int64_t at = 0; at < count; at += kStrip) {
          PanelRow sources[kStrip];
          for (int r = 0; r < kStrip; r++) {
            const int64_t row = lesser(at + r, count - 1), shift = row_scales.shift;
            sources[r] = {(first + row) * args.in_features + column,
                          scales + row * row_scales.stride + (column >> shift), shift};
          }
          decode(sources, width, strip);
          next = prefetch(next, kStrip * width / 8 * args.weight.bits);
          in_groups_of<kRegisters * 3 / 4 / kStrip>(rows, [&](int64_t m, auto size) {
            dot_strip<size.value>(strip, x + m * width, width, sums + m, at);
          });
        }
      }
      for (int64_t m = 0; m < rows; m++) finish(args, sums[m], band + m, first, count);
    }
  }
  return true;
}

bool multiply_rows(const LinearArgs& args, const float* wide, int64_t begin, int64_t end) {
  if (args.weight.bits == 8) {
    return with_byte_decoder(args.weight, [&](auto decode) {
      return multiply_rows(args, wide, begin, end,
                           [&](auto&... rest) { decode_byte_strip(args, decode, rest...); });
    });
  }
  const Decoder decoder(Table(args.weight).values);
  return multiply_rows(args, wide, begin, end, [&](auto&... rest) {
    with_bits(args.weight.bits,
              [&](auto bits) { decode_strip<bits.value>(args, decoder, rest...); });
  });
}

template <class T>
bool multiply(const LinearArgs& args) {
  const Buffer<float> wide(args.rows * padded_width(args));
  const auto widen = [&](int64_t begin, int64_t end) {
    widen_rows<T>(args, wide.data, begin, end);
  };
  if (!wide.data || !parallel_for(args.rows, args.in_features, widen)) return false;
  if (suits_one_row(args, wide.data)) return multiply_one_row(args, wide.data);
  return parallel_for(
      args.out_features, args.rows * args.in_features,
      [&](int64_t begin, int64_t end) { return multiply_rows(args, wide.data, begin, end); });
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
  return with_dtype(args->dtype, [&](auto element) { return multiply<decltype(element)>(*args); });
}

}  // namespace
}  // namespace kbit
