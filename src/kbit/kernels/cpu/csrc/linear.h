// y = x @ weight.T + bias, over the Vec, Decoder and RowProduct of the including file.
//
// x is widened to float32 and put in the decoder's order once, so the weights never need sorting.
#pragma once

#include "codec.h"
#include "levels.h"
#include "rounding.h"

namespace kbit {
namespace {

constexpr int kStrip = 4;     // weight rows that are multiplied together
constexpr int kPanel = 1024;  // columns decoded at a time: a strip's 16 kB stay in L1
constexpr int kBand = 66;     // rows of x per pass over the weight: their 264 kB panel stays in L2
constexpr int kPrefetch = 4096;  // bytes ahead; the processor's own prefetcher stops at each page
constexpr int kStrips = 32;      // strips that reuse one panel of x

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
        const Vec values = column + k < args.in_features ? load(x + column + k) : splat(0);
        store(panel + k, args.weight.bits < 8 ? to_decoder_order(values) : values);
      }
    }
  }
}

// Adds the bias to `count` sums, which are padded to whole Vecs, and writes them to a row of y.
template <class T>
void finish(void* y, const void* bias, const float* sums, int64_t row_offset, int64_t first,
            int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    T values[kLanes] = {};
    if (bias)
      memcpy(values, static_cast<const T*>(bias) + first + i,
             lesser(kLanes, count - i) * sizeof(T));
    store(values, load(sums + i) + load(values));
    copy_first(static_cast<T*>(y) + row_offset + first + i, values, count - i);
  }
}

float dot_int8_row(const LinearArgs& args, const float* x, int64_t row) {
  const auto* codes = reinterpret_cast<const int8_t*>(args.weight.codes) + row * args.in_features;
  Vec totals[kVecs] = {};
  int64_t k = 0;
  for (; k + kRun <= args.in_features; k += kRun) {
    __builtin_prefetch(codes + k + kPrefetch);
    for (int v = 0; v < kVecs; v++) {
      totals[v] = fma(load(codes + k + v * kLanes), load(x + k + v * kLanes), totals[v]);
    }
  }
  for (; k < args.in_features; k += kLanes) totals[0] += load(codes + k) * load(x + k);
  return sum(totals[0] + totals[1] + totals[2] + totals[3]) *
         (block_scale(args.weight, row) * float(args.weight.unit));
}

// For one row of x the codes go straight into the sum. A group of `kRuns` runs shares a scale.
template <int kBits, int kRuns>
float dot_row(const LinearArgs& args, const RowProduct& product, const float* x, int64_t row) {
  const int64_t first = row * args.in_features;
  const uint8_t* packed = args.weight.codes + first * kBits / 8;
  Vec total = splat(0);
  for (int64_t k = 0; k < args.in_features; k += kRuns * kRun, packed += kRuns * 4 * kBits) {
    __builtin_prefetch(packed + kPrefetch);
    Vec sums = splat(0);
    for (int run = 0; run < kRuns; run++) {
      sums = product.add_run<kBits>(packed + run * 4 * kBits, x + k + run * kRun, sums);
    }
    const float scale = block_scale(args.weight, (first + k) >> args.weight.block_shift);
    total = fma(sums, splat(scale), total);
  }
  return product.finish(total);
}

// The same with a scale per row. Two sums take turns, so that neither waits for the other.
template <int kBits>
float dot_whole_row(const LinearArgs& args, const RowProduct& product, const float* x,
                    int64_t row) {
  const int64_t first = row * args.in_features, count = args.out_features * args.in_features;
  const uint8_t* packed = args.weight.codes + first * kBits / 8;
  Vec sums[2] = {};
  int64_t k = 0;
  for (; k + 2 * kRun <= args.in_features; k += 2 * kRun, packed += 8 * kBits) {
    __builtin_prefetch(packed + kPrefetch);
    for (int i = 0; i < 2; i++) {
      sums[i] = product.add_run<kBits>(packed + i * 4 * kBits, x + k + i * kRun, sums[i]);
    }
  }
  for (; k < args.in_features; k += kRun) {
    sums[0] =
        product.add_run<kBits>(Run<kBits>(args.weight, first + k, count).packed, x + k, sums[0]);
  }
  return product.finish(sums[0] + sums[1]) * block_scale(args.weight, row);
}

template <class T, class Dot>
void for_each_output(const LinearArgs& args, int64_t begin, int64_t end, Dot dot) {
  for (int64_t first = begin; first < end; first += kLanes) {
    float sums[kLanes] = {};
    const int64_t count = lesser(kLanes, end - first);
    for (int64_t i = 0; i < count; i++) sums[i] = dot(first + i);
    finish<T>(args.y, args.bias, sums, 0, first, count);
  }
}

