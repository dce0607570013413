// An optimizer step, over the Vec of the including file. It follows reference/update.py.
//
// A block is widened into buffers that stay in the first cache, where the rule runs. So the rules
// are compiled once, and not for each dtype and kind of state.
#pragma once

#include "codec.h"

namespace kbit {
namespace {

constexpr int kBlock = 256;
constexpr int kAhead = 4 * kBlock;  // how far ahead inputs are fetched

struct alignas(64) Block {
  float param[kBlock], grad[kBlock], result[kBlock], moments[kMaxMoments][kBlock];
  uint32_t noise[kBlock];
  float extremes[kMaxMoments];
};

// What a rule works on: a Block's buffers, or for a whole block of float32 the tensors themselves.
struct Operands {
  const float *param, *grad;
  float* result;  // the new parameter, or if only `measuring` its direction
  bool measuring;
  // Where later inputs are. The rule fetches them while it waits for its divisions.
  const char* later[2];
  int64_t value_size[2];
};

template <class T>
void widen_block(float* to, const T* from, int64_t count) {
  for_each_run(from, 0, count, [&](const T* run, int64_t first) {
    for (int i = 0; i < kRun; i += kLanes) store(to + first + i, load(run + i));
  });
}

template <class T>
void narrow_block(T* to, const float* from, int64_t count) {
  int64_t i = 0;
#pragma GCC unroll 8
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  if (i < count) {
    T last[kLanes];
    store(last, load(from + i));
    copy_first(to + i, last, count - i);
  }
}

void decode_block(float* to, const uint8_t* codes, int64_t count, const ByteDecoder& decoder,
                  float scale) {
  for_each_run<kLongRun>(codes, 0, count, [&](const uint8_t* run, int64_t first) {
    Vec values[4];
    decoder.decode(run, values);
    for (int v = 0; v < 4; v++) store(to + first + v * kLanes, values[v] * scale);
  });
}

// The value of the largest magnitude, the positive one of two. A NaN is the largest.
class Extreme {
 public:
  // As signed integers the most positive float is the largest, and as unsigned the most negative.
  void add(Vec v) {
    positive_ = Ints(v) > positive_ ? Ints(v) : positive_;
    negative_ = Bits(v) > negative_ ? Bits(v) : negative_;
  }

  float value() const {
    // With the sign as the lowest bit, one unsigned maximum chooses between them.
    const Bits a = Bits(positive_) << 1 | 1, b = (negative_ << 1 | negative_ >> 31) ^ 1;
    const uint32_t key = largest_lane(a > b ? a : b);
    return bit_cast<float>(key >> 1 | ~key << 31);
  }

