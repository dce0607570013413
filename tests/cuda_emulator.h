// Enough of CUDA and PTX to run the fused matmuls on a CPU. cuda_emulator.py says how it is used.
//
// Thread blocks run one after another, without clusters. Their threads are coroutines.
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes)
#define __builtin_assume(fact)

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;

struct uint2 {
  u32 x, y;
};
struct uint4 {
  u32 x, y, z, w;
};
struct float4 {
  float x, y, z, w;
};

alignas(1024) u8 shared[256 * 1024];
uint2 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum Outcome { kDone, kDeadlock, kUnknownInstruction, kPastSharedMemory, kMisaligned };

struct Barrier {
  u32 arrived, phase, expected;
};
struct Copy {
  u32 target, size, taken, group;
  const void* source;
};

struct Thread {
  ucontext_t context;
  bool has_ended;
  u32 words[6];  // what it shows to its warp
  Copy copies[256];
  u32 begun, landed, groups;
  char stack[64 * 1024];
};

Thread threads[1024];
Barrier warps[32], named[2], in_memory[sizeof shared / 8];
ucontext_t scheduler;
Outcome outcome;
u64 progress;

void yield() { swapcontext(&threads[threadIdx.x].context, &scheduler); }

void arrive(Barrier& barrier, u32 expected) {
  progress++;
  if (++barrier.arrived == expected) barrier.arrived = 0, barrier.phase ^= 1;
}

void await(const Barrier& barrier, u32 phase) {
  while (barrier.phase == phase) yield();
}

void meet(Barrier& barrier, u32 expected) {
  const u32 phase = barrier.phase;
  arrive(barrier, expected);
  await(barrier, phase);
}

u32 lane() { return threadIdx.x % 32; }
void meet_warp() { meet(warps[threadIdx.x / 32], 32); }
const u32* words_of(u32 lane) { return threads[threadIdx.x / 32 * 32 + lane].words; }

// An operand of an `asm` statement.
struct Operand {
  u64 bits = 0;
  void* target = nullptr;

  template <class T>
  Operand(T value, void* target = nullptr) : target(target) {
    memcpy(&bits, &value, sizeof value);
  }
  void set(u32 word) const { memcpy(target, &word, 4); }
};

void show(const Operand* words, int count) {
  meet_warp();
  for (int i = 0; i < count; i++) threads[threadIdx.x].words[i] = words[i].bits;
  meet_warp();
}

u32 shared_word(u32 address, u32 size = 4) {
  u32 word = 0;
  if (address % size) outcome = kMisaligned;
  memcpy(&word, shared + address, size);
  return word;
}

