// A 4-bit weight by x in int8, as in reference/int8_activations.py, over the add_products,
// look_up_nibbles and transpose of the including file.
//
// A lane takes four bytes of codes as they are stored: first their high halves, then their low
// ones. x is arranged to match.
#pragma once

#include "int8.h"
#include "one_row.h"
#include "turned.h"

namespace kbit {
namespace {

constexpr int kBytePanel = 512;  // columns decoded at a time: at most 16 kB, which stay in L1
constexpr int kChunks = kBytePanel / kChunk;
constexpr int kByteBand = 256;  // rows of x per pass over the weight
constexpr float kTopLevel = 120;

// Lane i is for columns 8i to 8i + 7 of a row of x.
struct Chunk {
  Factor even, odd;
  Ints offset;  // makes add_products exact: for the lane, or with several rows for its whole group
  Vec scale;
};

// The rows of one panel are adjacent, and are read in sequence.
inline int64_t chunk_index(const LinearArgs& args, int64_t row, int64_t column) {
  return (column / kBytePanel * args.rows + row) * kChunks + column % kBytePanel / kChunk;
}

// The codebook as `unit` times bytes.
struct Levels {
  explicit Levels(const float* codebook) {
    const float largest = largest_magnitude(codebook, 16);
    unit = largest / kTopLevel;
    table = nibble_table([&](int code) {
      const float level = largest > 0 ? codebook[code] / largest * kTopLevel : 0;
      return bit_cast<uint32_t>(level + kRounder) + kLevelBias;
    });
  }
  Ints even(Ints codes) const { return look_up_nibbles(table, Bits(codes) >> 4); }
  Ints odd(Ints codes) const { return look_up_nibbles(table, Bits(codes)); }
  Ints table;
  float unit;
};

template <class T, int kGroup>
Chunk round_chunk(const T* x, float unit, bool grouped) {
  Bits words[kChunk / kLanes / 4][4];
  float scales[kLanes];
  for (int first = 0; first < kChunk; first += kGroup) {
    const float largest = largest_magnitude(x + first, kGroup);
    const Inverse by(largest);
    for (int i = first; i < first + kGroup; i += kLanes) {
      words[i / kLongRun][i / kLanes % 4] = round_to_int8(load(x + i), by);
    }
    for (int i = first; i < first + kGroup; i += 8) scales[i / 8] = largest * kInt8Step * unit;
  }
  uint8_t bytes[kChunk], halves[2][kChunk / 2];
  for (int i = 0; i < kChunk; i += kLongRun) store_low_bytes(bytes + i, words[i / kLongRun]);
  for (int i = 0; i < kChunk / 2; i++) halves[0][i] = bytes[2 * i], halves[1][i] = bytes[2 * i + 1];
  Chunk chunk = {Factor(read<Ints>(halves[0])), Factor(read<Ints>(halves[1])), {}, load(scales)};
  const Ints zeros = zero_levels();
  chunk.offset = -add_products(add_products(Ints{}, zeros, chunk.even), zeros, chunk.odd);
  for (int step = 1; grouped && step < kGroup / 8; step *= 2) {
    chunk.offset += Ints(permute(Vec(chunk.offset), lane_numbers() ^ step));
  }
  return chunk;
}

template <class T, int kGroup>
void round_rows(const LinearArgs args, float unit, Chunk* chunks, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; row++) {
    const T* x = static_cast<const T*>(args.x) + row * args.in_features;
    for_each_run<kChunk>(x, 0, args.in_features, [&](const T* run, int64_t column) {
      chunks[chunk_index(args, row, column)] = round_chunk<T, kGroup>(run, unit, args.rows > 1);
    });
  }
}

// For one row of x, lanes run along a weight row and nothing is sorted.
bool multiply_bytes_by_one_row(const LinearArgs& args, const Levels levels, const Chunk* x) {
  const auto add = [=, scales = LaneScales(args)](Piece piece, Vec sums) {
    const Chunk& chunk = x[uint64_t(piece.column) / kChunk];
    const auto packed = Ints(in_register(read<Vec>(piece.packed)));
    Ints products = add_products(chunk.offset, levels.even(packed), chunk.even);
    products = add_products(products, levels.odd(packed), chunk.odd);
    return fma(__builtin_convertvector(products, Vec), scales.of(piece) * chunk.scale, sums);
  };
  return multiply_one_row<4, kChunk>(args, add, [](Vec sums, const float*) { return sums; });
}

// For several rows, each lane has a weight row of its own. It sums a whole group before it is
// scaled, which along a row would cost as much as the products.
constexpr int kTiles = kLanes < 8 ? 4 : 2;  // Vecs of weight rows that are multiplied together
constexpr int kByteStrip = kTiles * kLanes;

struct ByteStrip {
  Ints levels[kBytePanel / 4][kTiles];  // for every 8 columns, the even ones and the odd ones
};

// Rows past the last of `count` repeat it.
void decode_byte_tile(const LinearArgs& args, const Levels levels, int64_t first, int64_t count,
                      int64_t column, Ints (*out)[kTiles], int tile) {
  Ints packed[kLanes];
  turn_codes(args, first + tile * kLanes, first + count, column, packed);
  for (int i = 0; i < kLanes; i++) {
    out[2 * i][tile] = levels.even(packed[i]), out[2 * i + 1][tile] = levels.odd(packed[i]);
  }
}

void transpose_scales(const float* scales, int64_t stride, int64_t count, int64_t columns,
                      Vec (*out)[kTiles]) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    for (int tile = 0; tile < kTiles; tile++) {
      Ints rows[kLanes];
      for (int r = 0; r < kLanes; r++) {
        rows[r] = read<Ints>(scales + lesser(tile * kLanes + r, count - 1) * stride + column);
      }
      transpose(rows);
      for (int i = 0; i < kLanes; i++) out[column + i][tile] = Vec(rows[i]);
    }
  }
}

