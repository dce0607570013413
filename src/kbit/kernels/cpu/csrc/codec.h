// Quantize and dequantize, over the Vec, Decoder and ByteDecoder of the including file.
#pragma once

#include "encoders.h"
#include "numbers.h"

namespace kbit {
namespace {

// Zeros follow the first `count` elements, if those do not fill a Vec.
template <class T>
Vec load_first(const T* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  T padded[kLanes] = {};
  if (count > 0) memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T>
void store_first(T* to, Vec v, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, v);
  T values[kLanes];
  store(values, v);
  memcpy(to, values, count * sizeof(T));
}

inline float max_magnitude(Vec v) { return bit_cast<float>(largest_lane(Bits(v) & 0x7fffffff)); }

template <class T>
[[gnu::always_inline]] inline float largest_magnitude(const T* values, int64_t count) {
  Vec largest = splat(0);
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + kLanes <= count; i += kLanes) largest = max_magnitude(largest, load(values + i));
  if (i < count) largest = max_magnitude(largest, load_first(values + i, count - i));
  return max_magnitude(largest);
}

template <class T>
float find_scale(const QuantizeArgs& args, int64_t block, int64_t begin, int64_t end) {
  if (args.find_scales) {
    args.scales[block] = largest_magnitude(static_cast<const T*>(args.values) + begin, end - begin);
  }
  return args.scales[block];
}

template <class T>
void quantize_to_4_bits(const QuantizeArgs args, int64_t first_block, int64_t last_block) {
  const Encoder encoder(args.boundaries);
  const Ints order = nibble_table([&](int position) { return args.order[position]; });
  for (int64_t block = first_block; block < last_block; block++) {
    const int64_t begin = block * args.block_size,
                  end = lesser(begin + args.block_size, args.count);
    const Inverse by(find_scale<T>(args, block, begin, end));
    for_each_run(static_cast<const T*>(args.values), begin, end, [&](const T* run, int64_t first) {
      prefetch(run + args.block_size + kPrefetch / sizeof(T), kRun);
      Ints positions[kVecs];
      for (int v = 0; v < kVecs; v++)
        positions[v] = encoder.position(load(run + v * kLanes) * by.boost * by.inverse);
      uint8_t packed[kRunBytes];
      pack_nibbles(packed, positions, order);
      copy_first(args.codes + first / 2, packed, (end - first + 1) >> 1);
    });
  }
}

inline uint8_t search_code(const QuantizeArgs& args, float value) {
  size_t position = args.starts[bit_cast<uint32_t>(value) >> 16];
  position += value > args.boundaries[position];  // unpredictable, so not a branch
  while (__builtin_expect(value > args.boundaries[position], 0)) position++;
  return args.order[position];
}

template <class T>
void quantize_to_8_bits(const QuantizeArgs args, int64_t first_block, int64_t last_block) {
  constexpr int kLength = 64;
  for (int64_t block = first_block; block < last_block; block++) {
    const int64_t begin = block * args.block_size,
                  end = lesser(begin + args.block_size, args.count);
    const float scale = find_scale<T>(args, block, begin, end);
    const float divisor = scale == 0 ? __builtin_inff() : scale;
    for_each_run<kLength>(static_cast<const T*>(args.values), begin, end,
                          [&](const T* run, int64_t first) {
                            prefetch(run + args.block_size + kPrefetch / sizeof(T), kLength);
                            float scaled[kLength];
                            for (int i = 0; i < kLength; i += kLanes)
                              store(scaled + i, load(run + i) / divisor);
                            uint8_t codes[kLength];
                            if (args.buckets) {
                              encode_in_buckets<16, kLength>(
                                  codes, args.buckets, [&](int i) { return load(scaled + i); });
                            } else {
                              for (int i = 0; i < lesser(kLength, end - first); i++)
                                codes[i] = search_code(args, scaled[i]);
                            }
                            copy_first(args.codes + first, codes, end - first);
                          });
  }
}

bool quantize(const QuantizeArgs* args) {
  prefer_huge_pages(args->codes, args->starts ? args->count : args->count / 2);
  return with_dtype(args->dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t blocks = ceil_div(args->count, args->block_size);
    return parallel_for(blocks, args->block_size, [&](int64_t begin, int64_t end) {
      (args->starts ? quantize_to_8_bits<T> : quantize_to_4_bits<T>)(*args, begin, end);
    });
  });
}

