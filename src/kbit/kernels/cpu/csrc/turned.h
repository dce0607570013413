// Many rows of float32 by a 4-bit weight, over the transpose of the including file.
//
// Where tiles.h transposes x and y, this turns the weight while eight codes still share a lane. A
// lane then has a weight row, x is broadcast from where it lies, and the sums go straight to y.
#pragma once

#include "matmul.h"

namespace kbit {
namespace {

constexpr int kChunk = 8 * kLanes;  // the columns whose 4-bit codes fill a register

// Lane r of `words[i]` gets the codes of weight row `first + r`, for eight columns from
// `column + 8 * i` on. Rows from `end` on repeat the one before.
[[gnu::always_inline]] inline void turn_codes(const LinearArgs& args, int64_t first, int64_t end,
                                              int64_t column, Ints (&words)[kLanes]) {
  const int64_t width = args.in_features;
  if (first + kLanes <= end && (args.out_features - first - kLanes) * width >= kChunk) {
    const uint8_t* const from = args.weight.codes + (first * width + column) / 2;
    for (int r = 0; r < kLanes; r++) words[r] = read<Ints>(from + r * (width / 2));
  } else {
    Ints rows[kLanes];
    for (int r = 0; r < kLanes; r++) {
      const int64_t at = lesser(first + r, end - 1) * width + column;
      rows[r] = read<Ints>(Run<4, kChunk>(args.weight.codes, at, args.out_features * width).packed);
    }
    for (int r = 0; r < kLanes; r++) words[r] = rows[r];
  }
  transpose(words);
}

constexpr int kTurnedVecs = kRegisters / 8, kTurnedHeight = kTurnedVecs * kLanes;  // weight rows
constexpr int kTurnedRows = 6;     // of x, whose sums stay in registers
constexpr int kTurnedDepth = 384;  // columns decoded at a time: at most 96 kB in L2
constexpr int kTurnedBand = 264;   // rows of x that share them
using TurnedColumn = Vec[kTurnedVecs];

// With fewer rows, strips.h is faster. The limits are from times on Zen 5.
inline bool suits_turning(const LinearArgs& args) {
  if (args.dtype != kFloat32 || args.weight.bits != 4) return false;
#if KBIT_LANES == 16
  if (__builtin_cpu_is("amd") && args.rows >= 16 && args.rows >= args.in_features / 96) return true;
#endif
  return args.rows >= 64;
}

// Decodes `depth` columns from `column` on, of `count` rows from `first` on.
inline void decode_turned(const LinearArgs& args, const RowScales& row_scales, const float* scales,
                          int64_t first, int64_t count, int64_t column, int64_t depth,
                          TurnedColumn* out) {
  const Table table(args.weight);
  for (int v = 0; v < kTurnedVecs; v++) {
    Vec scale = {};
    for (int64_t k = 0, block = -1; k < depth; k += kChunk) {
      Ints words[kLanes];
      turn_codes(args, first + v * kLanes, first + count, column + k, words);
      for (int64_t i = 0; i < lesser(kLanes, (depth - k) / 8); i++) {
        if (const int64_t own = (column + k + 8 * i) >> row_scales.shift; own != block) {
          block = own, scale = generate<Vec>([&](int r) {
                         return scales[lesser(v * kLanes + r, count - 1) * row_scales.stride + own];
                       });
        }
        for (int code = 0; code < 8; code++)  // a byte's first code is in its top bits
          out[k + 8 * i + code][v] =
              pick<16>(table.values, words[i] >> 4 * (code ^ 1) & 15) * scale;
      }
    }
  }
}

// Writes `count` columns of y: the products plus any `earlier`, whose rows are `stride` apart.
// It fetches the next rows of x meanwhile.
template <int kRows>
[[gnu::noinline]] void multiply_turned_rows(const TurnedColumn* weights, int64_t depth,
                                            const float* x, int64_t width, const float* earlier,
                                            int64_t stride, float* y, int64_t height,
                                            int64_t count) {
  Vec totals[kRows][kTurnedVecs] = {};
  for (int m = 0; m < kRows; m++) prefetch(y + m * height, kTurnedHeight);
  for (int64_t k = 0; k < depth; k += 8) {
    for (int m = 0; m < kRows; m += 2) prefetch(x + (kRows + m + k / 8 % 2) * width + k, 1);
#pragma GCC unroll 2
    for (int64_t at = k; at < k + 8; at++) {
      Vec column[kTurnedVecs];
      for (int v = 0; v < kTurnedVecs; v++) column[v] = in_register(weights[at][v]);
#pragma GCC unroll 6
      for (int m = 0; m < kRows; m++) {
        const Vec input = in_register(splat(x[m * width + at]));
        for (int v = 0; v < kTurnedVecs; v++) totals[m][v] = fma(column[v], input, totals[m][v]);
      }
    }
  }
  alignas(64) float sums[kRows][kTurnedHeight];
#pragma GCC unroll 6
  for (int m = 0; m < kRows; m++) {
    for (int v = 0; v < kTurnedVecs; v++) store(sums[m] + v * kLanes, totals[m][v]);
  }
  for (int m = 0; m < kRows; m++)
    finish<float>(y, earlier ? earlier + m * stride : nullptr, sums[m], m * height, 0, count);
}

inline bool multiply_turned(const LinearArgs& args) {
  const int64_t width = args.in_features, height = args.out_features;
  const int64_t blocks = ceil_div(height, kTurnedHeight), bands = ceil_div(args.rows, kTurnedBand);
  const auto multiply = [&](int64_t begin, int64_t end) {
    const RowScales row_scales(args, kTurnedHeight);
    const Buffer<TurnedColumn> decoded(kTurnedDepth);
    if (!row_scales.ready() || !decoded.data) return false;
    for (int64_t task = begin; task < end; task++) {
      const int64_t first = task % blocks * kTurnedHeight, band = task / blocks;
      const int64_t count = lesser(kTurnedHeight, height - first), top = args.rows * band / bands;
      const int64_t rows = args.rows * (band + 1) / bands - top;
      const float* const scales = row_scales.of_rows(first, count);
      const float* const bias = args.bias ? static_cast<const float*>(args.bias) + first : nullptr;
      const uint8_t* next = args.weight.codes + (first + count) * width / 2;  // to fetch
      for (int64_t column = 0; column < width; column += kTurnedDepth) {
        const int64_t depth = lesser(kTurnedDepth, width - column);
        const int64_t share = ceil_div(depth * kTurnedHeight / 2, ceil_div(rows, kTurnedRows));
        decode_turned(args, row_scales, scales, first, count, column, depth, decoded.data);
        in_groups_of<kTurnedRows>(rows, [&](int64_t m, auto size) {
          next = prefetch(next, share);
          const float* const x = static_cast<const float*>(args.x) + (top + m) * width + column;
          float* const y = static_cast<float*>(args.y) + (top + m) * height + first;
          multiply_turned_rows<size.value>(decoded.data, depth, x, width, column ? y : bias,
                                           column ? height : 0, y, height, count);
        });
      }
    }
    return true;
  };
  return parallel_for(bands * blocks, args.rows * width * kTurnedHeight, multiply, 1);
}

}  // namespace
}  // namespace kbit
