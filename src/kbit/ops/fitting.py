"""Choose the scales and zero points with which a tensor is rounded to a grid."""

import torch
from torch import Tensor

from kbit.formats.grid import SIGNS, TERNARY, Grid, integers
from kbit.kernels.interface import Rounding
from kbit.kernels.reference.codec import as_blocks
from kbit.kernels.reference.rounding import nearest_levels

# With four levels or fewer, covering the extremes would round most values to zero. These multiples
# of the mean magnitude give a normal distribution its least squared error.
_MEAN_MAGNITUDES = {SIGNS: 1.0, TERNARY: 1.53, integers(2): 1.31}
_SHRINKAGES = [0.9**power for power in range(32)]


def _blocks(x: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """A row for each block, and how many of its values are not padding."""
    blocks = as_blocks(x.detach().reshape(-1).float(), block_size)
    starts = torch.arange(len(blocks), device=x.device) * block_size
    return blocks, (x.numel() - starts).clamp_max(block_size)


def _covering(blocks: Tensor, grid: Grid, zero_point: bool) -> tuple[Tensor, Tensor | None]:
    least, most = blocks.aminmax(dim=1)
    least, most = least.clamp_max(0), most.clamp_min(0)
    if not zero_point:
        return (most / grid.highest).maximum(least / grid.lowest if grid.lowest else least), None
    span = grid.highest - grid.lowest
    scales = most / span - least / span
    return scales, grid.lowest - (least / scales).nan_to_num(0).round()


def by_statistics(x: Tensor, grid: Grid, block_size: int, zero_point: bool) -> Rounding:
    """Scales that cover each block's range, or on a coarse grid follow its mean magnitude."""
    blocks, counts = _blocks(x, block_size)
    multiple = None if zero_point else _MEAN_MAGNITUDES.get(grid)
    if multiple is None:
        return Rounding(grid, block_size, *_covering(blocks, grid, zero_point))
    return Rounding(grid, block_size, blocks.abs().div_(counts[:, None]).sum(1) * multiple)


def within_range(how: Rounding, dtype: torch.dtype, margin: float = 2**-20) -> Rounding:
    """A grid can reach beyond a block's extreme. Shrink a scale if `dtype` would then overflow."""
    assert how.scales is not None
    lowest, highest = how.grid.lowest, how.grid.highest
    shift = 0 if how.zeros is None else how.zeros
    ends = [(how.scales.new_full((), end) - shift).abs() for end in (lowest, highest)]
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max) * (1 - margin)
    limited = how.scales.minimum(how.scales.new_full((), largest) / torch.maximum(*ends))
    return how._replace(scales=limited.where(how.scales.isfinite(), how.scales))


def by_search(
    x: Tensor, grid: Grid, block_size: int, zero_point: bool, importance: Tensor | float = 1
) -> Rounding:
    """Of the covering scale and 31 smaller ones, each block's best in weighted squared error."""
    if grid.kind == "signs":
        return by_statistics(x, grid, block_size, False)
    blocks = _blocks(x, block_size)[0]
    scales, zeros = _covering(blocks, grid, zero_point)
    unit = blocks / scales.masked_fill(scales == 0, 1)[:, None]
    errors = [
        (nearest_levels(unit / factor, grid, zeros)[0] * factor - unit)
        .square_()
        .mul_(importance)
        .sum(1)
        for factor in _SHRINKAGES
    ]
    best = scales.new_tensor(_SHRINKAGES)[torch.stack(errors).argmin(0)]
    return Rounding(grid, block_size, scales * best, zeros)
