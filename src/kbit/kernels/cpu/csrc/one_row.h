// One row of x by a weight, over the RowProduct of the including file. Codes go straight into sums.
#pragma once

#include "levels.h"
#include "matmul.h"
#if KBIT_LANES == 16
#include "nibble_product.h"
#endif

namespace kbit {
namespace {

// A piece of a weight row. The last may go on into the next row, where x is padded with zeros.
struct Piece {
  const uint8_t* packed;
  const float* scales;  // from that of its first column on
  int64_t column;
  bool whole;
};

// For pieces in which each lane has eight columns.
class LaneScales {
 public:
  explicit LaneScales(const LinearArgs& args)
      : spread_(lane_numbers() * 8 >> int(lesser(RowScales::shift_for(args), 31))),
        width_(args.in_features) {}

  // The next row's may be NaN, which the zeros in x would not cancel.
  Vec of(Piece piece) const {
    const Vec all = permute(load(piece.scales), spread_);
    return piece.whole ? all : lane_numbers() * 8 < int(width_ - piece.column) ? all : splat(0);
  }

 private:
  Ints spread_;
  int64_t width_;
};

// `add(piece, sums)` takes `kColumns` columns, and `scale(sums, scales)` a row's finished sums.
template <int kBits, int kColumns, class Add, class Scale>
bool sum_pieces(const LinearArgs args, int64_t begin, int64_t end, Add add, Scale scale) {
  constexpr int kBytes = kColumns * kBits / 8, kBatch = 16;
  const int64_t width = args.in_features, row_bytes = width / 8 * kBits;
  const int64_t reach = (kStrip - 1) * row_bytes + ceil_div(width, kColumns) * kBytes;
  const uint8_t* const last = args.weight.codes + args.out_features * row_bytes;
  const RowScales row_scales(args, kBatch);
  const Buffer<uint8_t> padded(reach);  // for a strip that would read past the weight
  if (!row_scales.ready() || !padded.data) return false;
  const int64_t shift = row_scales.shift, stride = row_scales.stride;
  prefetch(args.weight.codes + begin * row_bytes, kStrip * row_bytes + kPrefetch);
  for (int64_t first = begin; first < end; first += kBatch) {
    const int64_t count = lesser(kBatch, end - first);
    const float* const all_scales = row_scales.of_rows(first, count);
    Vec lanes[kBatch];
    for (int64_t at = 0; at < count; at += kStrip) {
      const uint8_t* codes = args.weight.codes + (first + at) * row_bytes;
      const uint8_t* next = codes + kStrip * row_bytes + kPrefetch;
      if (last - codes < reach) {
        memcpy(memset(padded.data, 0, reach), codes, last - codes);
        codes = padded.data;
      }
      const float* scales[kStrip];  // rows past the last one repeat its scales
      for (int r = 0; r < kStrip; r++) scales[r] = all_scales + lesser(at + r, count - 1) * stride;
      Vec totals[kStrip] = {};
      const auto add_strip = [&](int64_t k, bool whole) __attribute__((always_inline)) {
        next = prefetch(next, kStrip * kBytes);
#pragma GCC unroll 4
        for (int r = 0; r < kStrip; r++) {
          const Piece piece = {codes + r * row_bytes, scales[r] + (k >> shift), k, whole};
          totals[r] = add(piece, totals[r]);
        }
        codes += kBytes;
      };
      int64_t k = 0;
      for (; k + kColumns <= width; k += kColumns) add_strip(k, true);
      if (k < width) add_strip(k, false);
      for (int r = 0; r < kStrip; r++) lanes[at + r] = scale(totals[r], scales[r]);
    }
    // Adding up lanes is a long chain of steps, so a batch's chains run side by side.
    float sums[kBatch] = {};
    for (int64_t at = 0; at < count; at += kStrip)
      add_sums(sums + at, lanes[at], lanes[at + 1], lanes[at + 2], lanes[at + 3]);
    finish(args, sums, 0, first, count);
  }
  return true;
}

template <int kBits, int kColumns, class Add, class Scale>
bool multiply_one_row(const LinearArgs& args, Add add, Scale scale) {
  return parallel_for(
      args.out_features, args.in_features,
      [&](int64_t begin, int64_t end) {
        return sum_pieces<kBits, kColumns>(args, begin, end, add, scale);
      },
      16);
}

bool multiply_signed_bytes(const LinearArgs& args, const float* x) {
  const auto add = [x](Piece piece, Vec sums) {
    const auto* codes = reinterpret_cast<const int8_t*>(piece.packed);
    for (int i = 0; i < kRun; i += kLanes)
      sums = fma(load(codes + i), load(x + piece.column + i), sums);
    return sums;
  };
  const float unit = args.weight.unit;
  return multiply_one_row<8, kRun>(
      args, add, [=](Vec sums, const float* scale) { return sums * (*scale * unit); });
}

// `levels(packed, values)` decodes a run to floats. With `kHalves`, each half has its own scale.
template <int kBits, bool kHalves, class Levels>
bool multiply_decoded(const LinearArgs& args, const float* x, Levels levels, float unit = 1) {
  const auto add = [=](Piece piece, Vec total) {
    constexpr int kEach = kHalves ? kVecs / 2 : kVecs;
    Vec values[kVecs];
    levels(piece.packed, values);
    for (int first = 0; first < kVecs; first += kEach) {
      const float* const own = x + piece.column + first * kLanes;
      Vec sums = values[first] * load(own);
      for (int v = 1; v < kEach; v++) sums = fma(values[first + v], load(own + v * kLanes), sums);
      total = fma(sums, splat(piece.scales[first / kEach]), total);
    }
    return total;
  };
  return multiply_one_row<kBits, kRun>(args, add,
                                       [=](Vec sums, const float*) { return sums * unit; });
}

template <int kBits>
bool multiply_whole_levels(const LinearArgs& args, const float* x) {
  const WholeLevels<kBits> levels = {int(args.weight.codebook[0])};
  if constexpr (kBits > 4) {
    if (RowScales::shift_for(args) > 4) return multiply_decoded<kBits, false>(args, x, levels);
  }
  return multiply_decoded<kBits, true>(args, x, levels);
}

// Whether its levels are consecutive whole numbers, in blocks that are too short for RowProduct.
inline bool has_short_whole_blocks(const LinearArgs& args) {
  const Weight& weight = args.weight;
  bool is_whole = (weight.bits == 2 || weight.bits == 3) && RowScales::shift_for(args) == 4;
  for (int code = 0; is_whole && code < 1 << weight.bits; code++)
    is_whole = weight.codebook[code] == code - (1 << (weight.bits - 1));
  return is_whole;
}

template <int kBits>
bool multiply_levels(const LinearArgs& args, const float* x) {
  using Product = LevelProduct<kBits>;
  const int64_t count = ceil_div(args.in_features, Product::kChunk);
  const Buffer<typename Product::Chunk> prepared(count);
  if (!prepared.data) return false;
  for_each_run<Product::kChunk>(x, 0, args.in_features, [&](const float* run, int64_t first) {
    Product::prepare(run, prepared.data[first / Product::kChunk]);
  });
  const auto add = [chunks = prepared.data](Piece piece, Vec sums) {
    return Product::add_chunk(piece.packed, chunks[uint64_t(piece.column) / Product::kChunk], sums);
  };
  return multiply_one_row<kBits, Product::kChunk>(
      args, add, [](Vec sums, const float* scale) { return sums * *scale; });
}

// `kRuns` runs share a scale.
template <int kBits, int kRuns>
bool multiply_runs(const LinearArgs& args, const float* x) {
  const RowProduct product(Table(args.weight).values);
  const auto add = [=](Piece piece, Vec total) {
    Vec sums = splat(0);
    for (int run = 0; run < kRuns; run++) {
      sums = product.add_run<kBits>(piece.packed + run * 4 * kBits, x + piece.column + run * kRun,
                                    sums);
    }
    return fma(sums, splat(*piece.scales), total);
  };
  return multiply_one_row<kBits, kRuns * kRun>(
      args, add, [=](Vec sums, const float*) { return product.finish(sums); });
}

template <int kBits>
bool multiply_words(const LinearArgs& args, float* x, Constant<kBits>) {
  const int64_t width = args.in_features;
  for (int64_t k = 0; k < width; k += kRun) RowProduct::prepare(x + k);
  return (width | args.weight.block_size) % (2 * kRun) ? multiply_runs<kBits, 1>(args, x)
                                                       : multiply_runs<kBits, 2>(args, x);
}

#if KBIT_LANES == 16
bool multiply_words(const LinearArgs& args, float* x, Constant<4>) {
  using Product = NibbleProduct;
  const Product product(args.weight.codebook);
  const Buffer<Product::Chunk> prepared(ceil_div(args.in_features, Product::kChunk));
  if (!prepared.data) return false;
  for_each_run<Product::kChunk>(x, 0, args.in_features, [&](const float* run, int64_t first) {
    Product::prepare(run, prepared.data[first / Product::kChunk]);
  });
  const auto add = [=, chunks = prepared.data, scales = LaneScales(args)](Piece piece, Vec sums) {
    const Product::Chunk& chunk = chunks[uint64_t(piece.column) / Product::kChunk];
    return fma(product.times(piece.packed, chunk), scales.of(piece), sums);
  };
  return multiply_one_row<4, Product::kChunk>(
      args, add, [=](Vec sums, const float*) { return product.finish(sums); });
}
#endif

// Whether a row can be rounded to integers: it is neither tiny, nor infinite or NaN.
bool is_moderate(const float* x, int64_t width) {
  const float largest = largest_magnitude(x, width);
  return largest > 0x1p-60f && largest < __builtin_inff();
}

// `x` is in float32, and padded to whole runs.
bool suits_one_row(const LinearArgs& args, const float* x) {
  const Weight& weight = args.weight;
  if (args.rows > 1) return false;
  if (weight.bits == 8) return !weight.codebook || Float8Levels::are_those_of(weight.codebook);
  if (weight.bits > 4 || has_short_whole_blocks(args)) return true;
  if (weight.bits == 4 && RowScales::shift_for(args) == 4) return true;
  return weight.block_size >= kRun && is_moderate(x, args.in_features);
}

// `x` is also in the decoder's order, if the codes have up to 4 bits. It is overwritten.
bool multiply_one_row(const LinearArgs& args, float* x) {
  const int64_t width = args.in_features;
  const Weight& weight = args.weight;
  if (weight.bits == 8) {
    if (weight.codebook)
      return multiply_decoded<8, false>(args, x, Float8Levels{}, Float8Levels::kUnit);
    if (weight.block_size == width) return multiply_signed_bytes(args, x);
    return multiply_decoded<8, false>(args, x, SignedLevels{}, weight.unit);
  }
  if (weight.bits > 4)
    return (weight.bits == 5 ? multiply_whole_levels<5> : multiply_whole_levels<6>)(args, x);
  if (weight.bits == 4 && RowScales::shift_for(args) == 4)
    return multiply_decoded<4, true>(args, x, TableLevels<4>(weight));
  if (has_short_whole_blocks(args)) {
    for (int64_t k = 0; k < width; k += kLanes) store(x + k, from_decoder_order(load(x + k)));
    return (weight.bits == 2 ? multiply_whole_levels<2> : multiply_whole_levels<3>)(args, x);
  }
  return with_bits(args.weight.bits, [&](auto bits) {
    constexpr int kBits = bits.value;
    if constexpr (kBits != 3) {
      if (LevelProduct<kBits>::suits(args)) {
        for (int64_t k = 0; k < width; k += kLanes) store(x + k, from_decoder_order(load(x + k)));
        return multiply_levels<kBits>(args, x);
      }
    }
    return multiply_words(args, x, bits);
  });
}

}  // namespace
}  // namespace kbit
