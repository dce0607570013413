// The rotary embedding of whole sequences, and the gradients of the norm and the gated activation.
#pragma once

#include "rows.h"

namespace kbit {
namespace {

template <class T>
bool run(const RotateArgs args, T) {
  const int64_t half = args.turning / 2, width = args.heads * args.size;
  return parallel_for(args.batch * args.tokens, 4 * width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row++) {
      const float* cos = args.turns + row % (args.tables * args.tokens) * 2 * args.turning;
      const float* low_sin = cos + args.turning + (args.backward ? half : 0);
      const float* high_sin = cos + args.turning + (args.backward ? 0 : half);
      const float sign = args.backward ? -1 : 1;
      const T* x = static_cast<const T*>(args.x) + row / args.tokens * args.batch_stride +
                   row % args.tokens * args.token_stride;
      T* out = static_cast<T*>(args.out) + row * width;
      for (int64_t head = 0; head < args.heads; head++, x += args.head_stride, out += args.size) {
        for (int64_t i = 0, left; (left = half - i) > 0; i += kLanes) {
          const auto at = [&](const auto* values) { return load_first(values + i, left); };
          const Vec low = at(x), high = at(x + half);
          store_first(out + i, low * at(cos) - high * at(low_sin) * sign, left);
          store_first(out + half + i, high * at(cos + half) + low * at(high_sin) * sign, left);
        }
        for (int64_t i = args.turning; i < args.size; i++) out[i] = x[i];
      }
    }
  });
}

template <class T>
bool run(const NormGradientArgs args, T) {
  const int64_t width = args.width;
  return parallel_for(args.rows, 8 * width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row++) {
      const auto at = [&](const void* values, int64_t first, int64_t i) {
        return load_first(static_cast<const T*>(values) + first + i, width - i);
      };
      const auto x = [&](int64_t i) { return at(args.x, row * width, i); };
      const auto grad = [&](int64_t i) {
        return at(args.grad, row * width, i) * (at(args.norm.weight, 0, i) + args.norm.offset);
      };
      Vec squares = splat(0), products = splat(0);
      for (int64_t i = 0; i < width; i += kLanes)
        squares = fma(x(i), x(i), squares), products = fma(x(i), grad(i), products);
      const float inverse = 1 / __builtin_sqrtf(sum(squares) / width + args.norm.eps);
      const float along = inverse * inverse * (sum(products) / width);
      T* const out = static_cast<T*>(args.out) + row * width;
      for (int64_t i = 0; i < width; i += kLanes)
        store_first(out + i, (grad(i) - x(i) * along) * inverse, width - i);
    }
  });
}

template <class T>
bool run(const GateGradientArgs args, T) {
  const int64_t width = args.width;
  return parallel_for(args.rows, 16 * width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row++) {
      for (int64_t i = 0, left; (left = width - i) > 0; i += kLanes) {
        const auto at = [&](const void* values, int64_t stride) {
          return load_first(static_cast<const T*>(values) + row * stride + i, left);
        };
        const auto put = [&](void* to, Vec values) {
          store_first(static_cast<T*>(to) + row * width + i, values, left);
        };
        const Vec x = at(args.x, args.x_stride), up = at(args.up, args.up_stride);
        const Vec grad = at(args.grad, width), bend = args.cubic * x * x;
        const Vec share = sigmoid(x * (args.linear + bend)), active = x * share;
        put(args.out, active * up);
        put(args.up_grad, active * grad);
        put(args.x_grad, (share + active * (1 - share) * (args.linear + 3 * bend)) * up * grad);
      }
    }
  });
}

}  // namespace
}  // namespace kbit
