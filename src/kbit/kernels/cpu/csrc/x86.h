// What AVX2 and AVX-512 share.
#pragma once

// GCC 12 warns of its own placeholders for the lanes that an instruction does not read.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "common.h"

namespace kbit {
namespace {

inline float widen(Half value) { return _cvtsh_ss(value.bits); }

// On Zen 4 this takes 1.0 cycles for a value, where a gather takes 1.6 and insertions 1.4.
template <class Index>
[[gnu::always_inline]] inline __m256 look_up_eight(const float* table, const Index* at) {
  const auto all = [&](int i) { return _mm256_broadcast_ss(table + at[i]); };
  const auto pair = [&](int i) { return _mm256_blend_ps(all(i), all(i + 1), 0b10101010); };
  const auto four = [&](int i) { return _mm256_blend_ps(pair(i), pair(i + 2), 0b11001100); };
  return _mm256_blend_ps(four(0), four(4), 0b11110000);
}

// Adds the lanes, as floats or as integers.
inline void add_four(float* to, __m128 lanes) { write(to, read<__m128>(to) + lanes); }
inline void add_four(uint32_t* to, __m128 lanes) {
  write(to, _mm_add_epi32(read<__m128i>(to), _mm_castps_si128(lanes)));
}

}  // namespace
}  // namespace kbit
