// How several rows of x by a weight are blocked for the caches, whatever they are multiplied in.
//
// A Product says that: `add(sums, weights, input)` takes a register of decoded weights and an
// `Input` from x, each for `kColumns` columns, and `kRows` rows of x fit in the registers.
#pragma once

#include "matmul.h"

namespace kbit {
namespace {

constexpr int kPanel = 1024 / kLanes;  // registers of a row at a time: a strip's 16 kB stay in L1
constexpr int kBand = 66;      // rows of x per pass over the weight: their 264 kB panel stays in L2
constexpr int kFirstRows = 4;  // of x, which take a strip's values as they are decoded
constexpr int kGroupRows = 128;  // of the weight, which reuse one panel of x

// x as Inputs. It is padded with zeros, and so a weight row's last codes may be the next row's.
template <class Product>
struct Panels {
  Panels(int64_t rows, int64_t width)
      : rows(rows),
        length(ceil_div(ceil_div(width, kRun) * kRun, Product::kColumns)),
        inputs(rows * length) {}

  // `input(row, column)` makes one.
  template <class Input>
  bool fill(Input input) const {
    return inputs.data &&
           parallel_for(rows, length * Product::kColumns, [&](int64_t begin, int64_t end) {
             for (int64_t row = begin; row < end; row++) {
               for (int64_t first = 0; first < length; first += kPanel) {
                 auto* const to = at(row, first);
                 const int64_t count = lesser(kPanel, length - first);
                 for (int64_t i = 0; i < count; i++)
                   to[i] = input(row, (first + i) * Product::kColumns);
               }
             }
           });
  }

  // The rows of one panel are adjacent, and are read in sequence.
  typename Product::Input* at(int64_t row, int64_t first) const {
    return inputs.data + first * rows + row * lesser(kPanel, length - first);
  }