 private:
  Ints positive_ = {};
  Bits negative_ = {};
};

// Rounds stochastically, by the `moment_ramps` of formats/moments.py. It needs no large table.
template <bool kSigned>
void encode_by_ramps(uint8_t* __restrict codes, const float* from, float inverse,
                     const float* ramps, const uint32_t* noise) {
  // In one loop, the long chain of dependent steps would leave the processor waiting.
  alignas(64) float sizes[kBlock];
  alignas(64) int32_t decades[kBlock];
#pragma GCC unroll 4
  for (int at = 0; at < kBlock; at += kLanes) {
    const Ints bits = Ints(load(from + at) * inverse), one = Ints(splat(1));
    const Ints whole = kSigned ? bits & 0x7fffffff : bits > 0 ? bits : Ints{};
    const Vec size = Vec(whole < one ? whole : one);
    Ints k = (size >= ramps[4]) & 4;
    k += (size >= pick<8>(ramps + 2, k)) & 2;
    store(sizes + at, size), write(decades + at, k - (size >= pick<8>(ramps + 1, k)));
  }
  for (int first = 0; first < kBlock; first += kLongRun) {
    Bits found[4];
#pragma GCC unroll 4
    for (int v = 0; v < 4; v++) {
      const int at = first + v * kLanes;
      const Vec size = load(sizes + at), x = kSigned ? load(from + at) * inverse : size;
      const Ints k = read<Ints>(decades + at);
      const auto line = [&](int row) {
        return size * pick<8>(ramps + 16 * row, k) + pick<8>(ramps + 16 * row + 16, k);
      };
      const Vec a = line(1), b = line(3), lower = a < b ? a : b;
      const Vec least = x > 0 ? splat(ramps[80]) : splat(0);
      const Ints place = __builtin_convertvector(lower > least ? lower : least, Ints);
      const Ints chance = Ints(read<Bits>(noise + at) >> 10);
      Ints code = (place + chance) >> 22;
      if constexpr (kSigned) {
        code = (((x < 0 ? -place : place) + chance) >> 22) + 127;
        code = code < 0 ? 0 : code;
      }
      found[v] = Bits(code > 255 ? 255 : code);
    }
    store_low_bytes(codes + first, found);
  }
}

template <Rule kRule>
void apply_rule(const Coefficients c, int64_t moments, const Operands operands, Block& block) {
  Extreme extremes[kMaxMoments];
#pragma GCC unroll 2
  for (int i = 0; i < kBlock; i += kLanes) {
    for (int part = 0; part < 2 && i % 16 == 0; part++)
      prefetch(operands.later[part] + i * operands.value_size[part], 1);
    const auto old = [&](int index) { return load(block.moments[index] + i); };
    const auto keep = [&](int index, Vec moment) {
      store(block.moments[index] + i, moment);
      extremes[index].add(moment);
      return moment;
    };
    const auto average = [&](int index, Vec input) {
      return keep(index, old(index) * c.keep[index] + input * c.gain[index]);
    };
    const Vec p = load(operands.param + i),
              g = load(operands.grad + i) * c.gradient_scale + p * c.l2;
    Vec direction = g;
    if constexpr (kRule == kSgd) {
      if (moments) direction = average(0, g) * c.mix[0] + g * c.mix[1];
    } else if constexpr (kRule == kLion) {
      const Vec blend = old(0) * c.mix[0] + g * c.mix[1];
      direction = blend > 0 ? splat(1) : blend < 0 ? splat(-1) : blend;
      average(0, g);
    } else if constexpr (kRule == kAdam) {
      Vec square = average(1, g * g);
      if (moments == 3) square = keep(2, max_magnitude(old(2), square));
      direction = average(0, g) * c.mix[0] / (root(square) * c.mix[1] + c.eps);
    } else if constexpr (kRule == kAdemamix) {
      const Vec blend = average(0, g) * c.mix[0] + average(1, g) * c.mix[2];
      direction = blend / (root(average(2, g * g)) * c.mix[1] + c.eps);
    } else {
      constexpr int kAverages = kRule == kRmsprop ? 1 : 2;
      const Vec centred = kAverages == 2 ? g - old(1) : g;
      direction = g / (root(average(0, centred * centred)) + c.eps);
      if (kAverages == 2) average(1, g);
      if (moments > kAverages) direction = average(kAverages, direction);
    }
    direction += p * c.decay;
    store(operands.result + i, operands.measuring ? direction : p - direction * c.lr);
  }
  for (int m = 0; m < kMaxMoments; m++) {
    if (m < moments) block.extremes[m] = extremes[m].value();
  }
}

void fill_with_noise(uint32_t* to, uint32_t first) {
  for (int i = 0; i < kBlock; i += kLanes) {
    Bits noise = Bits(lane_numbers()) + (first + i);
    noise = (noise ^ noise >> 16) * 0x85ebca6b;
    write(to + i, (noise ^ noise >> 13) * 0xc2b2ae35);
  }
}

void round_stochastically(float* values, const uint32_t* noise) {
  for (int i = 0; i < kBlock; i += kLanes) {
    const Vec v = load(values + i);
    store(values + i, v == v ? Vec((Bits(v) + (read<Bits>(noise + i) >> 16)) & 0xffff0000) : v);
  }
}

// One parameter of a batch, and the three stages that each of its blocks goes through.
class Stepper {
 public:
  Stepper(const UpdateArgs& args, int64_t index)
      : args_(args),
        index_(index),
        row_(row(args, index)),
        decoders_{decoder(0), decoder(1), decoder(2)},
        numbers_(args.numbers) {
    numbers_.gradient_scale *= factor(0), numbers_.lr *= factor(1);
  }

  static const TableRow& row(const UpdateArgs& args, int64_t index) {
    const int64_t width = sizeof(TableRow) + args.moments * (args.codes ? 2 : 1) * sizeof(void*);
    const char* rows = reinterpret_cast<const char*>(&args + 1);
    return *reinterpret_cast<const TableRow*>(rows + index * width);
  }

  void run(int64_t tile) {
    const int64_t begin = (tile - row_.first_tile) * args_.tile;
    for (int64_t first = begin; first < lesser(begin + args_.tile, row_.count); first += kBlock) {
      const int64_t count = lesser(kBlock, row_.count - first);
      compute(first, count);
      args_.partials ? measure(args_.partials + tile) : write(first, count);
    }
  }

 private:
  float factor(int row) const {
    return args_.factors ? args_.factors[row * args_.tensors + index_] : 1;
  }
  template <class T>
  T* state(int64_t part) const {
    return reinterpret_cast<T* const*>(&row_ + 1)[part];
  }
  enum Table { kValues = 0, kRamps = 256, kBuckets = kRamps + 96, kTables = kBuckets + 65536 };
  const float* table(int moment, Table part) const { return args_.codes + moment * kTables + part; }

  ByteDecoder decoder(int m) const {
    return ByteDecoder(args_.codes && m < args_.moments ? table(m, kValues) : kNoCodebook);
  }

  bool is_direct(Dtype dtype, int64_t count) const {
    return dtype == kFloat32 && count == kBlock && !args_.partials;
  }

