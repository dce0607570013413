// Quantize and dequantize, over the Vec, Decoder and Encoder of the including file.
#pragma once

namespace kbit {
namespace {

template <class T>
float find_scale(const QuantizeArgs& args, int64_t block, int64_t begin, int64_t end) {
  const T* values = static_cast<const T*>(args.values);
  if (args.find_scales) {
    Vec largest = splat(0);
    for_each_run(values, begin, end, [&](const T* run, int64_t) {
      for (int v = 0; v < kVecs; v++) largest = max_magnitude(largest, load(run + v * kLanes));
    });
    args.scales[block] = max_magnitude(largest);
  }
  return args.scales[block];
}

template <class T>
void quantize_to_4_bits(const QuantizeArgs args, int64_t first_block, int64_t last_block) {
  const Encoder encoder(args.boundaries, args.order);
  for (int64_t block = first_block; block < last_block; block++) {
    const int64_t begin = block * args.block_size,
                  end = lesser(begin + args.block_size, args.count);
    const Inverse by(find_scale<T>(args, block, begin, end));
    for_each_run(static_cast<const T*>(args.values), begin, end, [&](const T* run, int64_t first) {
      Vec scaled[kVecs];
      for (int v = 0; v < kVecs; v++) scaled[v] = load(run + v * kLanes) * by.boost * by.inverse;
      uint8_t packed[kRunBytes];
      encoder.encode(scaled, packed);
      copy_first(args.codes + first / 2, packed, (end - first + 1) >> 1);
    });
  }
}

template <class T>
void quantize_to_8_bits(const QuantizeArgs args, int64_t first_block, int64_t last_block) {
  for (int64_t block = first_block; block < last_block; block++) {
    const int64_t begin = block * args.block_size,
                  end = lesser(begin + args.block_size, args.count);
    const float scale = find_scale<T>(args, block, begin, end);
    const float divisor = scale == 0 ? __builtin_inff() : scale;
    for_each_run(static_cast<const T*>(args.values), begin, end, [&](const T* run, int64_t first) {
      float scaled[kRun];
      for (int i = 0; i < kRun; i += kLanes) store(scaled + i, load(run + i) / divisor);
      uint8_t codes[kRun];
      for (int i = 0; i < kRun; i++) {
        size_t position = args.starts[bit_cast<uint32_t>(scaled[i]) >> 16];
        position += scaled[i] > args.boundaries[position];  // unpredictable, so not a branch
        while (__builtin_expect(scaled[i] > args.boundaries[position], 0)) position++;
        codes[i] = args.order[position];
      }
      copy_first(args.codes + first, codes, end - first);
    });
  }
}

bool quantize(const QuantizeArgs* args) {
  return with_dtype(args->dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t blocks = ceil_div(args->count, args->block_size);
    return parallel_for(blocks, args->block_size, [&](int64_t begin, int64_t end) {
      (args->starts ? quantize_to_8_bits<T> : quantize_to_4_bits<T>)(*args, begin, end);
    });
  });
}

template <class T, int kBits>
void dequantize_runs(const DequantizeArgs args, int64_t begin, int64_t end) {
  const Weight& weight = args.weight;
  const Decoder decoder(Table(weight).values);
  for (int64_t first = begin * kRun; first < end * kRun; first += kRun) {
    int64_t block = block_of(weight, first);
    Vec values[kVecs];
    decoder.decode<kBits>(Run<kBits>(weight, first, args.count).packed, values);
    for (Vec& v : values) v = from_decoder_order(v);
    if (first + kRun <= (block + 1) * weight.block_size) {
      for (Vec& v : values) v = (v - block_zero(weight, block)) * block_scale(weight, block);
    } else {
      float flat[kRun];
      memcpy(flat, values, sizeof flat);
      for (int64_t i = 0; i < lesser(kRun, args.count - first); i++) {
        block += first + i == (block + 1) * weight.block_size;
        flat[i] = (flat[i] - block_zero(weight, block)) * block_scale(weight, block);
      }
      memcpy(values, flat, sizeof flat);
    }
    T out[kRun];
    for (int v = 0; v < kVecs; v++) store(out + v * kLanes, values[v]);
    copy_first(static_cast<T*>(args.out) + first, out, args.count - first);
  }
}

inline Vec look_up(const float* c, const uint8_t* p) {
  return Vec{c[p[0]], c[p[1]], c[p[2]], c[p[3]], c[p[4]], c[p[5]], c[p[6]], c[p[7]]};
}

template <class T>
void dequantize_8_bits(const DequantizeArgs args, int64_t length, int64_t begin, int64_t end) {
  for (int64_t block = begin; block < end; block++) {
    const float scale = block_scale(args.weight, block), zero = block_zero(args.weight, block);
    const int64_t last = lesser((block + 1) * length, args.count);
    for_each_run(args.weight.codes, block * length, last, [&](const uint8_t* run, int64_t first) {
      T out[kRun];
      for (int i = 0; i < kRun; i += kLanes) {
        const float* c = args.weight.codebook;
        const uint8_t* p = run + i;
        store(out + i, c ? look_up(c, p) * scale
                         : (load(reinterpret_cast<const int8_t*>(p)) - zero) * scale *
                               float(args.weight.unit));
      }
      copy_first(static_cast<T*>(args.out) + first, out, last - first);
    });
  }
}

bool dequantize(const DequantizeArgs* args) {
  return with_dtype(args->dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t length = args->weight.bits == 8 ? args->weight.block_size : kRun;
    return parallel_for(ceil_div(args->count, length), length, [&](int64_t begin, int64_t end) {
      if (args->weight.bits == 8) return dequantize_8_bits<T>(*args, length, begin, end);
      with_bits(args->weight.bits,
                [&](auto bits) { dequantize_runs<T, bits.value>(*args, begin, end); });
    });
  });
}

}  // namespace
}  // namespace kbit
