// x in bfloat16 by weights that are rounded to it, over the word_codes of the including file.
//
// The instruction multiplies pairs, and so twice what FMA does. It is in assembly because the
// processor may lack it, so the compiler must not be free to use its kind elsewhere.
#pragma once

#include "strips.h"
#include "tiles.h"

namespace kbit {
namespace {

struct InPairs {
  using Input = Vec;
  using Sums = Vec;
  static constexpr int kColumns = 2 * kLanes, kRows = 6;
  static Vec add(Vec sums, Vec weights, Vec x) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }
};

// It was measured to pay only on AMD's cores.
bool suits_pairs(const LinearArgs& args) {
  const Weight& weight = args.weight;
  return args.dtype == kBFloat16 && args.rows > 1 && weight.bits <= 4 &&
         RowScales::shift_for(args) > 4 && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_is("amd");
}

// `kRuns` runs share a scale, which goes into their table.
template <int kBits, int kRuns, class X>
bool multiply_in_pairs(const LinearArgs& args, const X& x) {
  const Vec codebook = load(Table(args.weight).values);
  const auto decode = [=](const uint8_t* packed, int64_t, int64_t, auto scale,
                          Vec(&values)[kRuns]) {
    __m512i table;
    asm("vcvtne2ps2bf16 %1, %1, %0" : "=v"(table) : "v"(codebook * scale(0)));
    for (int run = 0; run < kRuns; run++) {
      values[run] =
          Vec(_mm512_permutexvar_epi16(word_codes<kBits>(packed + run * 4 * kBits), table));
    }
  };
  return multiply_scaled<kBits, kRuns * kRun>(args, x, decode);
}

// X is Panels or Tiles.
template <class X>
bool multiply_in_pairs_as(const LinearArgs& args) {
  const X x(args.rows, args.in_features);
  const auto input = [&](int64_t row, int64_t column) {
    const BFloat* from = static_cast<const BFloat*>(args.x) + row * args.in_features + column;
    const __mmask32 within = (1ull << lesser(kRun, args.in_features - column)) - 1;
    return permute(Vec(_mm512_maskz_loadu_epi16(within, from)), word_order());
  };
  return x.fill(input) && with_bits(args.weight.bits, [&](auto bits) {
           return RowScales::shift_for(args) > 5 ? multiply_in_pairs<bits.value, 2>(args, x)
                                                 : multiply_in_pairs<bits.value, 1>(args, x);
         });
}

bool multiply_in_pairs(const LinearArgs& args) {
  if (suits_tiles(args)) return multiply_in_pairs_as<Tiles<InPairs>>(args);
  return multiply_in_pairs_as<Panels<InPairs>>(args);
}

}  // namespace
}  // namespace kbit
