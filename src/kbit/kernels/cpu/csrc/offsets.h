// The matmul with zero points or offsets. They are the same all over a block, so their part of the
// product is a small matmul with the sums of x over each block, and any kernel serves for the rest.
#pragma once

#include "rows.h"

namespace kbit {
namespace {

// For each of `count` rows, padded to whole Vecs: what its blocks add to `levels * scale`.
inline void find_offsets(const Weight& weight, float middle, const float* scales,
                         const float* zeros, int64_t count, int64_t blocks, float* out) {
  const float by_zero = weight.offset_sign, unit = weight.unit;
  for (int64_t row = 0; row < count; row++, scales += blocks, zeros += blocks) {
    for (int64_t i = 0; i < blocks; i += kLanes, out += kLanes) {
      const Vec scale = load(scales + i), zero = load(zeros + i);
      const Vec offset = by_zero ? fma(scale, splat(middle), zero * by_zero) : zero * scale * -unit;
      store(out, lane_numbers() < int(blocks - i) ? offset : splat(0));
    }
  }
}

// Writes y from `products`, which lack the offsets and the bias.
template <class T>
bool add_offsets(const LinearArgs& args, float middle, const Widened& sums, const float* products) {
  constexpr int kBatch = 16;
  const int64_t height = args.out_features, blocks = sums.width, stride = padded(blocks);
  const auto add = [&](int64_t begin, int64_t end) {
    const RowScales scales(args, kBatch), zeros(args, kBatch, Numbers::zeros_of(args.weight));
    const Buffer<float> offsets(kBatch * stride);
    if (!scales.ready() || !zeros.ready() || !offsets.data) return false;
    for (int64_t first = begin; first < end; first += kBatch) {
      const int64_t count = lesser(kBatch, end - first);
      find_offsets(args.weight, middle, scales.of_rows(first, count), zeros.of_rows(first, count),
                   count, blocks, offsets.data);
      for (int64_t row = 0; row < args.rows; row++) {
        float totals[kBatch] = {};
        memcpy(totals, products + row * height + first, count * sizeof(float));
        for (int64_t r = 0; r < count; r += kStrip)
          dot_rows(totals + r, sums.at(row), offsets.data + r * stride, count - r, stride);
        finish<T>(args.y, args.bias, totals, row * height, first, count);
      }
    }
    return true;
  };
  return parallel_for(height, (args.rows + 8) * stride, add, kBatch);
}

template <class T, class Multiply>
bool multiply_with_offsets(const LinearArgs& args, Multiply multiply) {
  const int64_t width = args.in_features, shift = RowScales::shift_for(args);
  const int64_t size = lesser(width, int64_t{1} << shift);
  const Buffer<float> x(args.rows * width), products(args.rows * args.out_features);
  const Widened sums(args.rows, width / size);
  if (!x.data || !products.data || !sums.values.data) return false;
  const auto widen = [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row++) {
      memset(sums.at(row), 0, padded(sums.width) * sizeof(float));
      for (int64_t block = 0, at = row * width; block < sums.width; block++, at += size) {
        Vec total = splat(0);
        for (int64_t i = 0; i < size; i += kLanes) {
          const Vec v = load_first(static_cast<const T*>(args.x) + at + i, size - i);
          store_first(x.data + at + i, v, size - i), total += v;
        }
        sums.at(row)[block] = sum(total);
      }
    }
  };
  LinearArgs plain = args;
  plain.x = x.data, plain.y = products.data, plain.bias = nullptr, plain.dtype = kFloat32;
  plain.weight.zeros = nullptr;
  // Unsigned levels are centred, or the two parts would be far larger than their sum.
  float centred[256];
  const float middle = args.weight.offset_sign ? 1 << (args.weight.bits - 1) : 0;
  if (middle) {
    for (int code = 0; code < 2 * middle; code++)
      centred[code] = args.weight.codebook[code] - middle;
    plain.weight.codebook = centred;
  }
  return parallel_for(args.rows, 4 * width, widen) && multiply(plain) &&
         add_offsets<T>(args, middle, sums, products.data);
}

}  // namespace
}  // namespace kbit
