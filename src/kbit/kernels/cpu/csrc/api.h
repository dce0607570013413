// The C interface of the CPU core. Python checks all sizes before it calls.
#pragma once

#include <stdint.h>

#ifdef _WIN32
#define KBIT_EXPORT extern "C" __declspec(dllexport)
#else
#define KBIT_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace kbit {

enum Dtype : int64_t { kFloat32, kFloat16, kBFloat16 };

// As in formats/scales.py. The first three are those of Dtype.
enum EncodingKind : int64_t {
  kPlainFloat32,
  kPlainFloat16,
  kPlainBFloat16,
  kTwoLevel,
  kPackedWhole,
  kTiled
};

struct Encoding {
  EncodingKind kind;
  int64_t bits, lowest, outer_shift;  // if packed. 2 to the last, from 8 to 32, share an outer one
};

// Without a codebook, the codes are signed bytes, and are also multiplied by `unit`. A codebook of
// 5 or 6 bits has consecutive whole numbers.
struct Weight {
  const uint8_t* codes;
  const void* scales;
  const float* codebook;
  const void* outer_scales;
  const float* scale_codebook;
  const float* scale_offset;
  const void *zeros, *outer_zeros;  // or null
  int64_t bits, block_size;
  int64_t block_shift;  // log2 of the block size, or -1 if that is not whole
  double unit;
  Encoding scale_encoding, zero_encoding;
  int64_t offset_sign;  // by which the zeros are added after scaling, or 0 for zero points
  int64_t width;
};

struct Grid {
  float lowest, highest, scale;
  int32_t signs;
};

struct QuantizeArgs {
  const void* values;
  uint8_t* codes;
  float* scales;  // written if `find_scales`, else read
  const float* boundaries;
  const int32_t* order;
  const uint8_t* starts;  // set for 8-bit codes, null for 4-bit ones
  const float* buckets;   // or null; they replace the three tables above
  int64_t block_size, count, find_scales;
  Dtype dtype;
};

struct DequantizeArgs {
  void* out;
  Weight weight;
  int64_t count;
  Dtype dtype;
};

struct LinearArgs {
  const void* x;
  const void* bias;  // or null
  void* y;
  Weight weight;
  int64_t rows, out_features;
  int64_t in_features;  // a multiple of 32, or with row scales of 8
  int64_t first_row;    // of the scales and zero points, if the codes are a part of a weight's
  Dtype dtype;
  Grid input_grid;  // x is rounded to it, unless its scale is 0
};

// `all` has the rows of all experts. y has a row for each id.
struct GroupedArgs {
  LinearArgs all;
  const int64_t* ids;
  int64_t count, pairs, in_int8;
};

struct QuantizeRowsArgs {
  const void* values;
  int8_t* codes;
  float* scales;   // written if `find_scales`, else read
  bool* outliers;  // starts out false; unused if `threshold` is 0
  int64_t rows, width, find_scales;
  Dtype dtype;
  double threshold;
};

// y is a @ b.T in int32 or, with scales, (a @ b.T * a_scales / 127 + addend) * b_scales / 127 +
// bias.
struct Int8MatmulArgs {
  void* y;
  const int8_t *a, *b;
  const float *a_scales, *b_scales, *addend;
  const void* bias;
  int64_t rows, height, width;
  Dtype dtype;
};

// With `grad`, `out` is its masked copy or null, and `sums` gets a value for each piece of a block.
struct RoundingArgs {
  const void* x;
  void* out;
  const void* grad;
  float* sums;
  const float *scales, *zeros;  // or null
  int64_t count, block_size, piece;
  Dtype dtype;
  Grid grid;
};

// All is float32. `size` is a multiple of 8, and unless they are `whole` there are at most 16
// levels.
struct SearchArgs {
  const float *blocks, *weights, *values, *boundaries, *candidates,
      *zeros;  // weights and zeros may be null
  float* out;
  int64_t count, size, tries, levels, whole, refit;
};

constexpr int kMaxMoments = 3;
enum Rule : int64_t { kSgd, kLion, kAdam, kAdemamix, kRmsprop, kCenteredRmsprop };

struct Coefficients {
  float lr, gradient_scale, l2, decay, eps;
  float keep[kMaxMoments], gain[kMaxMoments], mix[kMaxMoments];
};

// The addresses of a parameter's moments follow its row, and then those of any scales.
struct TableRow {
  int64_t first_tile, seed;
  const void* grad;
  int64_t count;
  void* param;
};

// The rows follow it. kernels/update_args.py describes the table and the factors.
struct UpdateArgs {
  const float* codes;    // each moment's 256 values, ramps and buckets; null for float32 state
  const float* factors;  // or null
  float* partials;       // if set, they start as zeros and nothing else is written
  int64_t tensors, tiles, tile, factor_rows, moments, stochastic, stochastic_moments;
  Rule rule;
  Dtype param_dtype, grad_dtype;
  Coefficients numbers;
};

