"""Fake quantization: round flat values to a grid under block scales, and stay in floating point."""

import torch
from torch import Tensor

from kbit.formats import codebooks, e4m3
from kbit.formats.blocks import as_blocks
from kbit.formats.grid import Grid
from kbit.kernels.interface import Rounding


def nearest_levels(scaled: Tensor, grid: Grid, zeros: Tensor | None) -> tuple[Tensor, Tensor]:
    """The levels less their zero points, and by how much each was clipped. A NaN stays one."""
    if grid.kind == "integers":
        rounded, shift = scaled.round(), 0 if zeros is None else zeros[:, None]
        levels = rounded.clamp(grid.lowest - shift, grid.highest - shift)  # type: ignore[arg-type]
        return levels, rounded - levels
    if grid.kind == "signs":
        levels = (scaled >= 0) * 2.0 - 1
    else:
        table = scaled.new_tensor(codebooks.NF4)  # a tracer must not reach the cached `Levels`
        levels = table[torch.bucketize(scaled, (table[1:] + table[:-1]) / 2)]
    return levels.where(scaled == scaled, scaled), scaled - scaled.clamp(-1, 1)


def scaled_blocks(x: Tensor, how: Rounding) -> tuple[Tensor, Tensor]:
    """`x` over its scales with a row for each block, and those scales as a column."""
    blocks = as_blocks(x.reshape(-1).float(), how.block_size)
    scales = blocks.new_full((1, 1), how.grid.scale) if how.scales is None else how.scales[:, None]
    return blocks / scales.masked_fill(scales == 0, torch.inf), scales


def _like(blocks: Tensor, x: Tensor) -> Tensor:
    y = blocks.view(-1)[: x.numel()].view(x.shape)
    # Compiled by PyTorch 2.11, an autograd Function that ends in an idle cast loses its gradient.
    return y if y.dtype == x.dtype else y.to(x.dtype)


def rounded_to_fp8(x: Tensor) -> Tensor:
    """Each row in E4M3, under the scale that puts its largest magnitude at the top."""
    wide = x.float()
    # A tensor, since a GPU divides by a number through its inverse, which moves the ties.
    top = wide.new_full((), e4m3.LARGEST)
    scales = (wide.abs().amax(-1, keepdim=True) / top).clamp_min(torch.finfo(torch.float32).tiny)
    return (e4m3.nearest(wide / scales) * scales).to(x.dtype)


def fake_quantize(x: Tensor, how: Rounding) -> Tensor:
    scaled, scales = scaled_blocks(x, how)
    return _like(nearest_levels(scaled, how.grid, how.zeros)[0] * scales, x)


def fake_quantize_backward(
    grad: Tensor, x: Tensor, how: Rounding, mask: bool
) -> tuple[Tensor, Tensor]:
    scaled, scales = scaled_blocks(x, how)
    levels, excess = nearest_levels(scaled, how.grid, how.zeros)
    blocks, clipped = as_blocks(grad.reshape(-1).float(), how.block_size), excess != 0
    slopes = levels if how.grid.kind == "signs" else levels - scaled.masked_fill(clipped, 0)
    grad_x = _like(blocks.masked_fill(clipped, 0), x) if mask else grad
    return grad_x, (blocks * slopes).sum(1) * scales[:, 0]


def bounds_gradient(grad: Tensor, x: Tensor, how: Rounding) -> Tensor:
    """For the grid's lowest and highest level."""
    scaled, scales = scaled_blocks(x, how)
    excess = nearest_levels(scaled, how.grid, how.zeros)[1]
    blocks = as_blocks(grad.reshape(-1).float(), how.block_size) * scales
    return torch.stack([(blocks * side).sum() for side in (excess < 0, excess > 0)])
