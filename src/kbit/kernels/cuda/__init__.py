"""CUDA C++, compiled at run time, for what Triton does not do fast enough: the few-row matmul.

All else goes to the Triton backend.
"""

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.kernels import triton
from kbit.kernels.cuda import compiler, linear
from kbit.kernels.interface import BackendUnavailableError, LinearKernel

BITS = triton.BITS
quantize = triton.quantize
dequantize = triton.dequantize


def load() -> str:
    if not torch.cuda.is_available():
        raise BackendUnavailableError(triton.why_no_gpu())
    if torch.version.hip:
        raise BackendUnavailableError("it needs an NVIDIA GPU")
    triton.load()
    return "NVRTC {}.{}".format(*compiler.version())


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def plan_linear(x: Tensor, weight: QuantizedTensor) -> LinearKernel | None:
    return linear.plan(x, weight)