float as_float(u32 bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

u32 as_bits(float value) { return Operand(value).bits; }

// A 16-bit float with so many bits of mantissa.
double widened(u32 bits, int mantissa = BF16 ? 7 : 10) {
  const int top = 0x7fff >> mantissa, exponent = (bits & 0x7fff) >> mantissa;
  const int fraction = bits % (1 << mantissa), sign = bits & 0x8000 ? -1 : 1;
  if (exponent == top) return fraction ? NAN : sign * INFINITY;
  const int whole = fraction + (exponent ? 1 << mantissa : 0);
  return sign * ldexp(whole, (exponent ? exponent : 1) - top / 2 - mantissa);
}

u32 rounded(double value) {
  constexpr int kMantissa = BF16 ? 7 : 10, kTop = 0x7fff >> kMantissa, kLeast = 1 - kTop / 2;
  if (std::isnan(value)) return 0x7fff;
  const double size = fmin(fabs(value), ldexp(1, kTop / 2 + 1));
  const int exponent = ilogb(fmax(size, ldexp(1, kLeast)));
  const u32 whole = nearbyint(ldexp(size, kMantissa - exponent));
  return std::signbit(value) << 15 | ((exponent - kLeast) << kMantissa) + whole;
}

// Adds a matrix of 16 x `depth`, which the warp shows, times the matrix `b` of `depth` x 8.
template <class B>
void multiply(const Operand* sums, B b, int depth = 16) {
  for (int i = 0; i < 4; i++) {
    double sum = as_float(sums[i].bits);
    for (int k = 0; k < depth; k++) {
      const u32 a = words_of(lane() / 4 * 4 + k % 8 / 2)[i / 2 + k / 8 * 2] >> k % 2 * 16;
      sum += widened(a) * widened(b(k, lane() % 4 * 2 + i % 2));
    }
    sums[i].set(as_bits(sum));
  }
}

// Copies land as late as they may.
void land(u32 pending) {
  Thread& own = threads[threadIdx.x];
  for (; own.landed < own.begun; own.landed++) {
    const Copy& copy = own.copies[own.landed % 256];
    if (copy.group + pending >= own.groups) break;
    memset(shared + copy.target, 0, copy.size);
    memcpy(shared + copy.target, copy.source, copy.taken);
  }
}

u32 swizzled(u32 address) { return address ^ address / 128 % 8 * 16; }

void copy_box(u32 place, const u64* map, u64 column, u64 row, bool is_store) {
  u8* matrix = reinterpret_cast<u8*>(map[0]);
  const u64 height = map[1], width = map[2] * map[4], box_rows = map[3], byte = column * map[4];
  if (place % 1024 || byte % 16 || width % 16) outcome = kMisaligned;
  for (u32 i = 0; i < box_rows * 128; i++) {
    const u64 r = row + i / 128, c = byte + i % 128;
    u8 outside = 0, &far = r < height && c < width ? matrix[r * width + c] : outside;
    u8& near = shared[swizzled(place + i)];
    is_store ? far = near : near = far;
  }
}

void ptx(const char* text, std::initializer_list<Operand> outs = {},
         std::initializer_list<Operand> ins = {}) {
  const Operand *out = outs.begin(), *given = ins.begin();
  const auto is = [&](const char* start) { return !strncmp(text, start, strlen(start)); };
  const auto in = [&](int index) { return given[index].bits; };
  Thread& own = threads[threadIdx.x];
  if (is("fma.rn.") || is("mul.rn.")) {
    const auto half = [&](int shift) {
      const double a = widened(in(0) >> shift);
      if (is("mul")) return rounded(a * widened(out->bits >> shift)) << shift;
      return rounded(a * widened(in(1) >> shift) + widened(in(2) >> shift)) << shift;
    };
    out->set(half(0) | half(16));
  } else if (is("lop3.b32 %0, %1, %2, %3, 0xea")) {
    out->set(in(0) & in(1) | in(2));
  } else if (is("cvt.rn.") || strstr(text, "a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {b, a}")) {
    out->set(rounded(as_float(in(0))) << 16 | rounded(as_float(in(1))));
  } else if (is("mov.b32 %0, {%1, %1}")) {
    out->set(0x10001 * in(0));
  } else if (is("cvt.rna.tf32")) {
    out->set(std::isnan(as_float(in(0))) ? 0x7fffe000 : in(0) + 0x1000 & ~0x1fff);
  } else if (is("cvt.f32.f16")) {
    out->set(as_bits(widened(in(0), 10)));
  } else if (is("ld.shared")) {
    for (u32 i = 0; i < outs.size(); i++)
      out[i].set(shared_word(in(0) + 4 * i, is("ld.shared.u16") ? 2 : 4));
  } else if (is("ldmatrix.sync.aligned.m8n8.x4.shared")) {
    show(given, 1);
    for (int i = 0; i < 4; i++)
      out[i].set(shared_word(*words_of(8 * i + lane() / 4) + lane() % 4 * 4));
  } else if (is("stmatrix.sync.aligned.m8n8.x4.trans.shared")) {
    show(given, 1);
    for (int i = 0; i < 8; i++) {
      const u32 pair = in(1 + i / 2) >> i % 2 * 16;
      memcpy(shared + *words_of(i / 2 * 8 + lane() % 4 * 2 + i % 2) + lane() / 4 * 2, &pair, 2);
    }
  } else if (is("mma.sync.aligned.m16n8k16")) {
    show(given, 6);
    multiply(out,
             [](int k, int n) { return words_of(4 * n + k % 8 / 2)[4 + k / 8] >> k % 2 * 16; });
  } else if (is("mma.sync.aligned.m16n8k8")) {
    show(given, 3);
    multiply(out, [](int k, int n) { return words_of(4 * n + k / 2)[2] >> k % 2 * 16; }, 8);
  } else if (is("mma.sync.aligned.m16n8k4.row.col.f32.tf32")) {
    show(given, 3);
    for (int i = 0; i < 4; i++) {
      double sum = as_float(out[i].bits);
      for (int k = 0; k < 4; k++) {
        const u32 a = words_of(lane() / 4 * 4 + k)[i / 2];
        const u32 b = words_of((lane() % 4 * 2 + i % 2) * 4 + k)[2];
        sum += double(as_float(a & ~0x1fff)) * as_float(b & ~0x1fff);
      }
      out[i].set(as_bits(sum));
    }
  } else if (is("wgmma.mma_async.sync.aligned.m64n")) {
    show(given, 4);
    const u32 start = in(4) % (1 << 14) * 16;
    for (int first = 0; first < atoi(strstr(text, "m64n") + 4); first += 8) {
      multiply(out + first / 2, [&](int k, int n) {
        return shared_word(swizzled(start + (first + n) * 128 + 2 * k), 2);
      });
    }
  } else if (is("cp.async.ca.") || is("cp.async.cg.")) {
    const u32 size = atoi(strstr(text, "[%1],") + 5);
    if (in(0) % size || in(1) % size) outcome = kMisaligned;
    own.copies[own.begun++ % 256] = {u32(in(0)), size, u32(in(2)), own.groups, (void*)in(1)};
  } else if (is("cp.async.commit_group")) {
    own.groups++;
  } else if (is("cp.async.wait_")) {
    land(ins.size() ? in(0) : 0);
  } else if (is("cp.async.bulk.tensor.2d.shared")) {
    copy_box(in(0), reinterpret_cast<const u64*>(in(1)), in(2), in(3), false);
  } else if (is("cp.async.bulk.tensor.2d.global")) {
    copy_box(in(3), reinterpret_cast<const u64*>(in(0)), in(1), in(2), true);
  } else if (!*text || is("cp.async.bulk.wait_group") || is("fence.") || is("createpolicy")) {
  } else if (is("mbarrier.init")) {
    in_memory[in(0) / 8] = {0, 0, u32(in(1))};
  } else if (is("mbarrier.arrive")) {
    arrive(in_memory[in(0) / 8], in_memory[in(0) / 8].expected);
  } else if (strstr(text, "mbarrier.try_wait.parity")) {
    await(in_memory[in(0) / 8], in(1));
  } else if (is("bar.sync")) {
    meet(named[in(0)], in(1));
  } else if (!strstr(text, "prefetch") && !is("griddep") && !is("wgmma") && !is("setmaxnreg")) {
    outcome = kUnknownInstruction;
  }
}

void (*body)();

Outcome run_block(u32 shared_bytes) {
  memset(shared, 0xff, sizeof shared);  // NaNs, in any type
  for (u32 i = 0; i < blockDim.x; i++) {
    Thread& thread = threads[i];
    thread.has_ended = thread.begun = thread.landed = thread.groups = 0;
    getcontext(&thread.context);
    thread.context.uc_stack.ss_sp = thread.stack,
    thread.context.uc_stack.ss_size = sizeof thread.stack;
    thread.context.uc_link = &scheduler;
    makecontext(
        &thread.context, [] { body(), threads[threadIdx.x].has_ended = true, progress++; }, 0);
  }
  for (u32 running = 1; running;) {
    const u64 before = progress;
    for (threadIdx.x = running = 0; threadIdx.x < blockDim.x; threadIdx.x++) {
      if (!threads[threadIdx.x].has_ended) swapcontext(&scheduler, &threads[threadIdx.x].context);
      running += !threads[threadIdx.x].has_ended;
    }
    if (progress == before) return kDeadlock;
  }
  for (u32 i = shared_bytes; i < sizeof shared; i++)
    if (shared[i] != 0xff) return kPastSharedMemory;
  return outcome;
}

template <class Args>
Outcome launch(void (*kernel)(Args), const void* bytes, uint2 grid, u32 count, u32 shared_bytes) {
  static Args args;
  static auto function = kernel;
  memcpy(&args, bytes, sizeof args);
  body = [] { function(args); }, blockDim.x = count, gridDim = grid, outcome = kDone;
  for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++)
      if (const Outcome result = run_block(shared_bytes)) return result;
  return kDone;
}

}  // namespace emulator

