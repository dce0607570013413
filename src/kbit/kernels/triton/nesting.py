"""Nest scales about their mean and judge the result, in two launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kbit.formats.blocks import ceil_div
from kbit.formats.levels import Levels
from kbit.formats.scales import SCALES_PER_OUTER
from kbit.kernels.interface import NESTING_TOLERANCE
from kbit.kernels.triton.codec import largest_magnitudes, nearest_codes, over_absmax
from kbit.kernels.triton.launcher import launch

_BLOCK, _TOLERANCE = tl.constexpr(SCALES_PER_OUTER), tl.constexpr(NESTING_TOLERANCE)
_BLOCKS = tl.constexpr(4)  # that a program takes at a time; the best of a sweep on an H100
_TILE = tl.constexpr(_BLOCKS.value * SCALES_PER_OUTER)
_MAX_SUMS = tl.constexpr(256)  # each program of the second kernel adds them up again


@triton.jit
def sum_kernel(scales: tl.tensor, sums: tl.tensor, well: tl.tensor, count: tl.tensor) -> None:
    """No atomics, so that the sum repeats itself."""
    total, first = tl.zeros((_TILE,), tl.float64), tl.program_id(0).to(tl.int64) * _TILE
    while first < count:
        index = first + tl.arange(0, _TILE)
        total += tl.load(scales + index, index < count, other=0).to(tl.float64)
        first += _MAX_SUMS * _TILE
    tl.store(sums + tl.program_id(0), tl.sum(total))
    tl.store(well, 1, tl.program_id(0) == 0)


@triton.jit
def nest_kernel(
    scales: tl.tensor,
    sums: tl.tensor,
    well: tl.tensor,
    codes: tl.tensor,
    outer_scales: tl.tensor,
    offset: tl.tensor,
    codebook: tl.tensor,
    boundaries: tl.tensor,
    order: tl.tensor,
    buckets: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    STEPS: tl.constexpr,
    SHIFT: tl.constexpr,
) -> None:
    each = tl.arange(0, _MAX_SUMS)
    total = tl.sum(tl.load(sums + each, each < tl.num_programs(0), other=0))
    mean = (total / count).to(tl.float32)
    tl.store(offset, mean, tl.program_id(0) == 0)

    block = tl.program_id(0).to(tl.int64) * _BLOCKS + tl.arange(0, _BLOCKS)
    index = block[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    exists = index < count
    scale = tl.load(scales + index, exists)
    x = tl.where(exists, scale - mean, 0.0)
    outer = largest_magnitudes(x)
    x = over_absmax(x, outer[:, None])
    code = nearest_codes(x, boundaries, order, buckets, STEPS, SHIFT)
    tl.store(outer_scales + block, outer, block * _BLOCK < count)
    tl.store(codes + index, code.to(tl.uint8), exists)

    decoded = tl.load(codebook + code) * outer[:, None] + mean
    close = (tl.abs(decoded - scale) <= scale * _TOLERANCE) & (decoded <= limit)
    tl.store(well, 0, tl.max((exists & ~close).to(tl.int32)) != 0)


def nest(scales: Tensor, levels: Levels, limit: float) -> tuple[list[Tensor], Tensor]:
    count = scales.numel()
    tiles = ceil_div(count, _TILE.value)
    sums = scales.new_empty(min(tiles, _MAX_SUMS.value), dtype=torch.float64)
    well = scales.new_empty((), dtype=torch.int32)
    launch(sum_kernel, (sums.numel(),), (scales, sums, well), count, num_warps=8)

    table, codes = levels.codebook.clone(), torch.empty_like(scales, dtype=torch.uint8)
    outer, offset = scales.new_empty(ceil_div(count, SCALES_PER_OUTER)), scales.new_empty(1)
    searches = levels.boundaries, None if levels.is_sorted else levels.codes, levels.buckets
    launch(
        nest_kernel,
        (tiles,),
        (scales, sums, well, codes, outer, offset, table, *searches),
        count,
        limit,
        STEPS=levels.steps,
        SHIFT=levels.bucket_shift,
        num_warps=1,
    )
    return [codes, outer, table, offset], well