  void compute(int64_t first, int64_t count) {
    if (count < kBlock) block_ = {};
    Operands operands;
    const auto input = [&](int part, Dtype dtype, float* buffer, const void* tensor) {
      const float* found = buffer;
      with_dtype(dtype, [&](auto element) {
        const auto* from = static_cast<const decltype(element)*>(tensor) + first;
        operands.later[part] = reinterpret_cast<const char*>(from + kAhead);
        operands.value_size[part] = sizeof element;
        if (is_direct(dtype, count)) {
          found = reinterpret_cast<const float*>(from);
        } else {
          widen_block(buffer, from, count);
        }
        return true;
      });
      return found;
    };
    operands.param = input(0, args_.param_dtype, block_.param, row_.param);
    operands.grad = input(1, args_.grad_dtype, block_.grad, row_.grad);
    operands.result = is_direct(args_.param_dtype, count) ? static_cast<float*>(row_.param) + first
                                                          : block_.result;
    operands.measuring = args_.partials;
    for (int m = 0; m < args_.moments; m++) {
      if (args_.codes) {
        const float scale = state<float>(args_.moments + m)[first / kBlock];
        prefetch(state<uint8_t>(m) + first + kAhead, kBlock);
        decode_block(block_.moments[m], state<uint8_t>(m) + first, count, decoders_[m], scale);
      } else {
        prefetch(state<float>(m) + first + kAhead, kBlock);
        widen_block(block_.moments[m], state<float>(m) + first, count);
      }
    }
    static constexpr decltype(&apply_rule<kSgd>) kRules[] = {
        apply_rule<kSgd>,      apply_rule<kLion>,    apply_rule<kAdam>,
        apply_rule<kAdemamix>, apply_rule<kRmsprop>, apply_rule<kCenteredRmsprop>};
    kRules[args_.rule](numbers_, args_.moments, operands, block_);
    if (count < kBlock) clear_padding(count);
  }

  // A rule may turn zeros into NaN.
  void clear_padding(int64_t count) {
    for (int64_t i = count; i < kBlock; i++) block_.result[i] = 0;
    for (int m = 0; m < args_.moments; m++) {
      for (int64_t i = count; i < kBlock; i++) block_.moments[m][i] = 0;
      Extreme extreme;
      for (int i = 0; i < kBlock; i += kLanes) extreme.add(load(block_.moments[m] + i));
      block_.extremes[m] = extreme.value();
    }
  }

  void measure(float* partials) const {
    const float* vectors[] = {block_.grad, block_.param, block_.result};
    for (const float* vector : vectors) {
      Vec squares = splat(0);
      for (int i = 0; i < kBlock; i += kLanes) squares += load(vector + i) * load(vector + i);
      *partials += sum(squares);
      partials += args_.tiles;
    }
    for (int m = 0; m < args_.moments; m++, partials += args_.tiles) {
      *partials = max_magnitude(splat(*partials), splat(block_.extremes[m]))[0];
    }
  }

  void write(int64_t first, int64_t count) {
    if (args_.stochastic || args_.stochastic_moments)
      fill_with_noise(block_.noise, row_.seed + first);
    if (!is_direct(args_.param_dtype, count)) {
      if (args_.stochastic) round_stochastically(block_.result, block_.noise);
      with_dtype(args_.param_dtype, [&](auto element) {
        narrow_block(static_cast<decltype(element)*>(row_.param) + first, block_.result, count);
        return true;
      });
    }
    for (int m = 0; m < args_.moments; m++) {
      if (!args_.codes) {
        narrow_block(state<float>(m) + first, block_.moments[m], count);
        continue;
      }
      float scale = args_.factor_rows > 2 ? factor(2 + m) : block_.extremes[m];
      if (__builtin_fabsf(scale) < 0x1p-126f) scale = 0;
      state<float>(args_.moments + m)[first / kBlock] = scale;
      uint8_t last[kBlock], *const codes = state<uint8_t>(m) + first;
      encode(m, scale == 0 ? 0 : 1 / scale, count < kBlock ? last : codes);
      if (count < kBlock) memcpy(codes, last, count);
    }
  }

  void encode(int m, float inverse, uint8_t* codes) const {
    const float* const from = block_.moments[m];
    const auto scaled = [=](int i) { return load(from + i) * inverse; };
    const bool is_signed = *table(m, kValues) < 0;
    if (args_.stochastic_moments >> m & 1) {
      const auto by_ramps = is_signed ? encode_by_ramps<true> : encode_by_ramps<false>;
      by_ramps(codes, from, inverse, table(m, kRamps), block_.noise);
    } else if (is_signed) {
      encode_in_buckets<17, kBlock>(codes, table(m, kBuckets), scaled);
    } else {
      encode_in_buckets<16, kBlock>(codes, table(m, kBuckets), scaled);
    }
  }

  const UpdateArgs& args_;
  const int64_t index_;
  const TableRow& row_;
  const ByteDecoder decoders_[kMaxMoments];
  Coefficients numbers_;
  Block block_;
};

bool update(const UpdateArgs* args) {
  return parallel_for(args->tiles, 8 * args->tile, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin, index = 0; tile < end; index++) {
      const bool is_last = index + 1 == args->tensors;
      const int64_t last = is_last ? end : lesser(end, Stepper::row(*args, index + 1).first_tile);
      if (tile >= last) continue;
      for (Stepper stepper(*args, index); tile < last; tile++) stepper.run(tile);
    }
  });
}

}  // namespace
}  // namespace kbit
