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

template <class T>
void dequantize_4_bits(const DequantizeArgs args, int64_t begin, int64_t end) {
  const Decoder decoder(args.weight.codebook);
  for (int64_t first = begin * kRun; first < end * kRun; first += kRun) {
    const float scale = block_scale(args.weight, first >> args.weight.block_shift);
    const uint8_t* packed = args.weight.codes + first / 2;
    uint8_t padded[kRunBytes] = {};
    if (first + kRun > args.count) {
      packed = static_cast<uint8_t*>(memcpy(padded, packed, ceil_div(args.count - first, 2)));
    }
    Vec values[kVecs];
    decoder.decode(packed, values);
    T out[kRun];
    for (int v = 0; v < kVecs; v++) store(out + v * kLanes, from_decoder_order(values[v] * scale));
    copy_first(static_cast<T*>(args.out) + first, out, args.count - first);
  }
}

// A stretch is a block or, for signed codes, a row.
template <class T>
void dequantize_8_bits(const DequantizeArgs args, int64_t length, int64_t begin, int64_t end) {
  for (int64_t stretch = begin; stretch < end; stretch++) {
    const float scale = block_scale(args.weight, stretch);
    const int64_t last = lesser((stretch + 1) * length, args.count);
    for_each_run(args.weight.codes, stretch * length, last, [&](const uint8_t* run, int64_t first) {
      T out[kRun];
      for (int i = 0; i < kRun; i += kLanes) {
        const float* c = args.weight.codebook;
        const uint8_t* p = run + i;
        store(
            out + i,
            c ? Vec{c[p[0]], c[p[1]], c[p[2]], c[p[3]], c[p[4]], c[p[5]], c[p[6]], c[p[7]]} * scale
              : load(reinterpret_cast<const int8_t*>(p)) * scale * kInt8Step);
      }
      copy_first(static_cast<T*>(args.out) + first, out, last - first);
    });
  }
}

bool dequantize(const DequantizeArgs* args) {
  return with_dtype(args->dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t length = args->bits == 4         ? kRun
                           : args->weight.codebook ? int64_t{1} << args->weight.block_shift
                                                   : args->row_length;
    return parallel_for(ceil_div(args->count, length), length, [&](int64_t begin, int64_t end) {
      if (args->bits == 4) return dequantize_4_bits<T>(*args, begin, end);
      dequantize_8_bits<T>(*args, length, begin, end);
    });
  });
}

}  // namespace
}  // namespace kbit
