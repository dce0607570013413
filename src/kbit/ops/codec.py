"""Quantize and dequantize."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.encoder import Encoder, encoder_for
from kbit.formats.format import BLOCK_SIZES, as_format, grid_of, has_zeros, is_own
from kbit.formats.packing import ceil_div
from kbit.formats.tensor import Layout, assemble, check_float_type, part_names, part_specs, parts_of
from kbit.kernels import dispatch
from kbit.kernels.interface import DequantizeKernel
from kbit.ops.encoding import quantize_to_table
from kbit.ops.fitting import by_statistics, within_range
from kbit.ops.modes import readable
from kbit.ops.nesting import nest_scales
from kbit.ops.planning import contiguous, describe, remember
from kbit.ops.registry import implement
from kbit.ops.rounding import pack_levels
from kbit.ops.search import improve

METHODS = ("rtn", "search", "gptq")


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
        method: `"rtn"` takes the nearest codes, under scales that cover each block's range; on a
            grid of four levels or fewer, they follow its mean magnitude. `"search"` tries many
            scales for each block, and is never worse.

    >>> quantize_tensor(torch.tensor([-2.0, 0.0, 2.0]), "nf4").dequantize()
    tensor([-2.,  0.,  2.])
    """
    format = as_format(format, block_size, nested)
    check_method(method)
    if method == "gptq":
        raise ValueError("gptq needs a layer's inputs; use kbit.quantize on a model")
    table = format.codebook if format.name.startswith("custom") else None
    nearest = quantize_with(
        tensor, format, torch.tensor(table, dtype=torch.float32, device="cpu") if table else None
    )
    return nearest if method == "rtn" else improve(nearest, readable(tensor.detach()))


def quantize_with(tensor: Tensor, format: Format, codebook: Tensor | None) -> QuantizedTensor:
    """Quantize by absmax. `codebook` replaces the format's; reading it synchronises a GPU."""
    check_values(tensor)
    options = format.name, format.block_size, format.nested
    parts = torch.ops.kbit.quantize(tensor.detach(), *options, codebook)
    named = dict(zip(part_names(format), parts, strict=True))
    return QuantizedTensor(format, tensor.shape, tensor.dtype, **named)


def encode(tensor: Tensor, codebook: Tensor, scale: Tensor) -> Tensor:
    """The index in an 8-bit codebook that is nearest to each value over one float32 scale."""
    check_values(tensor)
    codes: Tensor = torch.ops.kbit.encode(tensor.detach(), codebook, scale)
    return codes


def check_values(tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise TypeError(f"expected a dense tensor, not {tensor.layout}")
    check_float_type(tensor.dtype)


def _own_encoder(codebook: Tensor, bits: int, device: torch.device) -> Encoder:
    """Keyed by the values, so that changing the tensor cannot leave a stale table."""
    values = tuple(codebook.float().reshape(-1).tolist())
    if len(values) != 2**bits or not all(map(math.isfinite, values)):
        raise ValueError(f"the codebook must have {2**bits} finite values")
    return encoder_for(values, device)


def _quantize(
    values: Tensor,
    format_name: str,
    block_size: int | None,
    nested: bool,
    codebook: Tensor | None = None,
) -> list[Tensor]:
    format = Format(format_name, block_size, nested)
    if block_size and is_own(format):
        if codebook is not None:
            format = Format(format_name, block_size, nested, codebook=codebook.tolist())
        if nested or (grid := grid_of(format)) is None:
            return parts_of(quantize_to_table(values, format))
        size = min(block_size, max(values.numel(), 1))
        how = within_range(by_statistics(values, grid, size, has_zeros(format)), values.dtype)
        return parts_of(pack_levels(values, how, format))
    if block_size is None or format.codebook is None:
        rows = values.reshape(math.prod(values.shape[:-1]), math.prod(values.shape[-1:]))
        codes, scales, _ = dispatch.quantize_rows(rows, None)
        return [codes.view(-1).view(torch.uint8), scales]
    if codebook is None:
        encoder = encoder_for(format.codebook, values.device)
    else:
        encoder = _own_encoder(codebook, format.bits, values.device)
    codes, scales = dispatch.quantize(values, encoder, block_size)
    table = encoder.codebook.clone()
    if not nested:
        return [codes, scales, table]
    stored, encode_with = nest_scales(scales, values.dtype)
    if encode_with is not None:
        codes, _ = dispatch.quantize(values, encoder, block_size, encode_with)
    return [codes, stored[0], table, *stored[1:]]


def _quantize_for_tracing(
    values: Tensor,
    format_name: str,
    block_size: int | None,
    nested: bool,
    codebook: Tensor | None = None,
) -> list[Tensor]:
    specs = part_specs(Format(format_name, block_size, nested), values.shape)
    return [values.new_empty(length, dtype=dtype) for dtype, length in specs.values()]


def _encode(values: Tensor, codebook: Tensor, scale: Tensor) -> Tensor:
    block_size, encoder = max(BLOCK_SIZES), _own_encoder(codebook, 8, values.device)
    scales = (
        scale.to(values.device, torch.float32)
        .reshape(1)
        .repeat(ceil_div(values.numel(), block_size))
    )
    return dispatch.quantize(values, encoder, block_size, scales)[0].view(values.shape)


def _encode_for_tracing(values: Tensor, codebook: Tensor, scale: Tensor) -> Tensor:
    return values.new_empty(values.shape, dtype=torch.uint8)


def _dequantize(
    parts: Sequence[Tensor],
    format_name: str,
    block_size: int | None,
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


def _dequantize_for_tracing(
    parts: Sequence[Tensor],
    format_name: str,
    block_size: int | None,
    nested: bool,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    return parts[0].new_empty(shape, dtype=dtype)


implement("quantize", _quantize, _quantize_for_tracing)
implement("encode", _encode, _encode_for_tracing)
implement("dequantize", _dequantize, _dequantize_for_tracing)
