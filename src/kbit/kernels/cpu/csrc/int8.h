// Row-wise int8 codes and their matmul, over the Vec of the including file.
#pragma once

#include "linear.h"

namespace kbit {
namespace {

// Each lane's code is in its low byte.
inline Bits round_to_int8(Vec v, const Inverse& by) {
  v = v * by.boost * (by.inverse * 127);
  v = v == v ? v : splat(0);
  v = v > -127 ? v : splat(-127);
  return Bits((v < 127 ? v : splat(127)) + kRounder);
}

template <class T>
void quantize_row(const QuantizeRowsArgs args, int64_t row) {
  const T* values = static_cast<const T*>(args.values) + row * args.width;
  const auto widen = [&](const T* run, int64_t first, Vec(&wide)[4]) {
    for (int v = 0; v < 4; v++) wide[v] = load(run + v * kLanes);
    if (args.threshold == 0) return;
    const float threshold = args.threshold;
    if (largest_magnitude(run, kLongRun) < threshold) return;
    float flat[kLongRun];
    memcpy(flat, wide, sizeof flat);
    for (int i = 0; i < lesser(kLongRun, args.width - first); i++) {
      if (!(__builtin_fabsf(flat[i]) >= threshold)) continue;
      flat[i] = 0;
      __atomic_store_n(args.outliers + first + i, true, __ATOMIC_RELAXED);
    }
    memcpy(wide, flat, sizeof flat);
  };
  if (args.find_scales) {
    Vec largest = splat(0);
    for_each_run<kLongRun>(values, 0, args.width, [&](const T* run, int64_t first) {
      Vec wide[4];
      widen(run, first, wide);
      for (Vec v : wide) largest = max_magnitude(largest, v);
    });
    args.scales[row] = max_magnitude(largest);
  }
  const Inverse by(args.scales[row]);
  auto* const to = reinterpret_cast<uint8_t*>(args.codes) + row * args.width;
  for_each_run<kLongRun>(values, 0, args.width, [&](const T* run, int64_t first) {
    Vec wide[4];
    widen(run, first, wide);
    Bits rounded[4];
    for (int v = 0; v < 4; v++) rounded[v] = round_to_int8(wide[v], by);
    uint8_t codes[kLongRun];
    store_low_bytes(codes, rounded);
    copy_first(to + first, codes, args.width - first);
  });
}

bool quantize_rows(const QuantizeRowsArgs* args) {
  return with_dtype(args->dtype, [&](auto element) {
    return parallel_for(args->rows, args->width, [&](int64_t begin, int64_t end) {
      for (; begin < end; begin++) quantize_row<decltype(element)>(*args, begin);
    });
  });
}

// The blocking is linear.h's, with 16-bit integers: twice the columns fit in the same caches.
constexpr int kIntPanel = 2 * kPanel;

// Compilers turn these sums into the instruction that multiplies and adds pairs of 16-bit integers.
inline void dot_integers(const int16_t* a, const int16_t* next_a, const int16_t* strip,
                         int64_t width, int32_t* sums, int32_t* next_sums) {
  int32_t first[kStrip] = {}, second[kStrip] = {};
  for (int64_t k = 0; k < width; k++) {
    for (int r = 0; r < kStrip; r++) {
      first[r] += a[k] * strip[r * kIntPanel + k];
      second[r] += next_a[k] * strip[r * kIntPanel + k];
    }
  }
  for (int r = 0; r < kStrip; r++) sums[r] += first[r], next_sums[r] += second[r];
}

template <class T>
void write_scaled(const Int8MatmulArgs& args, const int32_t* sums, int64_t row, int64_t first,
                  int64_t count) {
  float scaled[kStrips * kStrip] = {};
  const float a_scale = args.a_scales[row] * kInt8Step;
  for (int64_t i = 0; i < count; i++) {
    const float addend = args.addend ? args.addend[row * args.height + first + i] : 0;
    scaled[i] = (sums[i] * a_scale + addend) * (args.b_scales[first + i] * kInt8Step);
  }
  finish<T>(args.y, args.bias, scaled, row * args.height, first, count);
}

template <class T>
void multiply_integers(const Int8MatmulArgs args, const int16_t* wide, int64_t begin, int64_t end) {
  alignas(64) int16_t strip[kStrip * kIntPanel];
  int32_t sums[kBand][kStrips * kStrip];
  static_assert(kBand % 2 == 0, "an odd last row has a spare one to pair with");
  for (int64_t band = 0; band < args.rows; band += kBand) {
    const int64_t rows = lesser(kBand, args.rows - band);
    for (int64_t first = begin; first < end; first += kStrips * kStrip) {
      const int64_t count = lesser(kStrips * kStrip, end - first);
      memset(sums, 0, sizeof sums);
      for (int64_t column = 0; column < args.width; column += kIntPanel) {
        const int64_t width = lesser(kIntPanel, args.width - column);
        const int16_t* a = wide + column * args.rows + band * width;
        for (int64_t at = 0; at < count; at += kStrip) {
          for (int r = 0; r < kStrip; r++) {
            const int8_t* b =
                args.b + lesser(first + at + r, args.height - 1) * args.width + column;
            for (int64_t k = 0; k < width; k++) strip[r * kIntPanel + k] = b[k];
          }
          for (int64_t m = 0; m < rows; m += 2) {
            const int16_t* next = a + lesser(m + 1, rows - 1) * width;
            dot_integers(a + m * width, next, strip, width, sums[m] + at, sums[m + 1] + at);
          }
        }
      }
      for (int64_t m = 0; m < rows; m++) {
        if (args.a_scales) {
          write_scaled<T>(args, sums[m], band + m, first, count);
        } else {
          memcpy(static_cast<int32_t*>(args.y) + (band + m) * args.height + first, sums[m],
                 4 * count);
        }
      }
    }
  }
}

bool int8_matmul(const Int8MatmulArgs* arguments) {
  const Int8MatmulArgs args = *arguments;
  const Buffer<int16_t> buffer(args.rows * args.width);
  int16_t* wide = buffer.data;
  const auto widen = [=](int64_t begin, int64_t end) {
    for (int64_t column = 0; column < args.width; column += kIntPanel) {
      const int64_t width = lesser(kIntPanel, args.width - column);
      for (int64_t row = begin; row < end; row++) {
        int16_t* panel = wide + column * args.rows + row * width;
        for (int64_t k = 0; k < width; k++) panel[k] = args.a[row * args.width + column + k];
      }
    }
  };
  return wide && parallel_for(args.rows, args.width, widen) &&
         with_dtype(args.dtype, [&](auto element) {
           return parallel_for(args.height, args.rows * args.width,
                               [&](int64_t begin, int64_t end) {
                                 multiply_integers<decltype(element)>(args, wide, begin, end);
                               });
         });
}

}  // namespace
}  // namespace kbit
