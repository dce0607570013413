// Runs a list of steps, such as a whole decoder's for one token.
#pragma once

#include "attention.h"
#include "experts.h"
#include "linear.h"
#include "prefill.h"
#include "training.h"

namespace kbit {
namespace {

template <class Args>
bool run_typed(const void* from) {
  const Args& args = *static_cast<const Args*>(from);
  return with_dtype(args.dtype, [&](auto element) { return run(args, element); });
}

bool run_step(StepKind kind, const void* args) {
  switch (kind) {
    case kAddNorm:
      return run_typed<AddNormArgs>(args);
    case kGate:
      return run_typed<GateArgs>(args);
    case kAttend:
      return run_typed<AttendArgs>(args);
    case kAdapt:
      return run_typed<AdaptArgs>(args);
    case kDense:
      return run_typed<DenseArgs>(args);
    case kPacked:
      return linear(static_cast<const LinearArgs*>(args));
    case kPackedInInt8:
      return KBIT_KERNELS.int8_activation_linear(static_cast<const LinearArgs*>(args));
    case kRoute:
      return run_typed<RouteArgs>(args);
    case kGrouped:
      return grouped(static_cast<const GroupedArgs*>(args));
    case kCombine:
      return run_typed<CombineArgs>(args);
    case kRotate:
      return run_typed<RotateArgs>(args);
    case kNormGradient:
      return run_typed<NormGradientArgs>(args);
    case kGateGradient:
      return run_typed<GateGradientArgs>(args);
    case kPrefill:
      return prefill(*static_cast<const PrefillArgs*>(args));
  }
  return false;
}

inline const Step* after(const Step* step) {
  return reinterpret_cast<const Step*>(reinterpret_cast<const char*>(step + 1) + step->size);
}

// Null unless the step multiplies one row by a packed weight.
inline const LinearArgs* one_row_product(const Step* step) {
  const bool is_packed = step->size && (step->kind == kPacked || step->kind == kPackedInInt8);
  const auto* const args = reinterpret_cast<const LinearArgs*>(step + 1);
  return is_packed && args->rows == 1 ? args : nullptr;
}

// The products of one row, such as the queries, keys and values, are one job: in a small model,
// starting the threads takes as long as a product. Each thread prepares the row for itself, which
// is quicker than fetching it from another's cache. Returns the next step, or null on failure.
const Step* run_products(const Step* first) {
  const LinearArgs& shared = *one_row_product(first);
  const Step* last = first;
  int64_t height = 0;
  for (const LinearArgs* own; (own = one_row_product(last)) && own->x == shared.x;
       last = after(last)) {
    height += own->out_features;
  }
  const auto multiply = [&](int64_t begin, int64_t end) {
    bool succeeded = true;
    is_within_job = true;
    for (const Step* step = first; succeeded && end > 0; step = after(step)) {
      const LinearArgs& all = *one_row_product(step);
      const int64_t from = begin > 0 ? begin : 0, to = lesser(end, all.out_features);
      if (from < to) {
        LinearArgs own = with_weight_rows(all, from, to);
        own.y = static_cast<char*>(all.y) + from * size_of(all.dtype);
        succeeded = run_step(step->kind, &own);
      }
      begin -= all.out_features, end -= all.out_features;
    }
    is_within_job = false;
    return succeeded;
  };
  return parallel_for(height, shared.in_features, multiply, 16) ? last : nullptr;
}

bool run_steps(const Step* step) {
  threads_are_awake = true;
  while (step && step->size) {
    step = one_row_product(step)            ? run_products(step)
           : run_step(step->kind, step + 1) ? after(step)
                                            : nullptr;
  }
  threads_are_awake = false;
  return step;
}

}  // namespace
}  // namespace kbit
