// The table of an instruction set's kernels, over all that the including file defines.
#pragma once

#include "codec.h"
#include "int8.h"
#include "linear.h"
#include "rounding.h"
#include "search.h"
#include "steps.h"
#include "update.h"

#if KBIT_LANES >= 8 || defined(KBIT_NEON)
#include "int8_activations.h"
#else
// Without a shuffle of bytes it is slower than multiplying floats.
constexpr auto int8_activation_linear = nullptr;
#endif

const kbit::Kernels kbit::KBIT_KERNELS = {
    quantize,    dequantize,    linear,      int8_activation_linear,
    grouped,     quantize_rows, int8_matmul, round_to_grid,
    best_scales, update,        run_steps};
