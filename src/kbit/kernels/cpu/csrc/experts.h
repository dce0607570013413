// A mixture of experts: routing, the grouped matmul, and the weighted sum of its results.
#pragma once

#include "linear.h"
#include "rows.h"

namespace kbit {
namespace {

constexpr int kMostPairs = 512;  // in a group, so that threads can share an overloaded expert
constexpr int kSlice = 192;      // weight rows: whole strips and tiles of all the matmuls

// Pairs of a row of x and one expert. They are `order[first]` and those after it.
struct Group {
  int64_t expert, first, size;
};

// Multiplies a group by its expert's rows from `begin` to `end`, as a matmul of its own.
bool multiply_group(const GroupedArgs& args, const int64_t* order, Group group, int64_t begin,
                    int64_t end) {
  const LinearArgs& all = args.all;
  const int64_t size = size_of(all.dtype), height = all.out_features / args.count;
  const int64_t in_bytes = all.in_features * size, out_bytes = (end - begin) * size;
  const Buffer<char> x(group.size * in_bytes), y(group.size * out_bytes);
  if (!x.data || !y.data) return false;
  for (int64_t i = 0; i < group.size; i++) {
    const int64_t row = order[group.first + i] / (args.pairs / all.rows);
    memcpy(x.data + i * in_bytes, static_cast<const char*>(all.x) + row * in_bytes, in_bytes);
  }
  LinearArgs own =
      with_weight_rows(all, group.expert * height + begin, group.expert * height + end);
  own.x = x.data, own.y = y.data, own.rows = group.size;
  if (!(args.in_int8 ? KBIT_KERNELS.int8_activation_linear : linear)(&own)) return false;
  for (int64_t i = 0; i < group.size; i++) {
    memcpy(static_cast<char*>(all.y) + (order[group.first + i] * height + begin) * size,
           y.data + i * out_bytes, out_bytes);
  }
  return true;
}

bool grouped(const GroupedArgs* given) {
  const GroupedArgs& args = *given;
  const Buffer<int64_t> order(args.pairs), places(args.count);
  const Buffer<Group> groups(args.pairs / kMostPairs + lesser(args.count, args.pairs));
  if (!order.data || !places.data || !groups.data) return false;

  // A counting sort by expert.
  const auto is_known = [&](int64_t pair) {
    return uint64_t(args.ids[pair]) < uint64_t(args.count);
  };
  memset(places.data, 0, args.count * sizeof(int64_t));
  for (int64_t pair = 0; pair < args.pairs; pair++)
    if (is_known(pair)) places.data[args.ids[pair]]++;
  int64_t count = 0, total = 0;
  for (int64_t expert = 0; expert < args.count; expert++) {
    const int64_t size = places.data[expert];
    places.data[expert] = total;
    for (int64_t parts = ceil_div(size, kMostPairs), i = 0; i < parts; i++) {
      const int64_t begin = size * i / parts, end = size * (i + 1) / parts;
      groups.data[count++] = {expert, total + begin, end - begin};
    }
    total += size;
  }
  const int64_t height = args.all.out_features / args.count;
  const int64_t row_bytes = height * size_of(args.all.dtype);
  for (int64_t pair = 0; pair < args.pairs; pair++) {
    if (is_known(pair)) {
      order.data[places.data[args.ids[pair]]++] = pair;
    } else {
      memset(static_cast<char*>(args.all.y) + pair * row_bytes, 0, row_bytes);
    }
  }
  if (!count) return true;

  // One job for all experts: each alone is too small to share out among many threads.
  const int64_t slices = ceil_div(height, kSlice);
  const auto multiply = [&](int64_t begin, int64_t end) {
    bool succeeded = true;
    is_within_job = true;
    for (int64_t at = begin, next; succeeded && at < end; at = next) {
      const int64_t index = at / slices, start = index * slices;
      next = lesser(end, start + slices);
      succeeded = multiply_group(args, order.data, groups.data[index], (at - start) * kSlice,
                                 lesser((next - start) * kSlice, height));
    }
    is_within_job = false;
    return succeeded;
  };
  return parallel_for(count * slices, total / count * kSlice * args.all.in_features, multiply, 1);
}

// The first place of the largest value, which is then taken out of the running.
inline int64_t take_largest(float* values, int64_t count, float* largest) {
  int64_t best = 0;
  for (int64_t i = 1; i < count; i++) best = values[i] > values[best] ? i : best;
  *largest = values[best], values[best] = -__builtin_inff();
  return best;
}

// Turns a row's logits into scores, and chooses. `spare` has room for two more such rows.
void choose_experts(const RouteArgs& args, float* scores, float* spare, int64_t row) {
  const int64_t count = args.count, size = count / args.groups;
  float top = scores[0], total = 0, ignored;
  for (int64_t i = 1; i < count; i++) top = scores[i] > top ? scores[i] : top;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec logits = load(scores + i);
    store(scores + i, args.by_sigmoid ? sigmoid(logits) : exponential(logits - top));
  }
  for (int64_t i = 0; i < count; i++) total += scores[i];
  float *const choices = spare, *const merits = spare + count;
  for (int64_t i = 0; i < count; i++) {
    if (!args.by_sigmoid) scores[i] /= total;
    choices[i] = scores[i] + (args.correction ? args.correction[i] : 0);
  }
  if (args.kept_groups < args.groups) {
    for (int64_t group = 0; group < args.groups; group++) {
      float *const own = choices + group * size, first, second;
      const int64_t a = take_largest(own, size, &first), b = take_largest(own, size, &second);
      own[b] = second, own[a] = first, merits[group] = first + second;
    }
    for (int64_t i = 0; i < args.kept_groups; i++) take_largest(merits, args.groups, &ignored);
    for (int64_t i = 0; i < count; i++)
      if (merits[i / size] != -__builtin_inff()) choices[i] = -__builtin_inff();
  }
  int64_t* const ids = args.ids + row * args.top_k;
  float chosen = 1e-20f;
  for (int64_t k = 0; k < args.top_k; k++)
    chosen += scores[ids[k] = take_largest(choices, count, &ignored)];
  for (int64_t k = 0; k < args.top_k; k++)
    args.out[row * args.top_k + k] = scores[ids[k]] * args.factor / (args.normalized ? chosen : 1);
}

template <class T>
bool run(const RouteArgs args, T) {
  const Widened x(args.rows, args.width), logits(args.rows, args.count);
  const Buffer<float> spare(2 * args.count);
  if (!x.fill(static_cast<const T*>(args.x)) || !logits.values.data || !spare.data) return false;
  const bool succeeded = with_dtype(args.own_dtype, [&](auto element) {
    using W = decltype(element);
    const auto keep = [&](Vec sums, int64_t row, int64_t first, int64_t count) {
      if (args.bias) sums += load_first(static_cast<const W*>(args.bias) + first, count);
      store(logits.at(row) + first, sums);
    };
    return multiply_dense(x, static_cast<const W*>(args.weight), args.count, keep);
  });
  for (int64_t row = 0; succeeded && row < args.rows; row++)
    choose_experts(args, logits.at(row), spare.data, row);
  return succeeded;
}

template <class T>
bool run(const CombineArgs args, T) {
  const int64_t width = args.width;
  return parallel_for(args.rows, 8 * args.top_k * width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row++) {
      const T* const gate = static_cast<const T*>(args.shared_gate);
      const float share = gate ? sigmoid(load_first(gate + row, 1))[0] : 1;
      for (int64_t i = 0, left; (left = width - i) > 0; i += kLanes) {
        const T* const shared = static_cast<const T*>(args.shared);
        Vec sums = shared ? load_first(shared + row * width + i, left) * share : splat(0);
        for (int64_t pair = row * args.top_k; pair < (row + 1) * args.top_k; pair++) {
          const Vec own = load_first(static_cast<const T*>(args.x) + pair * width + i, left);
          sums = fma(own, splat(args.weights[pair]), sums);
        }
        store_first(static_cast<T*>(args.out) + row * width + i, sums, left);
      }
    }
  });
}

}  // namespace
}  // namespace kbit
