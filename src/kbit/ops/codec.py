"""Encode under a given scale, and dequantize."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kbit.formats.blocks import ceil_div
from kbit.formats.levels import Levels, levels_for
from kbit.formats.presets import BLOCK_SIZES
from kbit.formats.tensor import TensorSpec, assemble, check_float_type
from kbit.kernels import backends, dispatch
from kbit.kernels.interface import DequantizeKernel
from kbit.ops.planning import contiguous, describe, remember
from kbit.ops.registry import implement


def encode(tensor: Tensor, codebook: Tensor, scale: Tensor) -> Tensor:
    """The index in an 8-bit codebook that is nearest to each value over one float32 scale."""
    check_values(tensor)
    return _encode_operator(tensor.detach(), codebook, scale)


def check_values(tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise TypeError(f"expected a dense tensor, not {tensor.layout}")
    check_float_type(tensor.dtype)


def levels_in(codebook: Tensor, bits: int, device: torch.device) -> Levels:
    """Keyed by the values, so that changing the tensor cannot leave a stale table."""
    values = tuple(codebook.float().reshape(-1).tolist())
    if len(values) != 2**bits or not all(map(math.isfinite, values)):
        raise ValueError(f"the codebook must have {2**bits} finite values")
    return levels_for(values, device)


def _encode(values: Tensor, codebook: Tensor, scale: Tensor) -> Tensor:
    block_size, levels = max(BLOCK_SIZES), levels_in(codebook, 8, values.device)
    scales = (
        scale.to(values.device, torch.float32)
        .reshape(1)
        .repeat(ceil_div(values.numel(), block_size))
    )
    return dispatch.quantize(values, levels, block_size, scales)[0].view(values.shape)


def _encode_for_tracing(values: Tensor, codebook: Tensor, scale: Tensor) -> Tensor:
    return values.new_empty(values.shape, dtype=torch.uint8)


def dequantize_directly(parts: Sequence[Tensor], *description: Any) -> Tensor:
    format_name, block_size, nested, shape, dtype = description
    spec = TensorSpec(format_name, block_size, nested, tuple(shape))
    key = (spec, dtype, *map(describe, parts))
    kernel: DequantizeKernel | None = backends.plans.get(key)
    if kernel is None:
        kernel = remember(key, dispatch.plan_dequantize(assemble(spec, parts, dtype), dtype))
    return kernel(contiguous(parts))


def _dequantize_for_tracing(parts: Sequence[Tensor], *description: Any) -> Tensor:
    *_, shape, dtype = description
    return parts[0].new_empty(shape, dtype=dtype)


_encode_operator = implement("encode", _encode, _encode_for_tracing)
dequantize_parts = implement("dequantize", dequantize_directly, _dequantize_for_tracing)