// kernels/steps.py says what the steps do.
enum StepKind : int64_t {
  kAddNorm,
  kGate,
  kAttend,
  kAdapt,
  kDense,
  kPacked,
  kPackedInInt8,
  kRoute,
  kGrouped,
  kCombine,
  kRotate,
  kNormGradient,
  kGateGradient,
  kPrefill
};

// Its arguments follow it, and then the next step. A size of 0 ends the list.
struct Step {
  StepKind kind;
  int64_t size;
};

struct Norm {
  const void* weight;  // or null for no norm
  float eps, offset;
};

struct AddNormArgs {
  void* x;
  const void* delta;  // or null
  void* out;
  Norm norm, delta_norm;
  int64_t rows, width;
  Dtype dtype;
  double factor;
};

struct GateArgs {
  const void *x, *up;
  void* out;
  int64_t rows, width, x_stride, up_stride, column_stride;
  Dtype dtype;
  float linear, cubic, limit, shift;
};

struct RotateArgs {
  const void* x;
  const float* turns;
  void* out;
  int64_t batch, tokens, heads, size, batch_stride, token_stride, head_stride;
  int64_t tables, turning, backward;
  Dtype dtype;
};

struct Heads {
  const float* start;
  int64_t batch_stride, head_stride, token_stride;
};

struct PrefillArgs {
  Heads q, k, v;
  float* out;
  int64_t batch, heads, tokens, size, kv_heads;
  double scale;
};

struct NormGradientArgs {
  const void *x, *grad;
  void* out;
  Norm norm;
  int64_t rows, width;
  Dtype dtype;
};

struct GateGradientArgs {
  const void *x, *up, *grad;
  void *x_grad, *up_grad, *out;
  int64_t rows, width, x_stride, up_stride;
  Dtype dtype;
  float linear, cubic;
};

struct RouteArgs {
  const void *x, *weight, *bias;  // the bias may be null
  const float* correction;        // or null
  int64_t* ids;
  float* out;
  int64_t rows, count, width, top_k, by_sigmoid, normalized, groups, kept_groups;
  Dtype dtype, own_dtype;
  double factor;
};

struct CombineArgs {
  const void* x;
  const float* weights;
  const void *shared, *shared_gate;  // or null
  void* out;
  int64_t rows, top_k, width;
  Dtype dtype;
};

struct DenseArgs {
  const void *x, *weight, *bias;  // the bias may be null
  void* out;
  int64_t rows, height, width;
  Dtype dtype;
};

struct AdaptArgs {
  const void *x, *down, *up;
  void* out;
  int64_t rows, width, height, rank;
  Dtype dtype, own_dtype;
  double factor;
};

// The two kinds of rows in `Slots.table`.
struct CachedTokens {
  int64_t length;
  const bool* mask;
  int64_t mask_stride;
};

struct CachedLayer {
  void *keys, *values;
  int64_t capacity, first, window;
};

struct AttendArgs {
  const void *q, *k, *v, *rotary, *sinks;
  void* out;
  const CachedTokens* tokens;
  const CachedLayer* layer;
  Norm q_norm, k_norm;
  int64_t rows, heads, kv_heads, head_size, rotary_size, q_stride, k_stride, v_stride;
  Dtype dtype;
  float scale, softcap;
};

// The signature of torch_parallel_for.
using RangeFunction = void (*)(int64_t begin, int64_t end, void* context);
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, RangeFunction, void*);

// One instruction set's kernels. Each returns false if memory or a thread could not be had.
struct Kernels {
  bool (*quantize)(const QuantizeArgs*);
  bool (*dequantize)(const DequantizeArgs*);
  bool (*linear)(const LinearArgs*);
  bool (*int8_activation_linear)(const LinearArgs*);  // or null; for 4 bits without zero points
  bool (*grouped)(const GroupedArgs*);
  bool (*quantize_rows)(const QuantizeRowsArgs*);
  bool (*int8_matmul)(const Int8MatmulArgs*);
  bool (*round_to_grid)(const RoundingArgs*);
  bool (*best_scales)(const SearchArgs*);
  bool (*update)(const UpdateArgs*);
  bool (*run_steps)(const Step*);
};

extern const Kernels portable_kernels, avx2_kernels, avx512bw_kernels, avx512_kernels, neon_kernels;
extern ParallelFor thread_pool;

// For fresh memory that is about to be filled. Faults on small pages take longer than the filling.
void prefer_huge_pages(void* start, int64_t bytes);

}  // namespace kbit

// Goes up with each change to this file's structs, as it does in library.py.
KBIT_EXPORT int kbit_interface_version();

// The kernels for one of library.py's sets, or null if this build or processor lacks them.
KBIT_EXPORT const kbit::Kernels* kbit_kernels(const char* instruction_set);

// With null, all work runs on the calling thread.
KBIT_EXPORT void kbit_set_thread_pool(kbit::ParallelFor pool);
