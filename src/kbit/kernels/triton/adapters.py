"""LoRA's two products for a few rows. With PyTorch's kernels, the casts between them cost more."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kbit.formats.blocks import ceil_div
from kbit.kernels.steps import Adapt
from kbit.kernels.triton.launcher import launch, tile_for
from kbit.kernels.triton.overlap import await_previous_kernel, overlap_options

MOST_ROWS, HIGHEST_RANK = 16, 512
_TILE = 4096  # values of a matrix


@triton.jit
def down_kernel(
    x: tl.tensor,
    down: tl.tensor,
    inner: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    rank, row = tl.program_id(0), tl.program_id(1)
    sums = tl.zeros((TILE,), tl.float32)
    for start in tl.static_range(0, WIDTH, TILE):
        k = start + tl.arange(0, TILE)
        inputs = tl.load(x + row * WIDTH + k, k < WIDTH, other=0).to(tl.float32)
        sums += inputs * tl.load(down + rank * WIDTH + k, k < WIDTH, other=0).to(tl.float32)
    tl.store(inner + row * tl.num_programs(0) + rank, tl.sum(sums))


@triton.jit
def up_kernel(
    out: tl.tensor,
    up: tl.tensor,
    inner: tl.tensor,
    height: tl.tensor,
    factor: tl.tensor,
    RANK: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_R: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    n, row = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N), tl.program_id(1)
    r = tl.arange(0, TILE_R)[None, :]
    weights = tl.load(up + n[:, None] * RANK + r, (n[:, None] < height) & (r < RANK), other=0)
    inputs = tl.load(inner + row * RANK + r, r < RANK, other=0)
    result = tl.load(out + row * height + n, n < height).to(tl.float32)
    result += factor * tl.sum(weights.to(tl.float32) * inputs, 1)
    tl.store(out + row * height + n, result.to(out.dtype.element_ty), n < height)


def narrow_product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in float32, with a program for each result."""
    out = x.new_empty(len(x), len(weight), dtype=torch.float32)
    options: dict[str, Any] = {**overlap_options(x.device), "num_warps": 8, "TILE": _TILE}
    launch(down_kernel, (len(weight), len(x)), [x, weight, out], WIDTH=x.shape[1], **options)
    return out


def adapt(step: Adapt) -> None:
    rows, (height, rank), inner = len(step.x), step.up.shape, narrow_product(step.x, step.down)
    options: dict[str, Any] = {**overlap_options(step.x.device), "num_warps": 8}
    tile = tile_for(rank)
    options |= {"RANK": rank, "TILE_N": _TILE // tile, "TILE_R": tile}
    grid = ceil_div(height, _TILE // tile), rows
    launch(up_kernel, grid, [step.out, step.up, inner], height, float(step.factor), **options)
