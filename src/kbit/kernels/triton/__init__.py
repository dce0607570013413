"""Triton kernels, for any GPU that Triton supports. `TRITON_INTERPRET=1` runs them on the CPU."""

import torch
import triton

from kbit.kernels.interface import BackendUnavailableError, require_gpu
from kbit.kernels.triton.codec import plan_dequantize, quantize
from kbit.kernels.triton.launcher import INTERPRETED
from kbit.kernels.triton.linear import plan_linear

__all__ = ["BITS", "load", "plan_dequantize", "plan_linear", "quantize", "runs_on"]

BITS = dict.fromkeys(("quantize", "plan_dequantize", "plan_linear"), (4, 8))


def load() -> str:
    if INTERPRETED:
        return f"Triton {triton.__version__}, interpreted"
    require_gpu()
    try:
        triton.runtime.driver.active.get_current_target()  # builds a C stub, so needs a compiler
    except Exception as error:
        raise BackendUnavailableError(f"Triton cannot start: {error}") from error
    return f"Triton {triton.__version__}"


def runs_on(device: torch.device) -> bool:
    return device.type == ("cpu" if INTERPRETED else "cuda")