// `levels(packed, values)` decodes a run.
template <class T, int kBits, class Levels>
void dequantize_runs(const DequantizeArgs args, int64_t begin, int64_t end, Levels levels) {
  const Weight& weight = args.weight;
  for (int64_t first = begin * kRun; first < end * kRun; first += kRun) {
    int64_t index = block_of(weight, first);
    BlockMap block(weight, index);
    Vec values[kVecs];
    levels(Run<kBits>(weight.codes, first, args.count).packed, values);
    if (first + kRun <= (index + 1) * weight.block_size) {
      for (Vec& v : values) v = block(v);
    } else if (weight.block_size == kRun / 2 && first + kRun <= args.count) {
      const BlockMap second(weight, index + 1);
      for (int v = 0; v < kVecs; v++) values[v] = (v < kVecs / 2 ? block : second)(values[v]);
    } else {
      float flat[kRun];
      memcpy(flat, values, sizeof flat);
      for (int64_t i = 0; i < lesser(kRun, args.count - first); i++) {
        if (first + i == (index + 1) * weight.block_size) block = BlockMap(weight, ++index);
        flat[i] = block(flat[i]);
      }
      memcpy(values, flat, sizeof flat);
    }
    T out[kRun];
    for (int v = 0; v < kVecs; v++) store(out + v * kLanes, values[v]);
    copy_first(static_cast<T*>(args.out) + first, out, args.count - first);
  }
}

template <class T, class Decode>
void dequantize_bytes(const DequantizeArgs args, int64_t begin, int64_t end, Decode decode) {
  const int64_t length = args.weight.block_size;
  for (int64_t block = begin; block < end; block++) {
    const BlockMap own(args.weight, block);
    const int64_t last = lesser((block + 1) * length, args.count);
    for_each_run<kLongRun>(args.weight.codes, block * length, last,
                           [&](const uint8_t* run, int64_t first) {
                             Vec values[4];
                             decode(run, values);
                             T out[kLongRun];
                             for (int v = 0; v < 4; v++)
                               store(out + v * kLanes, own(values[v]) * float(args.weight.unit));
                             copy_first(static_cast<T*>(args.out) + first, out, last - first);
                           });
  }
}

template <class T>
void dequantize_bytes(const DequantizeArgs& args, int64_t begin, int64_t end) {
  if (args.weight.codebook) {
    const ByteDecoder decoder(args.weight.codebook);
    return dequantize_bytes<T>(args, begin, end, [&](const uint8_t* codes, Vec(&values)[4]) {
      decoder.decode(codes, values);
    });
  }
  dequantize_bytes<T>(args, begin, end, [](const uint8_t* codes, Vec(&values)[4]) {
    for (int v = 0; v < 4; v++)
      values[v] = load(reinterpret_cast<const int8_t*>(codes) + v * kLanes);
  });
}

template <class T>
void dequantize_narrow(const DequantizeArgs& args, int64_t begin, int64_t end) {
  if (args.weight.bits > 4) {
    const int lowest = args.weight.codebook[0];
    return args.weight.bits == 5 ? dequantize_runs<T, 5>(args, begin, end, WholeLevels<5>{lowest})
                                 : dequantize_runs<T, 6>(args, begin, end, WholeLevels<6>{lowest});
  }
  const Decoder decoder(Table(args.weight).values);
  with_bits(args.weight.bits, [&](auto bits) {
    constexpr int kBits = bits.value;
    dequantize_runs<T, kBits>(args, begin, end, [=](const uint8_t* packed, Vec(&values)[kVecs]) {
      decoder.decode<kBits>(packed, values);
      for (Vec& v : values) v = from_decoder_order(v);
    });
  });
}

bool dequantize(const DequantizeArgs* args) {
  return with_dtype(args->dtype, [&](auto element) {
    using T = decltype(element);
    prefer_huge_pages(args->out, args->count * sizeof(T));
    const int64_t length = args->weight.bits == 8 ? args->weight.block_size : kRun;
    return parallel_for(ceil_div(args->count, length), length, [&](int64_t begin, int64_t end) {
      if (args->weight.bits == 8) return dequantize_bytes<T>(*args, begin, end);
      dequantize_narrow<T>(*args, begin, end);
    });
  });
}

}  // namespace
}  // namespace kbit
