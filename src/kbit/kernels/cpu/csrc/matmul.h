// What the matmuls share, over the Vec and ByteDecoder of the including file.
#pragma once

#include "codec.h"

namespace kbit {
namespace {

constexpr int kStrip = 4;  // weight rows that are multiplied together

// Adds the bias to `count` sums, which are padded to whole Vecs, and writes them to a row of y.
template <class T>
void finish(void* y, const void* bias, const float* sums, int64_t row_offset, int64_t first,
            int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec added =
        bias ? load_first(static_cast<const T*>(bias) + first + i, count - i) : splat(0);
    store_first(static_cast<T*>(y) + row_offset + first + i, load(sums + i) + added, count - i);
  }
}

inline void finish(const LinearArgs& args, const float* sums, int64_t row, int64_t first,
                   int64_t count) {
  with_dtype(args.dtype, [&](auto element) {
    finish<decltype(element)>(args.y, args.bias, sums, row * args.out_features, first, count);
    return true;
  });
}

// Gives rows a float32 scale, or zero, for every `1 << shift` columns, however their own are
// stored.
class RowScales {
 public:
  RowScales(const LinearArgs& args, int64_t most_rows)
      : RowScales(args, most_rows, Numbers::scales_of(args.weight)) {}

  // `args` must outlive it.
  RowScales(const LinearArgs& args, int64_t most_rows, const Numbers& numbers)
      : shift(shift_for(args)),
        stride(shift == kWholeRow ? 1 : args.in_features >> shift),
        numbers_(numbers),
        first_row_(args.first_row),
        end_((args.first_row + args.out_features) * stride),
        memory_(kRun + most_rows * stride + kSlack),
        buffer_(memory_.data ? memory_.data + kRun : nullptr),
        decoder_(numbers.how.kind == kTwoLevel ? args.weight.scale_codebook : kNoCodebook) {}

  static int64_t shift_for(const LinearArgs& args) {
    if (args.weight.block_size == args.in_features) return kWholeRow;
    return __builtin_ctzll(args.in_features | args.weight.block_size);
  }

  bool ready() const { return buffer_; }

  // The result is valid until the next call, and a Vec may be loaded from any of its scales.
  const float* of_rows(int64_t row, int64_t rows) const {
    const int64_t first = (first_row_ + row) * stride, count = rows * stride;
    const EncodingKind kind = numbers_.how.kind;
    if (shift != kWholeRow && shift != numbers_.weight.block_shift) {
      repeat(first, count);
    } else if (kind == kTwoLevel) {
      from_two_levels(first, count);
    } else if (kind == kPackedWhole) {
      with_field_bits(numbers_.how.bits, [&](auto bits) { from_fields<bits.value>(first, count); });
    } else if (kind == kTiled) {
      from_tiles(first_row_ + row, rows);
    } else if (Dtype(kind) == kFloat32 && first + count + kSlack <= end_) {
      const float* const stored = static_cast<const float*>(numbers_.stored) + first;
      return prefetch(stored + count, 2 * count), stored;
    } else {
      with_dtype(Dtype(kind), [&](auto element) { return from_floats(first, count, element); });
    }
    store(buffer_ + count, splat(0));
    return buffer_;
  }

  const int64_t shift, stride;

 private:
  static constexpr int kWholeRow = 62;
  static constexpr int kSlack = kLongRun + kRun;  // numbers past the last that may be touched

  void repeat(int64_t first, int64_t count) const {
    const int64_t each = numbers_.weight.block_size >> shift;
    for (int64_t block = first / each, i = 0; i < count; block++) {
      const float scale = numbers_[block];
      for (const int64_t end = lesser(count, (block + 1) * each - first); i < end; i++) {
        buffer_[i] = scale;
      }
    }
  }

  template <class T>
  bool from_floats(int64_t first, int64_t count, T) const {
    const T* const stored = static_cast<const T*>(numbers_.stored) + first;
    for (int64_t i = 0; i < count; i += kLanes)
      store(buffer_ + i, load_first(stored + i, count - i));
    return prefetch(stored + count, count);
  }

  void from_two_levels(int64_t first, int64_t count) const {
    const auto* codes = static_cast<const uint8_t*>(numbers_.stored);
    const float offset = *numbers_.weight.scale_offset;
    prefetch(codes + first + count, count);
    for (int64_t begin = first, end; begin < first + count; begin = end) {
      end = lesser((begin | 255) + 1, first + count);
      const float outer = static_cast<const float*>(numbers_.outer)[begin >> 8];
      for_each_run<kLongRun>(codes, begin, end, [&](const uint8_t* run, int64_t at) {
        Vec values[4];
        decoder_.decode(run, values);
        for (int v = 0; v < 4; v++) {
          store(buffer_ + (at - first) + v * kLanes, values[v] * outer + offset);
        }
      });
    }
  }

  // By whole runs, of which the first may start before the buffer does.
  template <int kBits>
  void from_fields(int64_t first, int64_t count) const {
    const auto* const packed = static_cast<const uint8_t*>(numbers_.stored);
    const auto* const outer = static_cast<const Half*>(numbers_.outer);
    const int64_t end = first + count, outer_shift = numbers_.how.outer_shift;
    const WholeLevels<kBits> levels = {int(numbers_.how.lowest)};
    prefetch(packed + end * kBits / 8, count * kBits / 8);
    if (outer) prefetch(outer + (end >> outer_shift), count >> outer_shift);
    for (int64_t at = first & -kRun; at < end; at += kRun) {
      Vec values[kVecs];
      levels(Run<kBits>(packed, at, end).packed, values);
      if (outer) {  // at least 8 share one, so a Vec has all of a run's
        const int64_t own = at >> outer_shift;
        const Vec factors = load_first(outer + own, ((end - 1) >> outer_shift) + 1 - own);
        for (int v = 0; v < kVecs; v++)
          values[v] *= permute(factors, (lane_numbers() + v * kLanes) >> int(outer_shift));
      }
      for (int v = 0; v < kVecs; v++) store(buffer_ + (at - first) + v * kLanes, values[v]);
    }
  }

  void from_tiles(int64_t first, int64_t rows) const {
    const int64_t size = numbers_.weight.block_size;
    for (int64_t row = 0; row < rows; row++) {
      const float* const tiles = numbers_.tile_row(first + row);
      for (int64_t i = 0; i < stride; i++)
        buffer_[row * stride + i] = tiles[i * size / Numbers::kTile];
    }
  }

  const Numbers numbers_;
  const int64_t first_row_, end_;
  const Buffer<float> memory_;
  float* const buffer_;
  const ByteDecoder decoder_;
};

}  // namespace
}  // namespace kbit
