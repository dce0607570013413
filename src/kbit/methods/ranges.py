"""Scales and zero points for a grid, from the range or the mean magnitude of each block."""

import torch
from torch import Tensor

from kbit.formats.blocks import as_blocks
from kbit.formats.grid import SIGNS, TERNARY, Grid, integers
from kbit.kernels.interface import Rounding

# With four levels or fewer, covering the extremes would round most values to zero. These multiples
# of the mean magnitude give a normal distribution its least squared error.
_MEAN_MAGNITUDES = {SIGNS: 1.0, TERNARY: 1.53, integers(2): 1.31}


def extremes(blocks: Tensor) -> Tensor:
    """Each row's value of the largest magnitude, in float32."""
    least, most = blocks.aminmax(dim=1)
    return least.where(-least > most, most).float()


def covering(blocks: Tensor, grid: Grid, zero_point: bool) -> tuple[Tensor, Tensor | None]:
    least, most = blocks.aminmax(dim=1)
    least, most = least.clamp_max(0), most.clamp_min(0)
    if not zero_point:
        return (most / grid.highest).maximum(least / grid.lowest if grid.lowest else least), None
    span = grid.highest - grid.lowest
    scales = most / span - least / span
    return scales, grid.lowest - (least / scales).nan_to_num(0).round()


def by_statistics(x: Tensor, grid: Grid, block_size: int, zero_point: bool) -> Rounding:
    """Scales that cover each block's range, or on a coarse grid follow its mean magnitude."""
    blocks = as_blocks(x.detach().reshape(-1).float(), block_size)
    multiple = None if zero_point else _MEAN_MAGNITUDES.get(grid)
    if multiple is None:
        return Rounding(grid, block_size, *covering(blocks, grid, zero_point))
    counts = (x.numel() - torch.arange(len(blocks), device=x.device) * block_size).clamp_max(
        block_size
    )
    return Rounding(grid, block_size, blocks.abs().div_(counts[:, None]).sum(1) * multiple)


def within_range(how: Rounding, dtype: torch.dtype, margin: float) -> Tensor:
    """The scales, shrunk where a grid would reach so far past the values that `dtype` overflows."""
    assert how.scales is not None
    lowest, highest = how.grid.lowest, how.grid.highest
    shift = 0 if how.zeros is None else how.zeros
    ends = [(how.scales.new_full((), end) - shift).abs() for end in (lowest, highest)]
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max) * (1 - margin)
    limited = how.scales.minimum(how.scales.new_full((), largest) / torch.maximum(*ends))
    return limited.where(how.scales.isfinite(), how.scales)
