// Quantize and dequantize, over the Vec, Decoder and Encoder of the including file.
#pragma once

namespace kbit {
namespace {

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

template <class T>
void quantize_block(const QuantizeArgs& args, const Encoder& encoder, int64_t block) {
  const T* values = static_cast<const T*>(args.values);
  const int64_t begin = block * args.block_size, end = lesser(begin + args.block_size, args.count);
  if (args.find_scales) {
    Vec largest = splat(0);
    for_each_run(values, begin, end, [&](const T* run, int64_t) {
      for (int v = 0; v < kVecs; v++) largest = max_magnitude(largest, load(run + v * kLanes));
    });
    args.scales[block] = max_magnitude(largest);
  }
  const float scale = args.scales[block];
  const float boost = __builtin_fabsf(scale) < 0x1p-64f ? 0x1p64f : 1;  // keeps the inverse finite
  const float inverse = scale == 0 ? 0 : 1 / (scale * boost);
  for_each_run(values, begin, end, [&](const T* run, int64_t first) {
    Vec scaled[kVecs];
    for (int v = 0; v < kVecs; v++) scaled[v] = load(run + v * kLanes) * boost * inverse;
    uint8_t packed[kRunBytes];
    encoder.encode(scaled, packed);
    if (first + kRun <= end) {
      memcpy(args.codes + first / 2, packed, kRunBytes);
    } else {
      memcpy(args.codes + first / 2, packed, ceil_div(end - first, 2));
    }
  });
}

bool quantize(const QuantizeArgs* args) {
  return with_dtype(args->dtype, [&](auto element) {
    const int64_t blocks = ceil_div(args->count, args->block_size);
    return parallel_for(blocks, args->block_size, [&](int64_t begin, int64_t end) {
      const Encoder encoder(args->boundaries, args->order);
      for (; begin < end; begin++) quantize_block<decltype(element)>(*args, encoder, begin);
    });
  });
}

template <class T>
void dequantize_runs(const DequantizeArgs args, int64_t begin, int64_t end) {
  const Decoder decoder(args.weight.codebook);
  const auto decode = [&](const uint8_t* packed, int64_t first, T* out) {
    const float scale = block_scale(args.weight, first >> args.weight.block_shift);
    Vec values[kVecs];
    decoder.decode(packed, values);
    for (int v = 0; v < kVecs; v++) store(out + v * kLanes, from_decoder_order(values[v] * scale));
  };
  T* out = static_cast<T*>(args.out);
  int64_t first = begin * kRun;
  const int64_t last = lesser(end * kRun, args.count);
  for (; first + kRun <= last; first += kRun)
    decode(args.weight.codes + first / 2, first, out + first);
  if (first < last) {
    uint8_t packed[kRunBytes] = {};
    T values[kRun];
    memcpy(packed, args.weight.codes + first / 2, ceil_div(last - first, 2));
    decode(packed, first, values);
    memcpy(out + first, values, (last - first) * sizeof(T));
  }
}

bool dequantize(const DequantizeArgs* args) {
  return with_dtype(args->dtype, [&](auto element) {
    return parallel_for(ceil_div(args->count, kRun), kRun, [&](int64_t begin, int64_t end) {
      dequantize_runs<decltype(element)>(*args, begin, end);
    });
  });
}

}  // namespace
}  // namespace kbit
