// Helpers. Each instruction set compiles its own copy of this and of the kernels, so all of
// it has internal linkage and calls no C++ library: the linker must never merge an AVX2 copy of a
// function into the portable path.
#pragma once

#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <malloc.h>
#endif

#include <type_traits>
#include <utility>

#include "api.h"

namespace kbit {
namespace {

constexpr int kLanes = KBIT_LANES;    // floats in a Vec
constexpr int kRun = 32;              // values decoded at once, which take 4 bytes for each bit
constexpr int kVecs = kRun / kLanes;  // Vecs in a run
constexpr int kRunBytes = kRun / 2;   // of 4-bit codes in a run
constexpr int kLongRun = 4 * kLanes;  // values whose 8-bit codes fill a register

constexpr int kPrefetch = 8192;  // bytes ahead; the processor's own prefetcher stops at each page

constexpr float kRounder = 0x1.8p23f;  // a sum with it is rounded to a whole number

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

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

inline float widen(BFloat value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

template <class T>
T read(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void write(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

template <class V, class Lane, int... kIndices>
[[gnu::always_inline]] inline V generate(Lane lane, std::integer_sequence<int, kIndices...>) {
  return V{lane(kIndices)...};
}

// The vector whose lane i is `lane(i)`.
template <class V, class Lane>
[[gnu::always_inline]] inline V generate(Lane lane) {
  return generate<V>(lane, std::make_integer_sequence<int, kLanes>{});
}

inline Ints lane_numbers() {
  return generate<Ints>([](int i) { return i; });
}

inline Vec splat(float value) {
  return generate<Vec>([=](int) { return value; });
}

// As integers, magnitudes keep their order and a NaN is the largest.
inline Vec max_magnitude(Vec largest, Vec v) {
  const Ints old = Ints(largest), magnitude = Ints(v) & 0x7fffffff;
  return Vec(old > magnitude ? old : magnitude);
}

// Each lane rounded to bfloat16, in its low half.
inline Bits bfloat_bits(Vec v) {
  const Bits bits = Bits(v);
  return ((bits + 0x7fff + (bits >> 16 & 1)) | Bits(v != v)) >> 16;
}

// The low bytes of 16 entries, over and over: a table for look_up_nibbles.
template <class Entry>
Ints nibble_table(Entry entry) {
  uint8_t bytes[sizeof(Ints)];
  for (int code = 0; code < 16; code++) bytes[code] = entry(code);
  for (size_t i = 16; i < sizeof bytes; i++) bytes[i] = bytes[i % 16];
  return read<Ints>(bytes);
}

inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline int64_t size_of(Dtype dtype) { return dtype == kFloat32 ? 4 : 2; }

// Calls `body` with a value of the element type.
template <class Body>
bool with_dtype(Dtype dtype, Body body) {
  return dtype == kFloat32 ? body(float{}) : dtype == kFloat16 ? body(Half{}) : body(BFloat{});
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls `body` with a value from 1 to `kMost` as a constant.
template <int kMost, class Body>
void with_constant(int64_t value, Body body) {
  if constexpr (kMost > 1) {
    if (value < kMost) return with_constant<kMost - 1>(value, body);
  }
  body(Constant<kMost>{});
}

// Calls `body(first, size)` over [0, count), with constant sizes of up to `kMost`. The last two
// are evened out, since a small group uses the registers badly.
template <int kMost, class Body>
void in_groups_of(int64_t count, Body body) {
  for (int64_t first = 0, size; first < count; first += size) {
    const int64_t left = count - first;
    size = left <= kMost ? left : lesser(kMost, (left + 1) / 2);
    with_constant<kMost>(size, [&](auto constant) { body(first, constant); });
  }
}

// Calls `body` with the width of a codebook's indices as a constant.
template <class Body>
auto with_bits(int64_t bits, Body body) {
  return bits == 4   ? body(Constant<4>{})
         : bits == 3 ? body(Constant<3>{})
         : bits == 2 ? body(Constant<2>{})
                     : body(Constant<1>{});
}

// The codes of the run from value `first`, of `count` in all. Past those, they are zeros.
template <int kBits, int kLength = kRun>
struct Run {
  Run(const uint8_t* codes, int64_t first, int64_t count)
      : packed(codes + uint64_t(first) * kBits / 8) {
    if (__builtin_expect(first + kLength > count, 0)) {
      memset(padded, 0, sizeof padded);
      if (first < count) memcpy(padded, packed, ceil_div((count - first) * kBits, 8));
      packed = padded;
    }
  }
  const uint8_t* packed;
  uint8_t padded[kLength * kBits / 8];
};

// Set within a list of steps, where one job follows another before any thread has gone to sleep.
thread_local bool threads_are_awake = false;
// Set while a thread runs a whole kernel as its piece of a larger job.
thread_local bool is_within_job = false;

// Calls `body(begin, end)` over [0, count), on several threads if that pays. `cost` is the
// number of values that one item touches, and `begin` is a multiple of `step`. A body that can
// fail returns whether it succeeded.
template <class Body>
bool parallel_for(int64_t count, int64_t cost, Body body, int64_t step = 8) {
  const auto attempt = [&](int64_t begin, int64_t end) {
    if constexpr (std::is_void_v<decltype(body(begin, end))>) {
      return body(begin, end), true;
    } else {
      return body(begin, end);
    }
  };
  const bool awake = threads_are_awake;
  const int64_t grain = ceil_div(awake ? 1 << 15 : 1 << 18, cost);  // as long as a thread's start
  if (!thread_pool || is_within_job || count < 2 * grain) return attempt(0, count);
  // Threads take pieces as they go, because cores that are shared differ in speed. The first are
  // long, since each starts with nothing prefetched.
  int64_t next = 0;
  bool succeeded = true;
  auto work = [&](int64_t threads) {
    // Awake, each thread has a whole number of the shortest, so that all end together.
    const int64_t turns = ceil_div(count * cost, threads << 22);
    const int64_t shortest = awake ? ceil_div(count, turns * threads)
                                   : lesser(ceil_div(count, 16), grain < 64 ? 32 : grain / 2);
    for (int64_t taken; (taken = __atomic_load_n(&next, __ATOMIC_RELAXED)) < count;) {
      const int64_t share = (count - taken) / (3 * threads);
      const int64_t piece = ceil_div(share < shortest ? shortest : share, step) * step;
      const int64_t begin = __atomic_fetch_add(&next, piece, __ATOMIC_RELAXED);
      if (begin < count && !attempt(begin, lesser(begin + piece, count))) {
        __atomic_store_n(&succeeded, false, __ATOMIC_RELAXED);
      }
    }
  };
  // The pool's own even split only tells how many threads there are.
  auto start = [&](int64_t share) { work(ceil_div(count, share)); };
  const auto call = [](int64_t begin, int64_t end, void* f) {
    (*static_cast<decltype(start)*>(f))(end - begin);
  };
  return thread_pool(0, count, grain, call, &start) == 0 && succeeded;
}

// Asks for memory in the second cache, which can wait for more lines at once than the first: on
// Zen 4 a core then reads half as much again. Returns the end.
template <class T>
[[gnu::always_inline]] inline const T* prefetch(const T* start, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(start + i, 0, 2);
  return start + count;
}

inline int64_t block_of(const Weight& weight, int64_t index) {
  return weight.block_shift < 0 ? index / weight.block_size : index >> weight.block_shift;
}

// A codebook of any width as 16 values, by repeating it.
struct Table {
  explicit Table(const Weight& weight) {
    for (int i = 0; i < 16; i++) values[i] = weight.codebook[i & ((1 << weight.bits) - 1)];
  }
  float values[16];
};

constexpr float kNoCodebook[256] = {};  // for a ByteDecoder that will not be used

constexpr float kInt8Step = 1.0 / 127;

// Multiplying by `boost` and then by `inverse` divides by a scale, even a subnormal one.
struct Inverse {
  explicit Inverse(float scale)
      : boost(__builtin_fabsf(scale) < 0x1p-64f ? 0x1p64f : 1),
        inverse(scale == 0 ? 0 : 1 / (scale * boost)) {}
  const float boost, inverse;
};

// Calls `body(values, first)` for each run of [begin, end). A short last run is padded with zeros.
template <int kLength = kRun, class T, class Body>
void for_each_run(const T* values, int64_t begin, int64_t end, Body body) {
  for (; begin + kLength <= end; begin += kLength) body(values + begin, begin);
  if (begin < end) {
    T padded[kLength] = {};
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

#ifdef _WIN32
inline void* allocate_lines(int64_t count) { return _aligned_malloc(count * 64, 64); }
inline void free_lines(void* start) { _aligned_free(start); }
#else
inline void* allocate_lines(int64_t count) { return aligned_alloc(64, count * 64); }
inline void free_lines(void* start) { free(start); }
#endif

// Uninitialised memory on a cache-line boundary. `data` is null if there was none.
template <class T>
struct Buffer {
  explicit Buffer(int64_t count)
      : data(static_cast<T*>(allocate_lines(ceil_div(count * sizeof(T), 64)))) {
    prefer_huge_pages(data, count * sizeof(T));
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { free_lines(data); }
  T* const data;
};

}  // namespace
}  // namespace kbit
