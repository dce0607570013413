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

// Gives rows a float32 scale for every `1 << shift` columns, however their own are stored.
class RowScales {
 public:
  RowScales(const LinearArgs& args, int64_t most_rows)
      : shift(shift_for(args)),
        stride(shift == kWholeRow ? 1 : args.in_features >> shift),
        weight_(args.weight),
        first_row_(args.first_row),
        buffer_(most_rows * stride + kLongRun),
        decoder_(weight_.outer_scales ? weight_.scale_codebook : kNoCodebook) {}

  static int64_t shift_for(const LinearArgs& args) {
    if (args.weight.block_size == args.in_features) return kWholeRow;
    return __builtin_ctzll(args.in_features | args.weight.block_size);
  }

  bool ready() const { return buffer_.data; }

  // The result is valid until the next call, and a Vec may be loaded from any of its scales.
  const float* of_rows(int64_t row, int64_t rows) const {
    const int64_t first = (first_row_ + row) * stride, count = rows * stride;
    if (shift != kWholeRow && shift != weight_.block_shift) {
      repeat(first, count);
    } else if (weight_.outer_scales) {
      prefetch(static_cast<const uint8_t*>(weight_.scales) + first + count, count);
      decode(first, count);
    } else {
      const float* scales = static_cast<const float*>(weight_.scales) + first;
      memcpy(buffer_.data, scales, count * sizeof(float));
      prefetch(scales + count, count);
    }
    store(buffer_.data + count, splat(0));
    return buffer_.data;
  }

  const int64_t shift, stride;

 private:
  static constexpr int kWholeRow = 62;

  void repeat(int64_t first, int64_t count) const {
    const int64_t each = weight_.block_size >> shift;
    for (int64_t block = first / each, i = 0; i < count; block++) {
      const float scale = block_scale(weight_, block);
      for (const int64_t end = lesser(count, (block + 1) * each - first); i < end; i++) {
        buffer_.data[i] = scale;
      }
    }
  }

  void decode(int64_t first, int64_t count) const {
    const auto* codes = static_cast<const uint8_t*>(weight_.scales);
    const float offset = *weight_.scale_offset;
    for (int64_t begin = first, end; begin < first + count; begin = end) {
      end = lesser((begin | 255) + 1, first + count);
      const float outer = weight_.outer_scales[begin >> 8];
      for_each_run<kLongRun>(codes, begin, end, [&](const uint8_t* run, int64_t at) {
        Vec values[4];
        decoder_.decode(run, values);
        for (int v = 0; v < 4; v++) {
          store(buffer_.data + (at - first) + v * kLanes, values[v] * outer + offset);
        }
      });
    }
  }

  const Weight weight_;
  const int64_t first_row_;
  const Buffer<float> buffer_;
  const ByteDecoder decoder_;
};

}  // namespace
}  // namespace kbit
