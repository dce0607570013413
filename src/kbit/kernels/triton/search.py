"""The choice among each block's candidate scales. A program keeps whole blocks in registers."""

import triton
import triton.language as tl
from torch import Tensor

from kbit.formats.blocks import ceil_div
from kbit.formats.levels import Levels
from kbit.kernels.interface import Search
from kbit.kernels.triton.launcher import launch

_TILE, _LONGEST_BLOCK = 2048, 2**15


@triton.jit
def search_kernel(
    blocks: tl.tensor,
    weights: tl.tensor,
    values: tl.tensor,
    boundaries: tl.tensor,
    candidates: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    TRIES: tl.constexpr,
    LEVELS: tl.constexpr,
    WHOLE: tl.constexpr,
    REFIT: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    within, exists = tl.arange(0, PADDED)[None, :], block < count
    index, inside = block[:, None] * size + within, exists[:, None] & (within < size)
    x = tl.load(blocks + index, inside, other=0)
    weight = inside.to(tl.float32) if weights is None else tl.load(weights + index, inside, other=0)
    zero = 0.0 if zeros is None else tl.load(zeros + block, exists, other=0)[:, None]
    first = tl.load(candidates + block, exists, other=1)
    best, least = first, tl.full((BLOCKS,), float("inf"), tl.float32)
    for attempt in range(TRIES):
        scale = tl.load(candidates + attempt * count + block, exists, other=1)
        scaled = x / scale[:, None] + zero
        if WHOLE:
            level = tl.maximum(tl.floor(scaled + 0.5), tl.load(values))
            level = tl.minimum(level, tl.load(values + LEVELS - 1))
        else:
            level = tl.zeros_like(x) + tl.load(values)
            for i in tl.static_range(1, LEVELS):
                level = tl.where(scaled > tl.load(boundaries + i - 1), tl.load(values + i), level)
        residual = scaled - level
        level -= zero
        error = tl.sum(weight * residual * residual, 1)
        fitted = scale
        if REFIT:
            along, norm = tl.sum(weight * residual * level, 1), tl.sum(weight * level * level, 1)
            correction = tl.where(norm > 0, along / norm, 0.0)
            error -= correction * along
            fitted = scale + scale * correction
        error *= (scale / first) * (scale / first)
        best, least = tl.where(error < least, fitted, best), tl.where(error < least, error, least)
    tl.store(out + block, best, exists)


def can_search(levels: Levels, size: int) -> bool:
    return size <= _LONGEST_BLOCK and (levels.whole or len(levels.values) <= 16)


def best_scales(search: Search) -> Tensor:
    blocks, weights, levels, candidates, zeros, refit = search
    count, size = blocks.shape
    out, padded = blocks.new_empty(count), 1 << (size - 1).bit_length()
    launch(
        search_kernel,
        (ceil_div(count, ceil_div(_TILE, padded)),),
        (blocks, weights, levels.values, levels.boundaries, candidates, zeros, out),
        count,
        size,
        TRIES=len(candidates),
        LEVELS=len(levels.values),
        WHOLE=levels.whole,
        REFIT=refit,
        BLOCKS=ceil_div(_TILE, padded),
        PADDED=padded,
        num_warps=4 if padded <= _TILE else 16,
    )
    return out
