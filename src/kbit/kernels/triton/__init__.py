"""Triton kernels, for any GPU that Triton supports. `TRITON_INTERPRET=1` runs them on the CPU."""

import torch
import triton

from kbit.kernels.interface import STEP_KINDS, TUNED_KINDS, BackendUnavailableError, require_gpu
from kbit.kernels.triton.cache import despite_cache
from kbit.kernels.triton.codec import plan_dequantize, quantize
from kbit.kernels.triton.fp8_codec import rounded_to_fp8
from kbit.kernels.triton.fp8_matmul import plan_fp8_linear
from kbit.kernels.triton.grouped import plan_grouped
from kbit.kernels.triton.int8_codec import quantize_rows
from kbit.kernels.triton.int8_matmul import int8_matmul
from kbit.kernels.triton.launcher import INTERPRETED
from kbit.kernels.triton.linear import plan_linear
from kbit.kernels.triton.nesting import nest
from kbit.kernels.triton.rounding import fake_quantize, fake_quantize_backward
from kbit.kernels.triton.search import best_scales, can_search
from kbit.kernels.triton.steps import plan_step
from kbit.kernels.triton.update import measure, update

OFFERS = {
    "quantize": (4, 8),
    "nest": (8,),
    **dict.fromkeys(("plan_dequantize", "plan_linear", "plan_grouped"), TUNED_KINDS),
    **dict.fromkeys(("quantize_rows", "int8_matmul", "fake_quantize", "best_scales"), ("int8",)),
    "rounded_to_fp8": ("int8",),
    "plan_step": STEP_KINDS,
    "plan_fp8_linear": (8, "compact"),
    "update": (8, 32),
}


def load() -> str:
    if INTERPRETED:
        return f"Triton {triton.__version__}, interpreted"
    require_gpu()
    try:
        # This builds a C stub, so it needs a compiler.
        despite_cache(lambda: triton.runtime.driver.active.get_current_target())
    except Exception as error:
        raise BackendUnavailableError(f"Triton cannot start: {error}") from error
    return f"Triton {triton.__version__}"


def runs_on(device: torch.device) -> bool:
    return device.type == ("cpu" if INTERPRETED else "cuda")
