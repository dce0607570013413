"""Round to nearest: fit each block's scale to its range, store that, and take the nearest codes."""

import math
from typing import Any

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.blocks import as_blocks
from kbit.formats.levels import levels_for, levels_of
from kbit.formats.scales import TiledScales
from kbit.formats.tensor import part_names, part_specs, parts_of
from kbit.kernels import dispatch
from kbit.kernels.interface import NESTING_TOLERANCE
from kbit.methods.codes import to_grid, with_codes, without_codes
from kbit.methods.ranges import by_statistics, extremes, within_range
from kbit.methods.scales import by_tile, nest_scales, store_scales, store_zeros
from kbit.ops.codec import check_values, levels_in
from kbit.ops.registry import implement


def round_to_nearest(
    values: Tensor, format: Format, codebook: Tensor | None = None
) -> QuantizedTensor:
    """`codebook` replaces the format's; reading it synchronises a GPU."""
    check_values(values)
    if format._is_aligned and not values.is_meta:  # the operator knows a format by its name alone
        return _by_parts(values.detach(), format)
    if format._table:
        codebook = torch.tensor(format._table, dtype=torch.float32, device="cpu")
    options = format.name, format.block_size, format.nested
    parts = torch.ops.kbit.quantize(values.detach(), *options, codebook)  # `_quantize`, below
    named = dict(zip(part_names(format), parts, strict=True))
    return QuantizedTensor(format, values.shape, values.dtype, **named)


def _quantize(
    values: Tensor, name: str, block_size: int | None, nested: bool, codebook: Tensor | None = None
) -> list[Tensor]:
    format = Format(name, block_size, nested)
    if format._parts.codes.absmax:
        return _in_one_pass(values, format, codebook)
    if codebook is not None:
        format = Format(name, block_size, nested, codebook=codebook.tolist())
    return parts_of(_by_parts(values, format))


def _by_parts(values: Tensor, format: Format) -> QuantizedTensor:
    block_size, nested = format.block_size, format.nested
    parts, size = format._parts, max(min(block_size or values.shape[-1], values.numel()), 1)
    grid, zeros, flat = parts.codes.grid, None, values.reshape(-1)
    top = 1.0 if grid else max(map(abs, levels_of(format, values.device).ascending))
    if grid:
        how = by_statistics(values, grid, size, parts.offset.is_zero_point)
        margin = NESTING_TOLERANCE if nested else max(torch.finfo(parts.scales.dtype).eps, 2**-20)
        sizes, zeros = within_range(how, values.dtype, margin), how.zeros
    elif parts.offset.numbers:
        zeros, most = (each.float() for each in as_blocks(flat, size).aminmax(dim=1))
        zeros = zeros if parts.offset.numbers.signed else zeros.clamp_max(0)
        sizes = most - zeros
    elif parts.codes.extreme:
        sizes, top = extremes(as_blocks(flat, size)), parts.codes.extreme
    elif isinstance(parts.scales, TiledScales):
        runs = as_blocks(flat, math.gcd(block_size or 0, *values.shape[-1:] or (1,)))
        sizes = by_tile(parts.scales, runs.abs().amax(1).float(), values.shape)
    else:
        sizes = as_blocks(flat, size).abs().amax(1).float()
    scales = store_scales(parts.scales, sizes, top, values.dtype)
    like = without_codes(values, format, scales, store_zeros(parts.offset, zeros))
    # What training can produce is rounded as it rounds, which differs on ties.
    return with_codes(values, like, to_grid(grid) if grid and not nested else None)


def _in_one_pass(values: Tensor, format: Format, codebook: Tensor | None) -> list[Tensor]:
    """The kernels find a block's largest magnitude and its codes together."""
    if format.block_size is None or format.codebook is None:
        rows = values.reshape(math.prod(values.shape[:-1]), math.prod(values.shape[-1:]))
        codes, scales, _ = dispatch.quantize_rows(rows, None)
        return [codes.view(-1).view(torch.uint8), scales]
    if codebook is None:
        levels = levels_for(format.codebook, values.device)
    else:
        levels = levels_in(codebook, format.bits, values.device)
    codes, scales = dispatch.quantize(values, levels, format.block_size)
    stored, encode_with = nest_scales(scales, values.dtype) if format.nested else ([scales], None)
    if encode_with is not None:
        codes, _ = dispatch.quantize(values, levels, format.block_size, encode_with)
    return [codes, stored[0], levels.codebook.clone(), *stored[1:]]


def _quantize_for_tracing(values: Tensor, *options: Any) -> list[Tensor]:
    specs = part_specs(Format(*options[:3]), values.shape)
    return [values.new_empty(length, dtype=dtype) for dtype, length in specs.values()]


implement("quantize", _quantize, _quantize_for_tracing)
