// Fake quantization and its gradients, as in reference/rounding.py.
#pragma once

namespace kbit {
namespace {

// Rounds [begin, end), which lies in one block. With a gradient, it returns their sum's share.
template <class T, bool kBackward>
float round_piece(const RoundingArgs args, int64_t block, int64_t begin, int64_t end) {
  const float scale = args.scales ? args.scales[block] : args.grid.scale;
  const float divisor = scale == 0 ? __builtin_inff() : scale;
  const float zero = args.zeros ? args.zeros[block] : 0;
  const Vec lowest = splat(args.grid.lowest - zero), highest = splat(args.grid.highest - zero);
  Vec total = splat(0);
  const auto step = [&](const T* x, const T* grad, T* out) {
    const Vec scaled = load(x) / divisor;
    // What is too large for kRounder is clipped anyway.
    const Vec rounded = args.grid.signs ? scaled : scaled + kRounder - kRounder;
    Vec level = rounded < lowest ? lowest : rounded;
    level = level > highest ? highest : level;
    const auto kept = level == rounded;
    if (args.grid.signs) level = scaled >= 0 ? highest : scaled < 0 ? lowest : scaled;
    if (!kBackward) return store(out, level * scale);
    total += load(grad) * (args.grid.signs ? level : level - (kept ? scaled : splat(0)));
    if (args.out) store(out, kept ? load(grad) : splat(0));
  };
  const T* x = static_cast<const T*>(args.x);
  const T* grad = kBackward ? static_cast<const T*>(args.grad) : x;
  T* out = static_cast<T*>(args.out);
  for (; begin + kLanes <= end; begin += kLanes)
    step(x + begin, grad + begin, out ? out + begin : out);
  if (begin < end) {
    T last[3][kLanes] = {};
    memcpy(last[0], x + begin, (end - begin) * sizeof(T));
    memcpy(last[1], grad + begin, (end - begin) * sizeof(T));
    step(last[0], last[1], last[2]);
    if (out) copy_first(out + begin, last[2], end - begin);
  }
  return sum(total) * scale;
}

bool round_to_grid(const RoundingArgs* args) {
  const int64_t size = args->block_size, pieces = ceil_div(size, args->piece);
  return with_dtype(args->dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t items = ceil_div(args->count, size) * pieces;
    return parallel_for(items, lesser(size, args->piece), [&](int64_t first, int64_t last) {
      for (int64_t item = first; item < last; item++) {
        const int64_t block = item / pieces, begin = block * size + item % pieces * args->piece;
        const int64_t end = lesser(lesser(begin + args->piece, (block + 1) * size), args->count);
        if (args->grad) {
          args->sums[item] = round_piece<T, true>(*args, block, begin, end);
        } else {
          round_piece<T, false>(*args, block, begin, end);
        }
      }
    });
  });
}

}  // namespace
}  // namespace kbit
