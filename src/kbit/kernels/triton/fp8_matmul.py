"""W8A8 on FP8 tensor cores: the input's codes, and then PyTorch's matmul with row-wise scales."""

import functools
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from kbit._torch import scaled_mm
from kbit.formats import QuantizedTensor, codebooks
from kbit.formats.scales import Scales
from kbit.kernels import gpu
from kbit.kernels.interface import LinearKernel, has_row_scales
from kbit.kernels.memory import address_of
from kbit.kernels.triton.fp8_codec import fill_with_fp8

_E4M3 = torch.float8_e4m3fn
_FEW_ROWS = 64  # up to these, reading the weight takes the time, and a fused matmul does that well


def _multiply(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    height, width = len(scales), x.shape[-1]
    rows = x.numel() // width
    a, a_scales = x.new_empty(rows, width, dtype=torch.uint8), scales.new_empty(rows, 1)
    fill_with_fp8(x, a, a_scales)
    b = _aligned(codes).view(-1).view(_E4M3).view(height, width).T
    bias = None if bias is None else _aligned(bias)
    y: Tensor = scaled_mm(a.view(_E4M3), b, a_scales, _aligned(scales)[None], bias, None, x.dtype)
    return y.view(*x.shape[:-1], height)


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if address_of(tensor) % 16 else tensor


@functools.cache
def _has_fp8_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Builds of PyTorch differ in which GPUs and dtypes get row-wise scales, so this tries."""
    if device.type == "cuda" and gpu.architecture(device) < 89:
        return False
    ones = functools.partial(torch.ones, device=device, dtype=torch.float32)
    codes, bias = ones(128, 128, dtype=torch.uint8).view(_E4M3), ones(128, dtype=dtype)
    try:
        scaled_mm(codes, codes.T, ones(128, 1), ones(1, 128), bias, None, dtype)
    except (RuntimeError, ValueError) as error:
        message = f"PyTorch has no FP8 matmul for {dtype} here, so a slower one runs: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True


def plan_fp8_linear(x: Tensor, weight: QuantizedTensor) -> LinearKernel | None:
    (height, width), parts = weight.shape, weight.format._parts
    is_plain = type(parts.scales) is Scales and weight.zeros is None and has_row_scales(weight)
    if parts.codes.table != codebooks.FINITE_E4M3 or not is_plain or height % 16 or width % 16:
        return None
    if x.numel() <= _FEW_ROWS * width or x.dtype == torch.float32:
        return None
    if not _has_fp8_matmul(x.device, x.dtype):
        return None

    def kernel(x: Tensor, given: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        return _multiply(x, given[0], given[1].view(-1).view(parts.scales.dtype).float(), bias)

    return kernel
