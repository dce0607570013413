"""Quantize and dequantize."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.codebooks import encoder_for
from kbit.formats.format import as_format
from kbit.formats.tensor import Layout, assemble, check_float_type, part_specs
from kbit.kernels import dispatch
from kbit.kernels.interface import DequantizeKernel
from kbit.ops.nesting import nest_scales
from kbit.ops.planning import contiguous, describe, remember
from kbit.ops.registry import implement

METHODS = ("rtn",)


def check_method(method: str) -> None:
    if method not in METHODS:
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")


def quantize_tensor(
    tensor: Tensor,
    format: Format | str = "nf4",
    *,
    block_size: int | None = None,
    nested: bool | None = None,
    method: str = "rtn",
) -> QuantizedTensor:
    """Quantize a floating-point tensor of any shape, on its own device.

    A NaN or an infinity makes its whole block non-finite. Nested scales cannot confine one to a
    block, so they refuse it.

    Args:
        tensor: The values. They are not changed.
        format: A `Format` or its name.
        block_size: Overrides the format's block size.
        nested: Overrides whether the format's scales are nested.
        method: `"rtn"` scales each block by its largest magnitude and takes the nearest codes.

    >>> quantize_tensor(torch.tensor([-2.0, 0.0, 2.0]), "nf4").dequantize()
    tensor([-2.,  0.,  2.])
    """
    format = as_format(format, block_size, nested)
    check_method(method)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise TypeError(f"expected a dense tensor, not {tensor.layout}")
    check_float_type(tensor.dtype)
    parts = torch.ops.kbit.quantize(tensor.detach(), format.name, format.block_size, format.nested)
    return QuantizedTensor(format, tensor.shape, tensor.dtype, *parts)


def _quantize(values: Tensor, format_name: str, block_size: int, nested: bool) -> list[Tensor]:
    encoder = encoder_for(Format(format_name, block_size, nested).codebook, values.device)
    codes, scales = dispatch.quantize(values, encoder, block_size)
    if not nested:
        return [codes, scales, encoder.codebook.clone()]
    stored, encode_with = nest_scales(scales, values.dtype)
    if encode_with is not None:
        codes, _ = dispatch.quantize(values, encoder, block_size, encode_with)
    return [codes, stored[0], encoder.codebook.clone(), *stored[1:]]


def _fake_quantize(values: Tensor, format_name: str, block_size: int, nested: bool) -> list[Tensor]:
    specs = part_specs(Format(format_name, block_size, nested), values.shape)
    return [values.new_empty(length, dtype=dtype) for dtype, length in specs]


def _dequantize(
    parts: Sequence[Tensor],
    format_name: str,
    block_size: int,
    nested: bool,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    layout = Layout(format_name, block_size, nested, tuple(shape))
    key = (layout, dtype, *map(describe, parts))
    kernel: DequantizeKernel | None = dispatch.plans.get(key)
    if kernel is None:
        kernel = remember(key, dispatch.plan_dequantize(assemble(layout, parts, dtype), dtype))
    return kernel(contiguous(parts))


def _fake_dequantize(
    parts: Sequence[Tensor],
    format_name: str,
    block_size: int,
    nested: bool,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    return parts[0].new_empty(shape, dtype=dtype)


implement("quantize", _quantize, _fake_quantize)
implement("dequantize", _dequantize, _fake_dequantize)
