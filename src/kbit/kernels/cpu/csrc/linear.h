// y = x @ weight.T + bias, over the Vec, Decoder and RowProduct of the including file.
//
// x is widened to float32 and put in the decoder's order once, so the weights never need sorting.
#pragma once

namespace kbit {
namespace {

constexpr int kStrip = 4;     // weight rows that are multiplied together
constexpr int kPanel = 1024;  // columns decoded at a time: a strip's 16 kB stay in L1
constexpr int kBand = 66;     // rows of x per pass over the weight: their 264 kB panel stays in L2
constexpr int kPrefetch = 4096;  // bytes ahead; the processor's own prefetcher stops at each page
constexpr int kStrips = 32;      // strips that reuse one panel of x

// Where rows of x have their panel. The rows of one panel are adjacent, and are read in sequence.
inline int64_t panel_offset(const LinearArgs& args, int64_t row, int64_t column) {
  return column * args.rows + row * lesser(kPanel, args.in_features - column);
}

template <class T>
void widen_rows(const LinearArgs& args, float* wide, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; row++) {
    const T* x = static_cast<const T*>(args.x) + row * args.in_features;
    for (int64_t column = 0; column < args.in_features; column += kPanel) {
      float* panel = wide + panel_offset(args, row, column);
      for (int64_t k = 0; k < lesser(kPanel, args.in_features - column); k += kLanes) {
        const Vec values = load(x + column + k);
        store(panel + k, args.weight.codebook ? to_decoder_order(values) : values);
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
  for (int64_t k = 0; k < args.in_features; k += kRun) {
    __builtin_prefetch(codes + k + kPrefetch);
    for (int v = 0; v < kVecs; v++) {
      totals[v] = fma(load(codes + k + v * kLanes), load(x + k + v * kLanes), totals[v]);
    }
  }
  return sum(totals[0] + totals[1] + totals[2] + totals[3]) *
         (block_scale(args.weight, row) * kInt8Step);
}

// For one row of x the codes go straight into the sum. A group of `kRuns` runs shares a scale.
template <int kRuns>
float dot_row(const LinearArgs& args, const RowProduct& product, const float* x, int64_t row) {
  const int64_t first = row * args.in_features;
  const uint8_t* packed = args.weight.codes + first / 2;
  Vec total = splat(0);
  for (int64_t k = 0; k < args.in_features; k += kRuns * kRun, packed += kRuns * kRunBytes) {
    __builtin_prefetch(packed + kPrefetch);
    Vec sums = splat(0);
    for (int run = 0; run < kRuns; run++) {
      sums = product.add_run(packed + run * kRunBytes, x + k + run * kRun, sums);
    }
    const float scale = block_scale(args.weight, (first + k) >> args.weight.block_shift);
    total = fma(sums, splat(scale), total);
  }
  return product.finish(total);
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
  const RowProduct product(args.weight.codebook);
  const bool long_groups = args.weight.block_shift > 5 && args.in_features % (2 * kRun) == 0;
  for_each_output<T>(args, begin, end, [&](int64_t row) {
    return long_groups ? dot_row<2>(args, product, x, row) : dot_row<1>(args, product, x, row);
  });
}

// Decodes a strip's panel with its rows' Vecs interleaved. Rows past the last one repeat it.
void decode_strip(const LinearArgs args, int64_t first_row, int64_t column, int64_t width,
                  float* strip) {
  const Decoder decoder(args.weight.codebook);
  for (int r = 0; r < kStrip; r++) {
    const int64_t first = lesser(first_row + r, args.out_features - 1) * args.in_features + column;
    for (int64_t k = 0; k < width; k += kRun) {
      const uint8_t* packed = args.weight.codes + (first + k) / 2;
      __builtin_prefetch(packed + kStrip * args.in_features / 2);
      const float scale = block_scale(args.weight, (first + k) >> args.weight.block_shift);
      Vec values[kVecs];
      decoder.decode(packed, values);
      for (int v = 0; v < kVecs; v++) {
        store(strip + (k + v * kLanes) * kStrip + r * kLanes, values[v] * scale);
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
    const float scale = block_scale(args.weight, row) * kInt8Step;
    for (int64_t k = 0; k < width; k += kRun) {
      __builtin_prefetch(codes + k + kStrip * args.in_features);
      for (int i = 0; i < kRun; i += kLanes)
        store(strip + (k + i) * kStrip + r * kLanes, load(codes + k + i) * scale);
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
  for (int64_t band = 0; band < args.rows; band += kBand) {
    const int64_t rows = lesser(kBand, args.rows - band);
    for (int64_t first = begin; first < end; first += kStrips * kStrip) {
      const int64_t count = lesser(kStrips * kStrip, end - first);
      memset(sums, 0, rows * sizeof sums[0]);
      for (int64_t column = 0; column < args.in_features; column += kPanel) {
        const int64_t width = lesser(kPanel, args.in_features - column);
        const float* x = wide + panel_offset(args, band, column);
        for (int64_t at = 0; at < count; at += kStrip) {
          (args.weight.codebook ? decode_strip : decode_int8_strip)(args, first + at, column, width,
                                                                    strip);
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

// Readies a lone row for RowProduct, unless it is too small for that, or not finite.
bool prepare_one_row(const LinearArgs& args, float* x) {
  if (args.rows > 1 || !args.weight.codebook) return args.rows == 1;
  Vec magnitudes = splat(0);
  for (int64_t k = 0; k < args.in_features; k += kLanes)
    magnitudes = max_magnitude(magnitudes, load(x + k));
  const float largest = max_magnitude(magnitudes);
  if (!(largest > 0x1p-60f && largest < __builtin_inff())) return false;
  for (int64_t k = 0; k < args.in_features; k += kRun) RowProduct::prepare(x + k);
  return true;
}

template <class T>
bool multiply(const LinearArgs& args) {
  const Buffer wide(args.rows * args.in_features);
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
  return with_dtype(args->dtype, [&](auto element) { return multiply<decltype(element)>(*args); });
}

}  // namespace
}  // namespace kbit
