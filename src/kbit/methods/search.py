"""Choose each block's scale for the least squared error."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.blocks import as_blocks, ceil_div, chunks
from kbit.formats.codebooks import NF4
from kbit.formats.grid import Grid
from kbit.formats.levels import Levels, levels_for, levels_of
from kbit.formats.packing import pack, unpack
from kbit.formats.rows import rows_of
from kbit.formats.scales import (
    DOUBLE_QUANTIZED,
    E4M3,
    E4M3_ALIGNED,
    E8M0,
    PackedScales,
    Scales,
    TiledScales,
    TwoLevelScales,
)
from kbit.formats.tensor import block_length, block_scales
from kbit.kernels import dispatch
from kbit.kernels.interface import Rounding, Search
from kbit.methods.codes import over, steps_of, with_codes, zeros_of
from kbit.methods.ranges import by_statistics, covering
from kbit.methods.rtn import round_to_nearest
from kbit.methods.scales import encode_nested, store_numbers, store_zeros
from kbit.ops.modes import readable

_FEWEST_ROWS = 64  # for a column's size to be more than noise
# Multiples of the absmax scale to start from, by the width of a code. Each is then refitted.
_FACTORS = {
    1: [1.0],
    2: [1.0, 0.4, 0.5, 0.62, 0.75, 0.87, 1.15, 1.35, 1.6],
    3: [1.0, 0.58, 0.66, 0.73, 0.8, 0.87, 0.93, 1.08, 1.18],
    4: [1.0, 0.76, 0.81, 0.86, 0.9, 0.95, 1.05, 1.11, 1.18, 1.27, 1.38],
    6: [1.0, 0.9, 0.93, 0.96, 0.98, 1.02, 1.04, 1.07, 1.1, 1.14],
    8: [1.0, 0.99, 1.01, 1.02],
}
_SHRINKAGES = [0.9**power for power in range(32)]  # for training, which may clip far more
# How many codes away a two-level scale is sought, and the last code that is finite.
_NEIGHBOURS = {
    DOUBLE_QUANTIZED: ((0, 1, -1), 255),
    E8M0: ((0, 1, -1), 254),
    **dict.fromkeys((E4M3, E4M3_ALIGNED), ((0, *range(-3, 0), *range(1, 7)), 126)),
}
_PACKED_NEIGHBOURS: tuple[int, ...] = 0, 1, -1, 2, -2
_FITS = 3
_MOST_DECODED = 2**24


def squared_error(tensor: QuantizedTensor, values: Tensor) -> Tensor:
    if values.dim() != 2 or values.numel() <= _MOST_DECODED or len(values) == 1:
        return tensor.dequantize().float().sub_(values).square_().sum()
    step = max(_MOST_DECODED // values.shape[1], 1)  # a stack of experts may fill the memory
    pieces = zip(itertools.count(0, step), values.split(step))
    return torch.stack(
        [squared_error(rows_of(tensor, at, at + len(p)), p) for at, p in pieces]
    ).sum()


def search_scales(values: Tensor, format: Format) -> QuantizedTensor:
    """`values` under searched scales, or rounded to nearest if that is as good."""
    start, values = round_to_nearest(values, format), readable(values.detach())
    if not values.numel() or values.is_meta:
        return start
    limit = squared_error(start, values)
    for importance in (_guess_importance(values), None) if values.dim() == 2 else (None,):
        found = with_codes(values, with_searched_scales(start, values, importance))
        if squared_error(found, values) < limit:
            return found
    return start


def _guess_importance(weight: Tensor) -> Tensor | None:
    """Training gives small weights to columns with large inputs, and there an error counts more."""
    if len(weight) < _FEWEST_ROWS:
        return None
    sizes = weight.abs().mean(0, dtype=torch.float32)
    return (sizes.median() / sizes).nan_to_num(1).clamp(1 / 4, 4).square()


def with_searched_scales(
    tensor: QuantizedTensor, values: Tensor, importance: Tensor | None
) -> QuantizedTensor:
    """With new scales, for which the codes have yet to be chosen.

    `importance` weighs the errors along the last dimension. If it has several rows, they serve
    equal runs of the tensor's rows.
    """
    parts, levels = tensor.format._parts, levels_of(tensor.format, tensor.device)
    if isinstance(parts.scales, TiledScales):  # a tile's largest value is far above most others
        return tensor
    zeros, size = zeros_of(tensor), block_length(tensor)
    best = functools.partial(_best, values, importance, levels, size, zeros)
    factors = _FACTORS[min(bits for bits in _FACTORS if bits >= parts.codes.bits)]
    if zeros is not None and not parts.offset.is_zero_point:
        steps = steps_of(tensor)
        found = best(steps.new_tensor(factors)[:, None] * steps, refit=True)
        return _with_fitted_offsets(tensor, values, importance, found, -zeros * found)
    if parts.scales.signed:  # the others are too coarse for a refit to survive
        # A negative scale mirrors the levels, which suits half the blocks if that changes them.
        is_symmetric = levels.ascending == tuple(-value for value in reversed(levels.ascending))
        if not is_symmetric and tensor.zeros is None and parts.codes.bits < 8:
            factors = factors + [-factor for factor in factors]
        steps = steps_of(tensor)
        found = best(steps.new_tensor(factors)[:, None] * steps, refit=True)
        tensor = _with_scales(tensor, found / parts.codes.unit)
    if isinstance(parts.scales, PackedScales):
        shifts, last, bits = _PACKED_NEIGHBOURS, 2**parts.scales.bits - 1, parts.scales.bits
    elif isinstance(parts.scales, TwoLevelScales):
        (shifts, last), bits = _NEIGHBOURS[parts.scales], 8
    else:
        return tensor

    def with_scale_codes(codes: Tensor) -> QuantizedTensor:
        return dataclasses.replace(tensor, scales=pack(codes, bits))

    own = unpack(tensor.scales, bits, ceil_div(tensor.numel(), size))
    codes = torch.stack([own, *((own.int() + by).clamp(0, last).byte() for by in shifts[1:])])
    candidates = torch.stack([block_scales(with_scale_codes(each)) for each in codes])
    chosen = candidates == best(candidates, refit=False)
    return with_scale_codes(codes.gather(0, chosen.byte().argmax(0, True))[0])


def _with_fitted_offsets(
    tensor: QuantizedTensor,
    values: Tensor,
    importance: Tensor | None,
    steps: Tensor,
    offsets: Tensor,
) -> QuantizedTensor:
    """From these on, take turns at the nearest levels and at the line that best fits them."""
    parts, size = tensor.format._parts, block_length(tensor)
    assert parts.offset.numbers is not None
    for own, blocks, weights in _weighted_blocks(values, importance, size):
        weights = torch.ones_like(blocks) if weights is None else weights
        weights = weights / weights.sum(1, True)
        mean, step, offset = (weights * blocks).sum(1), steps[own], offsets[own]
        for _ in range(_FITS):
            levels = over(blocks - offset[:, None], step[:, None]).round_()
            levels = levels.clamp_(0, 2**parts.codes.bits - 1)
            middle = (weights * levels).sum(1)
            weighted = weights * (centred := levels - middle[:, None])
            slope = over((weighted * blocks).sum(1), (weighted * centred).sum(1))
            start = mean - slope * middle
            is_usable = (slope > 0) & ((start <= 0) | parts.offset.numbers.signed)
            step, offset = slope.where(is_usable, step), start.where(is_usable, offset)
        steps[own], offsets[own] = step, offset
    stored = _named(parts.scales, store_numbers(parts.scales, steps))
    stored |= _named(parts.offset.numbers, store_zeros(parts.offset, offsets))
    return dataclasses.replace(tensor, **stored)


def _named(encoding: Scales, parts: list[Tensor]) -> dict[str, Any]:
    return dict(zip(encoding.parts(0, ()), parts, strict=True))


def _with_scales(tensor: QuantizedTensor, scales: Tensor) -> QuantizedTensor:
    """With these in the place of plain or nested scales. They may be negative."""
    if not tensor.format.nested:
        encoding = tensor.format._parts.scales
        return dataclasses.replace(tensor, **_named(encoding, store_numbers(encoding, scales)))
    # A zero offset keeps small scales exact, where signs are mixed and the mean says nothing.
    offset = scales.mean(0, keepdim=True) * (scales.min() >= 0)
    codes, outer, _, offset = encode_nested(scales, offset)
    return dataclasses.replace(tensor, scales=codes, outer_scales=outer, scale_offset=offset)


def search_grid(
    x: Tensor, grid: Grid, block_size: int, zero_point: bool, importance: Tensor | None = None
) -> Rounding:
    """Where training starts from: the best of the scale that covers a block and smaller ones."""
    if grid.kind == "signs":
        return by_statistics(x, grid, block_size, False)
    scales, zeros = covering(as_blocks(x.reshape(-1).float(), block_size), grid, zero_point)
    whole = tuple(range(int(grid.lowest), int(grid.highest) + 1))
    levels = levels_for(NF4 if grid.kind == "nf4" else whole, x.device, "even")
    candidates = scales.new_tensor(_SHRINKAGES)[:, None] * scales
    best = _best(x, importance, levels, block_size, zeros, candidates, refit=False)
    return Rounding(grid, block_size, best, zeros)


def _best(
    values: Tensor,
    importance: Tensor | None,
    levels: Levels,
    size: int,
    zeros: Tensor | None,
    candidates: Tensor,
    refit: bool,
) -> Tensor:
    found = []
    for own, blocks, weights in _weighted_blocks(values, importance, size):
        choices = candidates[:, own].contiguous(), None if zeros is None else zeros[own]
        found.append(dispatch.best_scales(Search(blocks, weights, levels, *choices, refit)))
    return torch.cat(found)


def _weighted_blocks(
    values: Tensor, importance: Tensor | None, size: int
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Some blocks at a time: their indices, their float32 values, and how much each counts."""
    flat = values.reshape(-1)
    for some, own in chunks(len(flat), size := min(size, len(flat))):
        count, weights = len(flat[some]), None
        if importance is not None:
            table = importance.view(-1, width := importance.shape[-1])
            first, end = some.start // width, ceil_div(some.start + count, width)
            rows = torch.arange(first, end, device=flat.device) * table.numel() // len(flat)
            weights = table[rows].view(-1)[some.start % width :][:count]
        elif count % size:  # the padding is not to count
            weights = flat.new_ones(count, dtype=torch.float32)
        blocks = as_blocks(flat[some].float(), size).contiguous()
        yield own, blocks, None if weights is None else as_blocks(weights, size)
