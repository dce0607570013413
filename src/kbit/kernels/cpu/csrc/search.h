// The choice among each block's candidate scales, as in reference/search.py.
#pragma once

#include "encoders.h"

namespace kbit {
namespace {

#ifdef KBIT_NEON
constexpr int kSummedLanes = 8;  // as in AVX2, so that both choose the same scales
#else
constexpr int kSummedLanes = kLanes;
#endif

template <class Round>
void search_blocks(const SearchArgs args, int64_t begin, int64_t end, Round round) {
  for (int64_t block = begin; block < end; block++) {
    const float* x = args.blocks + block * args.size;
    const float* weights = args.weights ? args.weights + block * args.size : nullptr;
    const float first = args.candidates[block], zero = args.zeros ? args.zeros[block] : 0;
    float best = first, least = __builtin_inff();
    for (int64_t attempt = 0; attempt < args.tries; attempt++) {
      const float scale = args.candidates[attempt * args.count + block], inverse = 1 / scale;
      float sums[4] = {};
      for (int part = 0; part < kSummedLanes; part += kLanes) {
        Vec errors = {}, alongs = {}, norms = {};
        for (int64_t i = part; i < args.size; i += kSummedLanes) {
          const Vec scaled = fma(load(x + i), splat(inverse), splat(zero)), rounded = round(scaled);
          const Vec residual = scaled - rounded, level = rounded - zero;
          const Vec weight = weights ? load(weights + i) : splat(1);
          errors = fma(residual * weight, residual, errors);
          alongs = fma(residual * weight, level, alongs);
          norms = fma(level * weight, level, norms);
        }
        add_sums(sums, errors, alongs, norms, norms);
      }
      const float correction = args.refit && sums[2] > 0 ? sums[1] / sums[2] : 0;
      const float error = (sums[0] - correction * sums[1]) * (scale / first) * (scale / first);
      best = error < least ? scale + scale * correction : best;
      least = error < least ? error : least;
    }
    args.out[block] = best;
  }
}

bool best_scales(const SearchArgs* args) {
#if KBIT_LANES > 8
  // Sums in another order could choose other scales, and a model should not depend on its host.
  return avx2_kernels.best_scales(args);
#else
  return parallel_for(args->count, args->size * args->tries, [&](int64_t begin, int64_t end) {
    if (args->whole) {
      const Vec lowest = splat(args->values[0]), highest = splat(args->values[args->levels - 1]);
      return search_blocks(*args, begin, end, [=](Vec v) {
        v = v < lowest ? lowest : v;
        return (v > highest ? highest : v) + kRounder - kRounder;
      });
    }
    float values[16], boundaries[16];
    for (int i = 0; i < 16; i++) {
      values[i] = args->values[lesser(i, args->levels - 1)];
      boundaries[i] = i + 1 < args->levels ? args->boundaries[i] : __builtin_inff();
    }
    const Encoder encoder(boundaries);
    search_blocks(*args, begin, end, [&](Vec v) { return pick<16>(values, encoder.position(v)); });
  });
#endif
}

}  // namespace
}  // namespace kbit
