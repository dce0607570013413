"""Find and pack the codes of values, under scales that are chosen already."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.blocks import as_blocks, chunks
from kbit.formats.grid import Grid
from kbit.formats.levels import Levels, levels_for, levels_of
from kbit.formats.packing import pack
from kbit.formats.tensor import block_length, block_scales, block_zeros, part_specs
from kbit.kernels import dispatch
from kbit.kernels.reference.rounding import nearest_levels

Rounder = Callable[[Tensor, Tensor | None], Tensor]
"""From blocks in units of their scales, and their zero points, to levels less those."""


def steps_of(tensor: QuantizedTensor) -> Tensor:
    """What each block's levels are multiplied by."""
    return block_scales(tensor) * tensor.format._parts.codes.unit


def over(values: Tensor, steps: Tensor) -> Tensor:
    """The quotient, or zero where the step is."""
    return values / steps.masked_fill(steps == 0, math.inf)


def zeros_of(tensor: QuantizedTensor) -> Tensor | None:
    """Each block's zero point. An offset is one too, in units of its step."""
    zeros = block_zeros(tensor)
    if zeros is None or tensor.format._parts.offset.is_zero_point:
        return zeros
    return over(-zeros, steps_of(tensor))


def without_codes(
    values: Tensor, format: Format, scales: Sequence[Tensor], zeros: Sequence[Tensor]
) -> QuantizedTensor:
    """A tensor like `values`, with the parts that store its scales and zeros, and no codes set."""
    specs = part_specs(format, values.shape)
    codes = values.new_empty(specs["codes"][1], dtype=torch.uint8)
    table = [codes.new_tensor(format.codebook, dtype=torch.float32)] if format.codebook else []
    order = [torch.arange(specs["columns"][1]).to(codes.device).int()] if "columns" in specs else []
    parts: Any = codes, scales[0], *table, *scales[1:], *zeros, *order
    return QuantizedTensor(
        format, values.shape, values.dtype, **dict(zip(specs, parts, strict=True))
    )


def with_positions(
    like: QuantizedTensor, pieces: Iterable[Tensor], levels: Levels
) -> QuantizedTensor:
    """`like` with the codes of the levels at these positions."""
    codes = levels.codes.to(torch.uint8)
    packed = [pack(codes[piece], like.format.bits) for piece in pieces]
    return dataclasses.replace(like, codes=torch.cat(packed)) if packed else like


def with_codes(
    values: Tensor, like: QuantizedTensor, round: Rounder | None = None
) -> QuantizedTensor:
    """`like` with the codes that are nearest to `values`, or to what `round` makes of them."""
    values = values if like.columns is None else values.index_select(-1, like.columns)
    format, flat, all_zeros = like.format, values.reshape(-1), zeros_of(like)
    codes, size = format._parts.codes, block_length(like)
    if codes.absmax and codes.table and codes.bits < 8 and not round:
        levels = levels_for(codes.table, like.device)
        packed, _ = dispatch.quantize(flat, levels, size, block_scales(like))
        return dataclasses.replace(like, codes=packed)
    levels, steps, size = (
        levels_of(format, like.device),
        steps_of(like),
        max(min(size, len(flat)), 1),
    )

    def positions(some: slice, blocks: slice) -> Tensor:
        zeros = None if all_zeros is None else all_zeros[blocks]
        scaled = over(as_blocks(flat[some].float(), size), steps[blocks, None]).nan_to_num_(0)
        scaled = round(scaled, zeros) if round else scaled
        scaled = scaled if zeros is None else scaled.add_(zeros[:, None]).nan_to_num_(0)
        return levels.nearest(scaled.view(-1)[: len(flat[some])])

    return with_positions(like, itertools.starmap(positions, chunks(len(flat), size)), levels)


def to_grid(grid: Grid) -> Rounder:
    """Rounds as `fake_quantize` does."""
    return lambda scaled, zeros: nearest_levels(scaled, grid, zeros)[0]
