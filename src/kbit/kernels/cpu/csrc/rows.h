// RMSNorm, the gated activation and matmuls with float weights, over the including file's Vec.
#pragma once

#include "matmul.h"

namespace kbit {
namespace {

inline int64_t padded(int64_t count) { return ceil_div(count, kLanes) * kLanes; }

// Within 2e-7, and exactly 0 from -87 down. Above 88 it stays at that value.
inline Vec exponential(Vec x) {
  const Vec within = x > 88 ? splat(88) : x < -87 ? splat(-87) : x;
  const Vec shifted = within * 1.442695041f + kRounder, whole = shifted - kRounder;
  const Vec rest = fma(whole, splat(2.12194440e-4f), fma(whole, splat(-0.693359375f), within));
  constexpr float kTerms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  Vec series = splat(1.0f / 720);
  for (float term : kTerms) series = fma(series, rest, splat(term));
  return x <= -87 ? splat(0) : series * Vec((Bits(shifted) + 127) << 23);
}

inline Vec sigmoid(Vec x) { return 1 / (1 + exponential(-x)); }

// A row's values under a norm, or as they are if that has no weight.
template <class T>
class Normed {
 public:
  Normed(const T* x, int64_t width, const Norm& norm) : x_(x), width_(width), norm_(norm) {
    if (!norm.weight) return;
    Vec squares = splat(0);
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec v = load_first(x + i, width - i);
      squares = fma(v, v, squares);
    }
    inverse_ = 1 / __builtin_sqrtf(sum(squares) / width + norm.eps);
  }

  Vec operator[](int64_t i) const {
    const Vec v = load_first(x_ + i, width_ - i);
    if (!norm_.weight) return v;
    const Vec weight = load_first(static_cast<const T*>(norm_.weight) + i, width_ - i);
    return v * inverse_ * (weight + norm_.offset);
  }

 private:
  const T* const x_;
  const int64_t width_;
  const Norm norm_;
  float inverse_ = 1;
};

template <class T>
bool run(const AddNormArgs args, T) {
  const int64_t width = args.width;
  return parallel_for(args.rows, 8 * width, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin * width; at < end * width; at += width) {
      T* const x = static_cast<T*>(args.x) + at;
      if (args.delta) {
        const Normed<T> delta(static_cast<const T*>(args.delta) + at, width, args.delta_norm);
        for (int64_t i = 0; i < width; i += kLanes)
          store_first(x + i, load_first(x + i, width - i) + delta[i] * float(args.factor),
                      width - i);
      }
      const Normed<T> normed(x, width, args.norm);
      for (int64_t i = 0; i < width; i += kLanes)
        store_first(static_cast<T*>(args.out) + at + i, normed[i], width - i);
    }
  });
}

// As `load_first`, from every `stride`th element.
template <class T>
Vec load_spaced(const T* from, int64_t stride, int64_t count) {
  if (stride == 1) return load_first(from, count);
  T gathered[kLanes] = {};
  for (int64_t i = 0; i < lesser(count, kLanes); i++) gathered[i] = from[i * stride];
  return load(gathered);
}

template <class T>
bool run(const GateArgs args, T) {
  const int64_t step = args.column_stride;
  const Vec limit = splat(args.limit);
  return parallel_for(args.rows, 8 * args.width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row++) {
      const T* gate = static_cast<const T*>(args.x) + row * args.x_stride;
      const T* up = static_cast<const T*>(args.up) + row * args.up_stride;
      for (int64_t i = 0, left; (left = args.width - i) > 0; i += kLanes) {
        Vec x = load_spaced(gate + i * step, step, left),
            y = load_spaced(up + i * step, step, left);
        x = x > limit ? limit : x, y = y > limit ? limit : y < -limit ? -limit : y;
        y = x * sigmoid(x * (args.linear + args.cubic * x * x)) * (y + args.shift);
        store_first(static_cast<T*>(args.out) + row * args.width + i, y, left);
      }
    }
  });
}

