// Scalar helpers. Each instruction set compiles its own copy of this and of the kernels, so all of
// it has internal linkage and uses no C++ library: the linker must never merge an AVX2 copy of a
// function into the portable path.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "api.h"

namespace kbit {
namespace {

constexpr int kLanes = 8;             // floats in a Vec
constexpr int kRun = 32;              // values decoded at once, which take 4 bytes for each bit
constexpr int kVecs = kRun / kLanes;  // Vecs in a run
constexpr int kRunBytes = kRun / 2;   // of 4-bit codes in a run

constexpr float kRounder = 0x1.8p23f;  // a sum with it is rounded to a whole number

using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

struct Half {
  uint16_t bits;
};

struct BFloat {
  uint16_t bits;
};

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls `body` with a value of the element type.
template <class Body>
bool with_dtype(Dtype dtype, Body body) {
  return dtype == kFloat32 ? body(float{}) : dtype == kFloat16 ? body(Half{}) : body(BFloat{});
}

template <int kValue>
struct Width {
  static constexpr int value = kValue;
};

// Calls `body` with the width of a codebook's indices as a constant.
template <class Body>
void with_bits(int64_t bits, Body body) {
  bits == 4   ? body(Width<4>{})
  : bits == 3 ? body(Width<3>{})
  : bits == 2 ? body(Width<2>{})
              : body(Width<1>{});
}

// The codes of the run from value `first`, of `count` in all. A short last run is padded.
template <int kBits>
struct Run {
  Run(const Weight& weight, int64_t first, int64_t count)
      : packed(weight.codes + first * kBits / 8) {
    if (__builtin_expect(first + kRun > count, 0)) {
      memset(padded, 0, sizeof padded);
      packed = static_cast<uint8_t*>(memcpy(padded, packed, ceil_div((count - first) * kBits, 8)));
    }
  }
  const uint8_t* packed;
  uint8_t padded[4 * kBits];
};

// Calls `body(begin, end)` over [0, count), on several threads if that pays. `cost` is the
// number of values that one item touches.
template <class Body>
bool parallel_for(int64_t count, int64_t cost, Body body) {
  constexpr int64_t kValuesPerThread = 1 << 18;  // about as long as it takes to start one
  const int64_t grain = ceil_div(kValuesPerThread, cost);
  if (!thread_pool || count < 2 * grain) {
    body(0, count);
    return true;
  }
  // Threads take pieces as they go, because cores that are shared differ in speed.
  const int64_t piece = ceil_div(lesser(ceil_div(count, 16), grain < 64 ? 64 : grain), 8) * 8;
  int64_t next = 0;
  auto work = [&] {
    for (int64_t begin; (begin = __atomic_fetch_add(&next, piece, __ATOMIC_RELAXED)) < count;) {
      body(begin, lesser(begin + piece, count));
    }
  };
  const auto call = [](int64_t, int64_t, void* f) { (*static_cast<decltype(work)*>(f))(); };
  return thread_pool(0, count, grain, call, &work) == 0;
}

inline float block_scale(const Weight& weight, int64_t block) {
  if (!weight.outer_scales) return static_cast<const float*>(weight.scales)[block];
  const uint8_t code = static_cast<const uint8_t*>(weight.scales)[block];
  return weight.scale_codebook[code] * weight.outer_scales[block >> 8] + *weight.scale_offset;
}

inline float block_zero(const Weight& weight, int64_t block) {
  return weight.zeros ? weight.zeros[block] : 0;
}

inline int64_t block_of(const Weight& weight, int64_t index) {
  return weight.block_shift < 0 ? index / weight.block_size : index >> weight.block_shift;
}

// A codebook of any width as 16 values.
struct Table {
  explicit Table(const Weight& weight) {
    memcpy(values, weight.codebook, sizeof(float) << weight.bits);
  }
  float values[16] = {};
};

constexpr float kInt8Step = 1.0 / 127;

// Multiplying by `boost` and then by `inverse` divides by a scale, even a subnormal one.
struct Inverse {
  explicit Inverse(float scale)
      : boost(__builtin_fabsf(scale) < 0x1p-64f ? 0x1p64f : 1),
        inverse(scale == 0 ? 0 : 1 / (scale * boost)) {}
  const float boost, inverse;
};

// Calls `body(values, first)` for each run of [begin, end). A short last run is padded with zeros.
template <class T, class Body>
void for_each_run(const T* values, int64_t begin, int64_t end, Body body) {
  for (; begin + kRun <= end; begin += kRun) body(values + begin, begin);
  if (begin < end) {
    T padded[kRun] = {};
    memcpy(padded, values + begin, (end - begin) * sizeof(T));
    body(padded, begin);
  }
}

// Copies the first `count` of `kCount` elements. The usual case is all, which compiles to a store.
template <class T, int kCount>
void copy_first(T* to, const T (&from)[kCount], int64_t count) {
  if (count >= kCount) {
    memcpy(to, from, sizeof from);
  } else {
    memcpy(to, from, count * sizeof(T));
  }
}

// Uninitialised floats on a cache-line boundary. `data` is null if there was no memory.
struct Buffer {
  explicit Buffer(int64_t count)
      : data(static_cast<float*>(aligned_alloc(64, ceil_div(count, 16) * 64))) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { free(data); }
  float* const data;
};

}  // namespace
}  // namespace kbit
