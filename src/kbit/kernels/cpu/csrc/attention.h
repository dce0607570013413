// One new token's attention over a KV cache, over the Vec of the including file.
//
// The cache is cut into spans, so that a few heads still share out among the threads. Each span
// gets a softmax of its own, and these are merged at the end.
#pragma once

#include "rows.h"

namespace kbit {
namespace {

constexpr int kSpan = 128;  // tokens, whose keys stay in the cache for all queries of their group
constexpr float kHidden = -1e30f;  // the score of padding

template <class T>
class Attention {
 public:
  explicit Attention(const AttendArgs& args)
      : args_(args),
        own_(*args.layer),
        size_(args.head_size),
        group_(args.heads / args.kv_heads),
        end_(args.tokens->length + 1),
        begin_(end_ - lesser(own_.window, end_ - own_.first)),
        spans_(ceil_div(end_ - begin_, kSpan)),
        stride_(padded(size_) + kLanes),
        queries_(args.rows * args.heads, size_),
        partials_(args.rows * args.heads * spans_ * stride_),
        scratch_(2 * padded(size_)) {}

  bool run() const {
    if (!queries_.values.data || !partials_.data || !scratch_.data) return false;
    for (int64_t row = 0; row < args_.rows; row++) prepare(row);
    const auto attend = [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; task++) attend_span(task / spans_, task % spans_);
    };
    // A task is long, so threads take them one at a time.
    const int64_t cost = 4 * (group_ + 1) * size_ * lesser(kSpan, end_ - begin_);
    if (!parallel_for(args_.rows * args_.kv_heads * spans_, cost, attend, 1)) return false;
    for (int64_t head = 0; head < args_.rows * args_.heads; head++) merge(head);
    return true;
  }

 private:
  // `kv_head` counts over all rows.
  T* slot(void* cache, int64_t kv_head, int64_t token) const {
    return static_cast<T*>(cache) + (kv_head * own_.capacity + token - own_.first) * size_;
  }

  // A span's weighted values, and after them its top score and the sum of its weights.
  float* partial(int64_t head, int64_t span) const {
    return partials_.data + (head * spans_ + span) * stride_;
  }

  void norm_and_rotate(T* to, const T* head, const Norm& norm, int64_t row) const {
    float *const x = scratch_.data, *const partners = x + padded(size_);
    const Normed<T> normed(head, size_, norm);
    for (int64_t i = 0; i < size_; i += kLanes) store(x + i, normed[i]);
    const int64_t turning = args_.rotary_size, half = turning / 2;
    for (int64_t i = 0; i < half; i++) partners[i] = -x[i + half], partners[i + half] = x[i];
    const T* const cos = static_cast<const T*>(args_.rotary) + 2 * row * turning;
    for (int64_t i = 0, left; (left = turning - i) > 0; i += kLanes) {
      const Vec turned = load(x + i) * load_first(cos + i, left) +
                         load_first(partners + i, left) * load_first(cos + turning + i, left);
      store_first(x + i, turned, left);
    }
    for (int64_t i = 0; i < size_; i += kLanes) store_first(to + i, load(x + i), size_ - i);
  }

  void prepare(int64_t row) const {
    const T* q = static_cast<const T*>(args_.q) + row * args_.q_stride;
    const T* k = static_cast<const T*>(args_.k) + row * args_.k_stride;
    const T* v = static_cast<const T*>(args_.v) + row * args_.v_stride;
    for (int64_t h = 0; h < args_.heads; h++) {
      const int64_t head = row * args_.heads + h;
      T* const rounded = static_cast<T*>(args_.out) + head * size_;  // free until the merge
      norm_and_rotate(rounded, q + h * size_, args_.q_norm, row);
      for (int64_t i = 0; i < size_; i += kLanes)
        store(queries_.at(head) + i, load_first(rounded + i, size_ - i) * args_.scale);
    }
    for (int64_t h = 0; h < args_.kv_heads; h++) {
      const int64_t head = row * args_.kv_heads + h;
      norm_and_rotate(slot(own_.keys, head, end_ - 1), k + h * size_, args_.k_norm, row);
      memcpy(slot(own_.values, head, end_ - 1), v + h * size_, size_ * sizeof(T));
    }
  }