template <class T>
void multiply_one_row(const LinearArgs args, const float* x, int64_t begin, int64_t end) {
  if (!args.weight.codebook) {
    return for_each_output<T>(args, begin, end,
                              [&](int64_t row) { return dot_int8_row(args, x, row); });
  }
  const RowProduct product(Table(args.weight).values);
  const bool long_groups = args.weight.block_shift > 5 && args.in_features % (2 * kRun) == 0;
  with_bits(args.weight.bits, [&](auto bits) {
    constexpr int kBits = bits.value;
    for_each_output<T>(args, begin, end, [&](int64_t row) {
      if (args.weight.block_size == args.in_features)
        return dot_whole_row<kBits>(args, product, x, row);
      return long_groups ? dot_row<kBits, 2>(args, product, x, row)
                         : dot_row<kBits, 1>(args, product, x, row);
    });
  });
}

// Decodes a strip's panel with its rows' Vecs interleaved. Rows past the last one repeat it.
template <int kBits>
void decode_strip(const LinearArgs args, int64_t first_row, int64_t column, int64_t width,
                  float* strip) {
  const Decoder decoder(Table(args.weight).values);
  const bool by_row = args.weight.block_size == args.in_features;
  const bool in_halves = !by_row && args.weight.block_size == kRun / 2;
  for (int r = 0; r < kStrip; r++) {
    const int64_t row = lesser(first_row + r, args.out_features - 1);
    const int64_t first = row * args.in_features + column;
    for (int64_t k = 0; k < width; k += kRun) {
      const Run<kBits> run(args.weight, first + k, args.out_features * args.in_features);
      __builtin_prefetch(run.packed + kStrip * args.in_features * kBits / 8);
      const int64_t block = by_row ? row : (first + k) >> args.weight.block_shift;
      const float scale = block_scale(args.weight, block);
      const float scales[2] = {scale, in_halves ? block_scale(args.weight, block + 1) : scale};
      Vec values[kVecs];
      decoder.decode<kBits>(run.packed, values);
      if (args.weight.zeros) {
        for (Vec& v : values) v -= args.weight.zeros[block];
      }
      for (int v = 0; v < kVecs; v++) {
        store(strip + (k + v * kLanes) * kStrip + r * kLanes, values[v] * scales[v / 2]);
      }
    }
  }
}

void decode_int8_strip(const LinearArgs args, int64_t first_row, int64_t column, int64_t width,
                       float* strip) {
  for (int r = 0; r < kStrip; r++) {
    const int64_t row = lesser(first_row + r, args.out_features - 1);
    const auto* codes =
        reinterpret_cast<const int8_t*>(args.weight.codes) + row * args.in_features + column;
    const float scale = block_scale(args.weight, row) * float(args.weight.unit);
    const float zero = block_zero(args.weight, row);
    for (int64_t k = 0; k < width; k += kRun) {
      __builtin_prefetch(codes + k + kStrip * args.in_features);
      for (int i = 0; i < kRun; i += kLanes) {
        const Vec levels = column + k + i < args.in_features ? load(codes + k + i) : splat(0);
        store(strip + (k + i) * kStrip + r * kLanes, (levels - zero) * scale);
      }
    }
  }
}

// For 8-bit codes into a table.
void decode_byte_strip(const LinearArgs args, int64_t first_row, int64_t column, int64_t width,
                       float* strip) {
  for (int r = 0; r < kStrip; r++) {
    const int64_t row = lesser(first_row + r, args.out_features - 1);
    const int64_t first = row * args.in_features + column;
    for (int64_t k = 0; k < width; k += kLanes) {
      Vec values = {};
      if (column + k < args.in_features) {
        const int64_t block =
            args.weight.block_shift < 0 ? row : (first + k) >> args.weight.block_shift;
        values = look_up(args.weight.codebook, args.weight.codes + first + k) *
                 block_scale(args.weight, block);
      }
      store(strip + k * kStrip + r * kLanes, values);
    }
  }
}

// With 3 rows of x, the 12 sums and the operands fill AVX2's 16 registers.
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

