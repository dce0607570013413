// Many rows of x by a weight, as sums of outer products, over the transpose of the including file.
//
// A lane has a row of x, and each weight is broadcast. So unlike in strips.h no lanes are added up,
// which in a narrow weight takes as long as the products do. A Product is as in strips.h. If its
// lanes hold pairs of columns, depths and strides count those.
#pragma once

#include "matmul.h"

namespace kbit {
namespace {

constexpr int kTileRows = 2 * kLanes;            // of x
constexpr int kTileHeight = kRegisters * 3 / 8;  // weight rows, whose sums stay in registers
constexpr int kBlockHeight = 96, kDepth = 320;   // of the weight, decoded at a time: 150 kB in L2
constexpr int kBlockStride = kDepth + kLongRun + 16;  // with room for a last run, and no aliasing
constexpr int kBandTiles = 256 / kTileRows;           // which share a decoded block

// The wider a weight, the more rows it takes to pay for transposing. The limits are from times on a
// Xeon and on Zen 5.
inline bool suits_tiles(const LinearArgs& args) {
#if KBIT_LANES == 16
  if (__builtin_cpu_is("amd")) return args.rows >= 28 && args.rows >= args.in_features / 48;
#endif
  return args.rows >= 60 && args.rows >= args.in_features / 14;
}

// x transposed, in tiles. Rows past the last one repeat it.
template <class Product>
struct Tiles {
  static constexpr int kPerLane = Product::kColumns / kLanes;

  Tiles(int64_t rows, int64_t width)
      : rows(rows),
        length(ceil_div(width, Product::kColumns) * kLanes),
        count(ceil_div(rows, kTileRows)),
        columns(count * length) {}

  // `input(row, column)` gives a Vec.
  template <class Input>
  bool fill(Input input) const {
    const auto turn = [&](int64_t begin, int64_t end) {
      for (int64_t tile = begin; tile < end; tile++) {
        for (int64_t k = 0; k < length; k += kLanes) {
          Vec(*const to)[2] = at(tile, k);
          prefetch(reinterpret_cast<const char*>(to + 2 * kLanes), kLanes * sizeof *to);
          for (int half = 0; half < 2; half++) {
            const int64_t top = tile * kTileRows + half * kLanes;
            Ints square[kLanes];
#pragma GCC unroll 16
            for (int r = 0; r < kLanes; r++)
              square[r] = Ints(input(lesser(top + r, rows - 1), k * kPerLane));
            transpose(square);
            for (int i = 0; i < kLanes; i++) to[i][half] = Vec(square[i]);
          }
        }
      }
    };
    return columns.data && parallel_for(count, 8 * kTileRows * length, turn, 1);
  }

  Vec (*at(int64_t tile, int64_t column) const)[2] { return columns.data + tile * length + column; }