// Adds to `sums` the products of `x`, which is padded with zeros, and up to four rows.
template <class W>
[[gnu::always_inline]] inline void dot_rows(float* sums, const float* x, const W* rows,
                                            int64_t count, int64_t width) {
  const W* row[kStrip];
  for (int r = 0; r < kStrip; r++) row[r] = rows + lesser(r, count - 1) * width;
  Vec totals[kStrip] = {};
  int64_t k = 0;
  for (; k + kLanes <= width; k += kLanes) {
    prefetch(rows + kStrip * (width + k) + kPrefetch / sizeof(W), kStrip * kLanes);
    for (int r = 0; r < kStrip; r++) totals[r] = fma(load(row[r] + k), load(x + k), totals[r]);
  }
  for (int r = 0; k < width && r < kStrip; r++)
    totals[r] = fma(load_first(row[r] + k, width - k), load(x + k), totals[r]);
  add_sums(sums, totals[0], totals[1], totals[2], totals[3]);
}

// Rows in float32, each padded with zeros to whole Vecs.
struct Widened {
  Widened(int64_t rows, int64_t width) : rows(rows), width(width), values(rows * padded(width)) {}

  template <class T>
  bool fill(const T* x) const {
    for (int64_t row = 0; values.data && row < rows; row++) {
      for (int64_t i = 0; i < width; i += kLanes)
        store(at(row) + i, load_first(x + row * width + i, width - i));
    }
    return values.data;
  }

  float* at(int64_t row) const { return values.data + row * padded(width); }

  const int64_t rows, width;
  const Buffer<float> values;
};

// `take(sums, row, first, count)` gets a Vec of a row of x @ weight.T, of which `count` are real.
template <class W, class Take>
bool multiply_dense(const Widened& x, const W* weight, int64_t height, Take take) {
  const auto multiply = [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kLanes) {
      const int64_t count = lesser(kLanes, end - first);
      for (int64_t row = 0; row < x.rows; row++) {
        float sums[kLanes] = {};
        for (int64_t r = 0; r < count; r += kStrip)
          dot_rows(sums + r, x.at(row), weight + (first + r) * x.width, count - r, x.width);
        take(load(sums), row, first, count);
      }
    }
  };
  return parallel_for(height, x.rows * x.width, multiply, kLanes);
}

template <class T>
bool run(const DenseArgs args, T) {
  const Widened x(args.rows, args.width);
  const auto take = [&](Vec sums, int64_t row, int64_t first, int64_t count) {
    if (args.bias) sums += load_first(static_cast<const T*>(args.bias) + first, count);
    store_first(static_cast<T*>(args.out) + row * args.height + first, sums, count);
  };
  return x.fill(static_cast<const T*>(args.x)) &&
         multiply_dense(x, static_cast<const T*>(args.weight), args.height, take);
}

template <class T>
bool run(const AdaptArgs args, T) {
  const Widened x(args.rows, args.width), inner(args.rows, args.rank);
  const auto keep = [&](Vec sums, int64_t row, int64_t first, int64_t count) {
    store(inner.at(row) + first,
          lane_numbers() < int(count) ? sums * float(args.factor) : splat(0));
  };
  const auto add = [&](Vec sums, int64_t row, int64_t first, int64_t count) {
    T* const out = static_cast<T*>(args.out) + row * args.height + first;
    store_first(out, load_first(out, count) + sums, count);
  };
  return x.fill(static_cast<const T*>(args.x)) && inner.values.data &&
         with_dtype(args.own_dtype, [&](auto element) {
           using W = decltype(element);
           return multiply_dense(x, static_cast<const W*>(args.down), args.rank, keep) &&
                  multiply_dense(inner, static_cast<const W*>(args.up), args.height, add);
         });
}

}  // namespace
}  // namespace kbit
