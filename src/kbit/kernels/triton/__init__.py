"""Triton kernels, for any GPU that Triton supports. `TRITON_INTERPRET=1` runs them on the CPU."""

import torch
import triton

from kbit.kernels.interface import BackendUnavailableError
from kbit.kernels.triton.codec import dequantize, quantize
from kbit.kernels.triton.common import INTERPRETED
from kbit.kernels.triton.linear import plan_linear

__all__ = ["BITS", "dequantize", "load", "plan_linear", "quantize", "runs_on", "why_no_gpu"]

BITS = (4, 8)


def why_no_gpu() -> str:
    if torch.version.cuda or torch.version.hip:
        return "PyTorch finds no GPU"
    return "this PyTorch was built without GPU support"


def load() -> str:
    if INTERPRETED:
        return f"Triton {triton.__version__}, interpreted"
    if not torch.cuda.is_available():
        raise BackendUnavailableError(why_no_gpu())
    try:
        triton.runtime.driver.active.get_current_target()  # builds a C stub, so needs a compiler
    except Exception as error:
        raise BackendUnavailableError(f"Triton cannot start: {error}") from error
    return f"Triton {triton.__version__}"


def runs_on(device: torch.device) -> bool:
    return device.type == ("cpu" if INTERPRETED else "cuda")