  const int64_t rows, length, count;
  const Buffer<Vec[2]> columns;
};

// `later` is what a coming call will read of x, of which this one fetches a part.
template <class Product>
[[gnu::noinline]] void add_outer_products(const float* weights, const Vec (*x)[2], int64_t depth,
                                          const char* later, bool is_first, Vec (*sums)[2]) {
  Vec totals[kTileHeight][2] = {};
  for (int64_t k = 0; k < depth; k += 4) {
    __builtin_prefetch(later + k * sizeof *x / (kBlockHeight / kTileHeight), 0, 2);
#pragma GCC unroll 4
    for (int step = 0; step < 4; step++) {
      const Vec low = in_register(x[k + step][0]), high = in_register(x[k + step][1]);
#pragma GCC unroll 12
      for (int r = 0; r < kTileHeight; r++) {
        const Vec weight = in_register(splat(weights[r * kBlockStride + k + step]));
        totals[r][0] = Product::add(totals[r][0], weight, low);
        totals[r][1] = Product::add(totals[r][1], weight, high);
      }
    }
  }
#pragma GCC unroll 12
  for (int r = 0; r < kTileHeight; r++) {
    for (int v = 0; v < 2; v++) sums[r][v] = is_first ? totals[r][v] : sums[r][v] + totals[r][v];
  }
}

// Writes a tile's sums with `count` weight rows from `first` on.
template <class T>
void finish_tile(const LinearArgs args, const Vec (*sums)[2], int64_t tile, int64_t first,
                 int64_t count) {
  for (int half = 0; half < 2; half++) {
    const int64_t top = tile * kTileRows + half * kLanes, rows = lesser(kLanes, args.rows - top);
    for (int64_t at = 0; at < count; at += kLanes) {
      Ints square[kLanes];
      for (int r = 0; r < kLanes; r++) square[r] = Ints(sums[lesser(at + r, count - 1)][half]);
      transpose(square);
      const Vec bias = args.bias
                           ? load_first(static_cast<const T*>(args.bias) + first + at, count - at)
                           : splat(0);
      T* const y = static_cast<T*>(args.y) + top * args.out_features + first + at;
      for (int64_t r = 0; r < rows; r++)
        store_first(y + r * args.out_features, Vec(square[r]) + bias, count - at);
    }
  }
}

// Asks for a share of the rows of y that a tile will write, or its stores would wait for them.
inline void prefetch_outputs(const LinearArgs& args, int64_t tile, int64_t first, int64_t at) {
  constexpr int kShare = kTileRows * kTileHeight / kBlockHeight + 1;
  const int64_t size = size_of(args.dtype), top = tile * kTileRows + at * kTileRows / kBlockHeight;
  for (int64_t row = top; row < lesser(top + kShare, args.rows); row++)
    prefetch(static_cast<const char*>(args.y) + (row * args.out_features + first) * size,
             kBlockHeight * size);
}

// `decode` is as in strips.h. The width is a multiple of 8.
template <int kBits, int kLength, class Product, class Decode>
bool multiply_scaled(const LinearArgs& args, const Tiles<Product>& x, Decode decode) {
  constexpr int kPer = Tiles<Product>::kPerLane, kCount = kLength / Product::kColumns;
  const int64_t width = args.in_features, blocks = ceil_div(args.out_features, kBlockHeight);
  const int64_t bands = ceil_div(x.count, kBandTiles), band_tiles = ceil_div(x.count, bands);
  const auto multiply = [=, &x](int64_t begin, int64_t end) {
    const RowScales row_scales(args, kBlockHeight);
    const Buffer<float> block(kBlockHeight * kBlockStride);
    const Buffer<Vec[kBlockHeight][2]> sums(band_tiles);
    if (!row_scales.ready() || !block.data || !sums.data) return false;
    for (int64_t task = begin; task < end; task++) {
      const int64_t first = task % blocks * kBlockHeight, top = task / blocks * band_tiles;
      const int64_t count = lesser(kBlockHeight, args.out_features - first);
      const float* const scales = row_scales.of_rows(first, count);
      for (int64_t column = 0; column < width; column += kDepth * kPer) {
        const int64_t span = lesser(kDepth * kPer, width - column), from = column / kPer;
        // Pairs are in an order of their own within a register, so the last one counts whole.
        const int64_t depth = kPer == 1 ? span : lesser(kDepth, x.length - from);
        const bool is_last = column + span == width;
        for (int64_t r = 0; r < ceil_div(count, kTileHeight) * kTileHeight; r++) {
          const int64_t row = first + lesser(r, count - 1);  // rows past the last one repeat it
          const float* const own = scales + (row - first) * row_scales.stride;
          prefetch(args.weight.codes + ((row + 4) * width + column) * kBits / 8, span * kBits / 8);
          for (int64_t k = column; k < column + span; k += kLength) {
            const Run<kBits, kLength> run(args.weight.codes, row * width + k,
                                          args.out_features * width);
            Vec values[kCount];
            decode(
                run.packed, row, k, [&](int i) { return own[(k + i) >> row_scales.shift]; },
                values);
            for (int v = 0; v < kCount; v++)
              store(block.data + r * kBlockStride + (k - column) / kPer + v * kLanes, values[v]);
          }
        }
        for (int64_t tile = top; tile < lesser(top + band_tiles, x.count); tile++) {
          const auto* later = reinterpret_cast<const char*>(x.at((tile + 1) % x.count, from));
          for (int64_t r = 0; r < count; r += kTileHeight) {
            if (is_last) prefetch_outputs(args, tile, first, r);
            add_outer_products<Product>(block.data + r * kBlockStride, x.at(tile, from), depth,
                                        later + depth * sizeof(Vec[2]) * r / kBlockHeight, !column,
                                        sums.data[tile - top] + r);
          }
          if (!is_last) continue;
          with_dtype(args.dtype, [&](auto element) {
            finish_tile<decltype(element)>(args, sums.data[tile - top], tile, first, count);
            return true;
          });
        }
      }
    }
    return true;
  };
  return parallel_for(bands * blocks, args.rows * width * kBlockHeight, multiply, 1);
}

}  // namespace
}  // namespace kbit