  const int64_t rows, length;
  const Buffer<typename Product::Input> inputs;
};

// A weight's codes, which are decoded `kLength` at a time.
template <int kBits, int kLength>
struct Codes {
  const uint8_t* start;
  int64_t height, width;
};

// Adds a panel's products to `sums[m][at + r]`. `weights(r, k, values)` gives `kCount` registers
// of the strip's row r.
template <class Product, int kRows, int kCount, class Sum, class Weights>
[[gnu::noinline]] void dot_strip(const Weights weights, const typename Product::Input* x,
                                 int64_t length, Sum (*sums)[kGroupRows], int64_t at) {
  typename Product::Sums total[kRows][kStrip];
  for (int m = 0; m < kRows; m++) {
    for (int r = 0; r < kStrip; r++) total[m][r] = typename Product::Sums{};
  }
  for (int64_t k = 0; k < length; k += kCount) {
    typename Product::Input inputs[kRows][kCount];
    for (int m = 0; m < kRows; m++) {
      for (int v = 0; v < kCount; v++) inputs[m][v] = x[m * length + k + v];
    }
#pragma GCC unroll 4
    for (int r = 0; r < kStrip; r++) {
      Vec values[kCount];
      weights(r, k, values);
#pragma GCC unroll 4
      for (int v = 0; v < kCount; v++) {
#pragma GCC unroll 6
        for (int m = 0; m < kRows; m++)
          total[m][r] = Product::add(total[m][r], values[v], inputs[m][v]);
      }
    }
  }
  for (int m = 0; m < kRows; m++) {
    add_sums(sums[m] + at, total[m][0], total[m][1], total[m][2], total[m][3]);
  }
}

// A panel of `kStrip` weight rows, decoded, with their registers interleaved.
struct Strip {
  Vec registers[kPanel][kStrip];
};

struct FromStrip {
  void operator()(int r, int64_t k, Vec (&values)[1]) const {
    values[0] = in_register(strip->registers[k][r]);
  }
  const Strip* strip;
};

// Multiplies `rows` rows of x by the panel from register `k` of the weight rows `from`.
// `decode(packed, row, column, values)` gives the registers for `kLength` codes. As many codes are
// fetched from `later` on, a little at a time, since a burst would hold up the products.
template <class Product, int kBits, int kLength, class Decode, class Sum>
void multiply_strip(const typename Product::Input* x, int64_t rows, int64_t length,
                    const Codes<kBits, kLength> codes, const int64_t (&from)[kStrip],
                    int64_t column, const Decode decode, const uint8_t* later,
                    Sum (*sums)[kGroupRows], int64_t at) {
  constexpr int kCount = kLength / Product::kColumns, kBytes = kLength * kBits / 8;
  Strip strip;
  const int64_t count = codes.height * codes.width;
  const auto keep = [&strip](int r, int64_t k, const Vec(&values)[kCount]) {
    for (int v = 0; v < kCount; v++) strip.registers[k + v][r] = values[v];
  };
  const int64_t row[kStrip] = {from[0], from[1], from[2], from[3]};
  const uint8_t* packed[kStrip];
  for (int r = 0; r < kStrip; r++)
    packed[r] = codes.start + uint64_t(row[r] * codes.width + column) * kBits / 8;
  const auto from_codes = [=](int r, int64_t k, Vec(&values)[kCount]) {
    const uint64_t byte = uint64_t(k) / kCount * kBytes;
    if (r == 0) prefetch(later + kStrip * byte, kStrip * kBytes);
    decode(packed[r] + byte, row[r], column + k * Product::kColumns, values);
  };
  const auto into_strip = [=](int r, int64_t k, Vec(&values)[kCount]) {
    from_codes(r, k, values);
    keep(r, k, values);
  };

  int64_t done = 0;
  const int64_t reach = ceil_div(length, kCount) * kLength;
  if (row[kStrip - 1] * codes.width + column + reach > count) {
    for (int r = 0; r < kStrip; r++) {
      for (int64_t k = 0; k < length; k += kCount) {
        const int64_t own = column + k * Product::kColumns, first = row[r] * codes.width + own;
        Vec values[kCount];
        decode(Run<kBits, kLength>(codes.start, first, count).packed, row[r], own, values);
        keep(r, k, values);
      }
    }
  } else if (kRegisters >= 32 && kCount <= 2 && length % kCount == 0) {
    // Decoding waits for stores and shuffles, and so can hide behind the first rows' products.
    if constexpr (kRegisters >= 32 && kCount <= 2) {
      if (rows <= kFirstRows) {
        return with_constant<kFirstRows>(rows, [&](auto size) {
          dot_strip<Product, size.value, kCount>(from_codes, x, length, sums, at);
        });
      }
      dot_strip<Product, kFirstRows, kCount>(into_strip, x, length, sums, at);
      done = kFirstRows;
    }
  } else {
    for (int64_t k = 0; k < length; k += kCount) {
#pragma GCC unroll 4
      for (int r = 0; r < kStrip; r++) {
        Vec values[kCount];
        into_strip(r, k, values);
      }
    }
  }
  in_groups_of<Product::kRows>(rows - done, [&](int64_t m, auto size) {
    dot_strip<Product, size.value, 1>(FromStrip{&strip}, x + (done + m) * length, length,
                                      sums + done + m, at);
  });
}

// For each group of weight rows, `start(first, count)` gives their `decode`, and
// `finish(sums, row, first, count)` takes each row of x's results.
template <class Product, int kBits, int kLength, class Start, class Finish>
void multiply_strips(const Panels<Product>& x, const Codes<kBits, kLength> codes, int64_t begin,
                     int64_t end, Start start, Finish finish) {
  const auto bytes = [](uint64_t registers) { return registers * Product::kColumns * kBits / 8; };
  alignas(64) std::decay_t<decltype(typename Product::Sums{}[0])> sums[kBand][kGroupRows];
  const int64_t row_bytes = codes.width * kBits / 8;
  for (int64_t band = 0; band < x.rows; band += kBand) {
    const int64_t rows = lesser(kBand, x.rows - band);
    // If all of x stays in L2, small groups do as well, and their codes are quick to fetch ahead.
    const bool small = rows * x.length <= kBand * kPanel * 2;
    const int64_t group = small ? 4 * kStrip : kGroupRows;
    for (int64_t first = begin; first < end; first += group) {
      const int64_t count = lesser(group, end - first);
      const auto decode = start(first, count);
      const uint8_t* next = codes.start + (first + count) * row_bytes;
      for (int64_t m = 0; m < rows; m++) memset(sums[m], 0, group * sizeof sums[0][0]);
      for (int64_t k = 0; k < x.length; k += kPanel) {
        const int64_t length = lesser(kPanel, x.length - k);
        for (int64_t at = 0; at < count; at += kStrip) {
          int64_t from[kStrip];
          for (int r = 0; r < kStrip; r++) {
            from[r] = first + lesser(at + r, count - 1);  // rows past the last one repeat it
            if (!small)
              prefetch(codes.start + (from[r] + 2 * kStrip) * row_bytes + bytes(k), bytes(length));
          }
          multiply_strip<Product>(x.at(band, k), rows, length, codes, from, k * Product::kColumns,
                                  decode, next, sums, at);
          if (small) next += kStrip * bytes(length);
        }
      }
      for (int64_t m = 0; m < rows; m++) finish(sums[m], band + m, first, count);
    }
  }
}

// The same on all threads, for a weight with scales. In `decode(packed, row, column, scale,
// values)`, `scale(i)` is that of the i-th of the codes.
template <int kBits, int kLength, class Product, class Decode>
bool multiply_scaled(const LinearArgs& args, const Panels<Product>& x, Decode decode) {
  const Codes<kBits, kLength> codes = {args.weight.codes, args.out_features, args.in_features};
  const auto multiply = [&](int64_t begin, int64_t end) {
    const RowScales row_scales(args, lesser(kGroupRows, end - begin));
    if (!row_scales.ready()) return false;
    const int64_t shift = row_scales.shift, stride = row_scales.stride;
    const auto start = [&](int64_t first, int64_t count) {
      const float* scales = row_scales.of_rows(first, count);
      return [=](const uint8_t* packed, int64_t row, int64_t column, auto& values) {
        const float* own = scales + (row - first) * stride;
        decode(packed, row, column, [=](int i) { return own[(column + i) >> shift]; }, values);
      };
    };
    multiply_strips(x, codes, begin, end, start, [&](auto... rest) { finish(args, rest...); });
    return true;
  };
  return parallel_for(args.out_features, args.rows * args.in_features, multiply, 4 * kStrip);
}

}  // namespace
}  // namespace kbit
