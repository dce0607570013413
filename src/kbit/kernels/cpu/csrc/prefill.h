// Causal attention over a whole prompt in float32, over the Vec of the including file.
//
// A lane has a query. So both matmuls are outer products with keys and values as they lie, and the
// softmax adds up no lanes. It runs over a span of keys at a time, as in FlashAttention.
#pragma once

#include "rows.h"

namespace kbit {
namespace {

constexpr int kQueries = 2 * kLanes, kKeys = 64, kAtOnce = kRegisters / 4;
using Lanes = Vec[2];

// `sums[r] = fading * sums[r] + the sum over k of a[r * row_stride + k * stride] * x[k]`. Rows from
// `count` on repeat the last.
[[gnu::noinline]] void add_to_lanes(const float* a, int64_t row_stride, int64_t count,
                                    int64_t stride, const Lanes* x, int64_t depth,
                                    const Vec* fading, Lanes* sums) {
  Vec totals[kAtOnce][2] = {};
  int64_t rows[kAtOnce];
  for (int r = 0; r < kAtOnce; r++) rows[r] = lesser(r, count - 1) * row_stride;
  for (int64_t k = 0; k < depth; k++, a += stride) {
    const Vec low = in_register(x[k][0]), high = in_register(x[k][1]);
#pragma GCC unroll 8
    for (int r = 0; r < kAtOnce; r++) {
      const Vec factor = in_register(splat(a[rows[r]]));
      totals[r][0] = fma(factor, low, totals[r][0]), totals[r][1] = fma(factor, high, totals[r][1]);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kAtOnce; r++) {
    for (int v = 0; v < 2; v++)
      sums[r][v] = fading ? fma(sums[r][v], fading[v], totals[r][v]) : totals[r][v];
  }
}

// `memory` has room for twice the head's size, rounded up to kAtOnce.
void attend_queries(const PrefillArgs& args, int64_t row, int64_t head, int64_t first,
                    Lanes* memory) {
  const int64_t size = args.size, count = lesser(kQueries, args.tokens - first);
  const int64_t kv_head = head / (args.heads / args.kv_heads);
  const auto at = [row](const Heads& heads, int64_t own, int64_t token) {
    return heads.start + row * heads.batch_stride + own * heads.head_stride +
           token * heads.token_stride;
  };
  Lanes *const queries = memory, *const sums = memory + size, scores[kKeys];
  for (int64_t i = 0; i < kQueries; i++) {
    const float* const query = at(args.q, head, first + lesser(i, count - 1));
    for (int64_t d = 0; d < size; d++)
      queries[d][i / kLanes][i % kLanes] = query[d] * float(args.scale);
  }
  Lanes top = {splat(-3e38f), splat(-3e38f)}, total = {}, fading;
  for (int64_t begin = 0; begin < first + count; begin += kKeys) {
    const int64_t keys = lesser(kKeys, first + count - begin);
    for (int64_t t = 0; t < keys; t += kAtOnce) {
      add_to_lanes(at(args.k, kv_head, begin + t), args.k.token_stride, keys - t, 1, queries, size,
                   nullptr, scores + t);
    }
    for (int v = 0; v < 2; v++) {
      const Ints last_seen = lane_numbers() + int(first - begin + v * kLanes);
      Vec higher = top[v];
      for (int t = 0; t < keys; t++) {
        scores[t][v] = last_seen >= t ? scores[t][v] : splat(-__builtin_inff());
        higher = scores[t][v] > higher ? scores[t][v] : higher;
      }
      fading[v] = exponential(top[v] - higher), top[v] = higher, total[v] *= fading[v];
      for (int t = 0; t < keys; t++) total[v] += scores[t][v] = exponential(scores[t][v] - higher);
    }
    for (int64_t d = 0; d < size; d += kAtOnce) {
      add_to_lanes(at(args.v, kv_head, begin) + d, 1, size - d, args.v.token_stride, scores, keys,
                   begin ? fading : nullptr, sums + d);
    }
  }
  for (int64_t d = 0; d < size; d++) sums[d][0] /= total[0], sums[d][1] /= total[1];
  for (int64_t i = 0; i < count; i++) {
    float* const out = args.out + ((row * args.tokens + first + i) * args.heads + head) * size;
    for (int64_t d = 0; d < size; d++) out[d] = sums[d][i / kLanes][i % kLanes];
  }
}

bool prefill(const PrefillArgs& args) {
  const int64_t blocks = ceil_div(args.tokens, kQueries);
  const auto attend = [&](int64_t begin, int64_t end) {
    const Buffer<Lanes> memory(2 * args.size + kAtOnce);
    for (int64_t task = begin; memory.data && task < end; task++) {
      const int64_t head = task / blocks, first = (blocks - 1 - task % blocks) * kQueries;
      attend_queries(args, head / args.heads, head % args.heads, first, memory.data);
    }
    return memory.data != nullptr;
  };
  const int64_t cost = kQueries * args.tokens * args.size;
  return parallel_for(args.batch * args.heads * blocks, cost, attend, 1);
}

}  // namespace
}  // namespace kbit
