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

bool run_steps(const Step* step) {
  threads_are_awake = true;
  while (step->size && run_step(step->kind, step + 1))
    step = reinterpret_cast<const Step*>(reinterpret_cast<const char*>(step + 1) + step->size);
  threads_are_awake = false;
  return !step->size;
}

}  // namespace
}  // namespace kbit