  void attend_span(int64_t kv_head, int64_t span) const {
    const int64_t first = begin_ + span * kSpan, count = lesser(kSpan, end_ - first);
    const T *keys = slot(own_.keys, kv_head, first), *values = slot(own_.values, kv_head, first);
    const bool* mask = args_.tokens->mask + kv_head / args_.kv_heads * args_.tokens->mask_stride;
    float seen[kSpan] = {};
    for (int64_t t = 0; t < count; t++) seen[t] = first + t == end_ - 1 || mask[first + t];
    for (int64_t head = kv_head * group_; head < (kv_head + 1) * group_; head++) {
      float weights[kSpan] = {};
      for (int64_t t = 0; t < count; t += kStrip) {
        if (head == kv_head * group_) prefetch(values + t * size_, kStrip * size_);
        dot_rows(weights + t, queries_.at(head), keys + t * size_, count - t, size_);
      }
      float* const out = partial(head, span);
      softmax(weights, seen, count, out + padded(size_));
      int64_t i = 0;
      for (; i + 4 * kLanes <= size_; i += 4 * kLanes) weigh<4>(out, weights, values, count, i);
      for (; i < size_; i += kLanes) weigh<1>(out, weights, values, count, i);
    }
  }

  // Without the division by the sum.
  void softmax(float* scores, const float* seen, int64_t count, float* top_and_sum) const {
    Vec tops = splat(kHidden), total = splat(0);
    for (int64_t t = 0; t < count; t += kLanes) {
      Vec s = load(scores + t);
      if (args_.softcap) s = (2 * sigmoid(s * (2 / args_.softcap)) - 1) * args_.softcap;
      s = load(seen + t) > 0 ? s : splat(kHidden);
      store(scores + t, s), tops = s > tops ? s : tops;
    }
    float top = kHidden;
    for (int i = 0; i < kLanes; i++) top = tops[i] > top ? tops[i] : top;
    for (int64_t t = 0; t < count; t += kLanes) {
      const Vec weights = exponential(load(scores + t) - top);
      store(scores + t, weights), total += weights;
    }
    top_and_sum[0] = top, top_and_sum[1] = sum(total);
  }

  template <int kCount>
  void weigh(float* out, const float* weights, const T* values, int64_t count, int64_t i) const {
    Vec sums[kCount] = {};
    const int64_t left = kCount > 1 ? kLanes : size_ - i;
    for (int64_t t = 0; t < count; t++) {
      for (int v = 0; v < kCount; v++) {
        const Vec value = load_first(values + t * size_ + i + v * kLanes, left);
        sums[v] = fma(value, splat(weights[t]), sums[v]);
      }
    }
    for (int v = 0; v < kCount; v++) store(out + i + v * kLanes, sums[v]);
  }

  void merge(int64_t head) const {
    const int64_t at = padded(size_);
    const T* const sinks = static_cast<const T*>(args_.sinks);
    const float sink = sinks ? load_first(sinks + head % args_.heads, 1)[0] : kHidden;
    float top = sink;
    for (int64_t s = 0; s < spans_; s++)
      top = partial(head, s)[at] > top ? partial(head, s)[at] : top;
    float total = exponential(splat(sink - top))[0];
    for (int64_t s = 0; s < spans_; s++) {
      float* const own = partial(head, s) + at;
      own[0] = exponential(splat(own[0] - top))[0], total += own[0] * own[1];
    }
    for (int64_t i = 0; i < size_; i += kLanes) {
      Vec all = splat(0);
      for (int64_t s = 0; s < spans_; s++)
        all = fma(load(partial(head, s) + i), splat(partial(head, s)[at]), all);
      store_first(static_cast<T*>(args_.out) + head * size_ + i, all / total, size_ - i);
    }
  }

  const AttendArgs args_;
  const CachedLayer own_;
  const int64_t size_, group_, end_, begin_, spans_, stride_;
  const Widened queries_;
  const Buffer<float> partials_, scratch_;
};

template <class T>
bool run(const AttendArgs& args, T) {
  return Attention<T>(args).run();
}

}  // namespace
}  // namespace kbit