inline Factor broadcast(const Factor& from, int64_t lane) {
  Factor all;
  for (size_t i = 0; i < sizeof all / sizeof(Ints); i++)
    all.parts[i] = Ints{} + from.parts[i][lane];
  return all;
}

template <int kRows, int kGroup>
void dot_bytes(const ByteStrip& strip, const Vec (*scales)[kTiles], int64_t shift, const Chunk* x,
               uint64_t width, float (*sums)[kByteStrip]) {
  Vec totals[kRows][kTiles];
  for (int m = 0; m < kRows; m++) {
    for (int t = 0; t < kTiles; t++) totals[m][t] = load(sums[m] + t * kLanes);
  }
  for (uint64_t k = 0; k < width; k += kGroup) {
    const Chunk* chunk = x + k / kChunk;
    const int64_t lane = kGroup == kChunk ? 0 : k % kChunk / 8;
    Ints products[kRows][kTiles];
    for (int m = 0; m < kRows; m++) {
      const Ints offset = Ints{} + chunk[m * kChunks].offset[lane];
      for (Ints& product : products[m]) product = offset;
    }
#pragma GCC unroll 8
    for (int step = 0; step < kGroup / 4; step++) {
      const Ints* levels = strip.levels[k / 4 + step];
      for (int m = 0; m < kRows; m++) {
        const Chunk& own = chunk[m * kChunks];
        const Factor four = broadcast(step % 2 ? own.odd : own.even, lane + step / 2);
        for (int t = 0; t < kTiles; t++) {
          products[m][t] = add_products(products[m][t], levels[t], four);
        }
      }
    }
    for (int m = 0; m < kRows; m++) {
      for (int t = 0; t < kTiles; t++) {
        const Vec scale = scales[k >> shift][t] * chunk[m * kChunks].scale[lane];
        totals[m][t] = fma(__builtin_convertvector(products[m][t], Vec), scale, totals[m][t]);
      }
    }
  }
  for (int m = 0; m < kRows; m++) {
    for (int t = 0; t < kTiles; t++) store(sums[m] + t * kLanes, totals[m][t]);
  }
}

template <int kGroup>
bool multiply_bytes(const LinearArgs args, const Levels levels, const Chunk* x, int64_t begin,
                    int64_t end) {
  const RowScales row_scales(args, kByteStrip);
  const Buffer<Vec[kTiles]> scales(row_scales.stride + kLanes);
  if (!row_scales.ready() || !scales.data) return false;
  ByteStrip strip;
  alignas(64) float sums[kByteBand][kByteStrip];
  for (int64_t band = 0; band < args.rows; band += kByteBand) {
    const int64_t rows = lesser(kByteBand, args.rows - band);
    for (int64_t first = begin; first < end; first += kByteStrip) {
      const int64_t count = lesser(kByteStrip, end - first);
      transpose_scales(row_scales.of_rows(first, count), row_scales.stride, count,
                       row_scales.stride, scales.data);
      memset(sums, 0, rows * sizeof sums[0]);
      // This strip is read across its rows, so the next is fetched in the order of memory.
      const uint8_t* next = args.weight.codes + (first + count) * (args.in_features / 2);
      for (int64_t column = 0; column < args.in_features; column += kBytePanel) {
        const int64_t width = lesser(kBytePanel, args.in_features - column);
        for (int64_t k = 0; k < width; k += kChunk) {
          for (int tile = 0; tile < kTiles; tile++) {
            next = prefetch(next, kChunk / 2 * kLanes);
            decode_byte_tile(args, levels, first, count, column + k, strip.levels + k / 4, tile);
          }
        }
        const Chunk* panel = x + chunk_index(args, band, column);
        in_groups_of<4>(rows, [&](int64_t m, auto size) {
          dot_bytes<size.value, kGroup>(strip, scales.data + (column >> row_scales.shift),
                                        row_scales.shift, panel + m * kChunks, width, sums + m);
        });
      }
      for (int64_t m = 0; m < rows; m++) {
        finish(args, sums[m], band + m, first, count);
      }
    }
  }
  return true;
}

template <class T, int kGroup>
bool multiply_in_int8(const LinearArgs& args) {
  const Levels levels(args.weight.codebook);
  const Buffer<Chunk> x(args.rows * ceil_div(args.in_features, kBytePanel) * kChunks);
  const auto round = [&](int64_t begin, int64_t end) {
    round_rows<T, kGroup>(args, levels.unit, x.data, begin, end);
  };
  const auto multiply = [&](int64_t begin, int64_t end) {
    return multiply_bytes<kGroup>(args, levels, x.data, begin, end);
  };
  if (!x.data || !parallel_for(args.rows, 4 * args.in_features, round)) return false;
  if (args.rows == 1) return multiply_bytes_by_one_row(args, levels, x.data);
  return parallel_for(args.out_features, ceil_div(args.rows, 4) * args.in_features, multiply,
                      kByteStrip);
}

bool int8_activation_linear(const LinearArgs* args) {
  return with_dtype(args->dtype, [&](auto element) {
    using T = decltype(element);
    return args->weight.block_size == 16 ? multiply_in_int8<T, 16>(*args)
                                         : multiply_in_int8<T, 32>(*args);
  });
}

}  // namespace
}  // namespace kbit