template <class T>
void multiply_rows(const LinearArgs& args, const float* wide, int64_t begin, int64_t end) {
  alignas(64) float strip[kStrip * kPanel], sums[kBand][kStrips * kStrip];
  auto decode = args.weight.codebook ? decode_byte_strip : decode_int8_strip;
  if (args.weight.bits < 8)
    with_bits(args.weight.bits, [&](auto bits) { decode = decode_strip<bits.value>; });
  for (int64_t band = 0; band < args.rows; band += kBand) {
    const int64_t rows = lesser(kBand, args.rows - band);
    for (int64_t first = begin; first < end; first += kStrips * kStrip) {
      const int64_t count = lesser(kStrips * kStrip, end - first);
      memset(sums, 0, rows * sizeof sums[0]);
      for (int64_t column = 0; column < args.in_features; column += kPanel) {
        const int64_t width = lesser(kPanel, padded_width(args) - column);
        const float* x = wide + panel_offset(args, band, column);
        for (int64_t at = 0; at < count; at += kStrip) {
          decode(args, first + at, column, width, strip);
          int64_t m = 0;
          for (; m + 3 <= rows; m += 3) dot_strip<3>(strip, x + m * width, width, sums + m, at);
          if (rows - m == 2) dot_strip<2>(strip, x + m * width, width, sums + m, at);
          if (rows - m == 1) dot_strip<1>(strip, x + m * width, width, sums + m, at);
        }
      }
      for (int64_t m = 0; m < rows; m++)
        finish<T>(args.y, args.bias, sums[m], (band + m) * args.out_features, first, count);
    }
  }
}

// Whether a row can be rounded to integers: it is neither tiny, nor infinite or NaN.
bool is_moderate(const float* x, int64_t width) {
  Vec magnitudes = splat(0);
  for (int64_t k = 0; k < width; k += kLanes) magnitudes = max_magnitude(magnitudes, load(x + k));
  const float largest = max_magnitude(magnitudes);
  return largest > 0x1p-60f && largest < __builtin_inff();
}

// Returns false if LevelProduct cannot do it.
template <class T, int kBits>
bool multiply_levels(const LinearArgs& args) {
  using Product = LevelProduct<kBits>;
  using Chunk = typename Product::Chunk;
  if (!Product::suits(args)) return false;
  const int64_t width = args.in_features, count = ceil_div(width, Product::kChunk);
  const Buffer wide(count * Product::kChunk), prepared(count * sizeof(Chunk) / sizeof(float));
  if (!wide.data || !prepared.data) return false;
  for (int64_t k = 0; k < count * Product::kChunk; k += kLanes) {
    store(wide.data + k, k < width ? load(static_cast<const T*>(args.x) + k) : splat(0));
  }
  if (!is_moderate(wide.data, width)) return false;
  Chunk* const chunks = reinterpret_cast<Chunk*>(prepared.data);
  for (int64_t i = 0; i < count; i++) Product::prepare(wide.data + i * Product::kChunk, chunks[i]);

  const int64_t row_bytes = width * kBits / 8, bytes = row_bytes * args.out_features;
  const auto dot = [=, codes = args.weight.codes](int64_t row) {
    Vec sums = splat(0);
    for (int64_t i = 0, at = row * row_bytes; i < count; i++, at += sizeof(Ints)) {
      __builtin_prefetch(codes + at + kPrefetch);
      if (__builtin_expect(at + int64_t{sizeof(Ints)} <= bytes, 1)) {
        sums = Product::add_chunk(codes + at, chunks[i], sums);
      } else {
        uint8_t last[sizeof(Ints)] = {};
        memcpy(last, codes + at, bytes - at);
        sums = Product::add_chunk(last, chunks[i], sums);
      }
    }
    return sum(sums) * block_scale(args.weight, row);
  };
  return parallel_for(args.out_features, width, [&](int64_t begin, int64_t end) {
    for_each_output<T>(args, begin, end, dot);
  });
}

// Readies a lone row for RowProduct, if that can take it.
bool prepare_one_row(const LinearArgs& args, float* x) {
  if (args.rows > 1 || args.weight.zeros) return false;
  if (!args.weight.codebook) return true;
  if (args.weight.bits == 8 || args.weight.block_size < kRun) return false;
  if (!is_moderate(x, args.in_features)) return false;
  for (int64_t k = 0; k < args.in_features; k += kRun) RowProduct::prepare(x + k);
  return true;
}

template <class T>
bool multiply(const LinearArgs& args) {
  bool done = false;
  if (args.rows == 1 && args.weight.bits < 8) {
    with_bits(args.weight.bits, [&](auto bits) { done = multiply_levels<T, bits.value>(args); });
  }
  if (done) return true;
  const Buffer wide(args.rows * padded_width(args));
  const auto widen = [&](int64_t begin, int64_t end) {
    widen_rows<T>(args, wide.data, begin, end);
  };
  if (!wide.data || !parallel_for(args.rows, args.in_features, widen)) return false;
  const bool one_row = prepare_one_row(args, wide.data);
  return parallel_for(args.out_features, args.rows * args.in_features,
                      [&](int64_t begin, int64_t end) {
                        if (one_row) return multiply_one_row<T>(args, wide.data, begin, end);
                        multiply_rows<T>(args, wide.data, begin, end);
                      });
}

bool linear(const LinearArgs* args) {
  if (args->input_grid.scale) {
    const int64_t width = args->in_features, count = args->rows * width;
    const Buffer rounded(count);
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