template <class T>
emulator::Operand asm_input(T value) {
  return value;
}
template <class T>
emulator::Operand asm_output(T& value) {
  return {value, &value};
}

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  return a < b ? a : b;
}
template <class T>
T __ldcs(const T* address) {
  if (reinterpret_cast<u64>(address) % sizeof(T)) emulator::outcome = emulator::kMisaligned;
  return *address;
}
u32 max(u32 a, u32 b) { return a > b ? a : b; }
uint2 make_uint2(u32 x, u32 y) { return {x, y}; }
uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }
float __uint_as_float(u32 bits) { return emulator::as_float(bits); }
u32 __float_as_uint(float value) { return emulator::as_bits(value); }
float __fadd_rn(float a, float b) { return a + b; }
float __fmul_rn(float a, float b) { return a * b; }
u32 __cvta_generic_to_shared(const u8* address) { return address - shared; }
void __syncthreads() { emulator::meet(emulator::named[0], blockDim.x); }
void __syncwarp() { emulator::meet_warp(); }

u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++)
    result |= u8((u64(high) << 32 | low) >> (selector >> 4 * i) % 8 * 8) << 8 * i;
  return result;
}

u32 __dp4a(u32 a, u32 b, u32 sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += u8(a >> shift) * u8(b >> shift);
  return sum;
}

template <class T>
T __shfl_sync(u32, T value, u32 source, u32 width = 32) {
  const emulator::Operand own = value;
  emulator::show(&own, 1);
  memcpy(&value, emulator::words_of(emulator::lane() / width * width + source % width), 4);
  return value;
}
