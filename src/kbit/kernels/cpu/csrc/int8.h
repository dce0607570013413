// Row-wise int8 codes and their matmul, over the Vec of the including file.
#pragma once

#include "strips.h"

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

// A level of zero in every byte, as add_products takes it.
inline Ints zero_levels() { return Ints(Bits{} + kLevelBias * 0x01010101u); }

// Sums are unsigned because they may wrap around until their offsets are added.
struct InBytes {
  using Input = Factor;
  using Sums = Bits;
  static constexpr int kColumns = sizeof(Ints), kRows = kRegisters < 32                  ? 2
                                                        : sizeof(Factor) == sizeof(Ints) ? 6
                                                                                         : 4;
  static Bits add(Bits sums, Vec weights, const Factor& x) {
    return Bits(add_products(Ints(sums), Ints(weights), x));
  }
};

template <class T>
void write_scaled(const Int8MatmulArgs& args, const uint32_t* sums, int64_t row, int64_t first,
                  int64_t count) {
  float scaled[kGroupRows];
  store(scaled + (count - 1) / kLanes * kLanes, splat(0));
  const float a_scale = args.a_scales[row] * kInt8Step;
  for (int64_t i = 0; i < count; i++) {
    const float addend = args.addend ? args.addend[row * args.height + first + i] : 0;
    scaled[i] = (int32_t(sums[i]) * a_scale + addend) * (args.b_scales[first + i] * kInt8Step);
  }
  finish<T>(args.y, args.bias, scaled, row * args.height, first, count);
}

bool int8_matmul(const Int8MatmulArgs* arguments) {
  const Int8MatmulArgs args = *arguments;
  const Panels<InBytes> a(args.rows, args.width);
  const Buffer<uint32_t> offsets(args.rows);
  const auto input = [=](int64_t row, int64_t column) {
    const auto* codes = reinterpret_cast<const uint8_t*>(args.a) + row * args.width;
    return Factor(read<Ints>(Run<8, sizeof(Ints)>(codes, column, args.width).packed));
  };
  const auto find_offsets = [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row++) {
      Ints sums = {};
      for (int64_t k = 0; k < args.width; k += sizeof(Ints))
        sums = add_products(sums, zero_levels(), input(row, k));
      offsets.data[row] = 0;
      for (int i = 0; i < kLanes; i++) offsets.data[row] -= sums[i];
    }
  };
  if (!offsets.data || !a.fill(input) || !parallel_for(args.rows, args.width, find_offsets))
    return false;

  const Codes<8, sizeof(Ints)> b = {reinterpret_cast<const uint8_t*>(args.b), args.height,
                                    args.width};
  const auto decode = [](const uint8_t* codes, int64_t, int64_t, Vec(&values)[1]) {
    values[0] = Vec(read<Ints>(codes) ^ zero_levels());
  };
  const auto finish_row = [&](uint32_t* sums, int64_t row, int64_t first, int64_t count) {
    for (int64_t i = 0, offset = offsets.data[row]; i < count; i++) sums[i] += offset;
    if (!args.a_scales) {
      memcpy(static_cast<int32_t*>(args.y) + row * args.height + first, sums, 4 * count);
      return;
    }
    with_dtype(args.dtype, [&](auto element) {
      write_scaled<decltype(element)>(args, sums, row, first, count);
      return true;
    });
  };
  const auto multiply = [&](int64_t begin, int64_t end) {
    multiply_strips(a, b, begin, end, [&](int64_t, int64_t) { return decode; }, finish_row);
  };
  return parallel_for(args.height, ceil_div(args.rows, 2) * args.width, multiply, 4 * kStrip);
}

}  // namespace
}  // namespace kbit
