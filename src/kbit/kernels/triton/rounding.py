"""Fake quantization and its gradients. A program takes whole blocks, or a piece of a long one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kbit.formats.blocks import ceil_div
from kbit.kernels.interface import Rounding
from kbit.kernels.triton.launcher import launch

_TILE = 4096


@triton.jit
def rounding_kernel(
    x: tl.tensor,
    out: tl.tensor,
    grad: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    count: tl.tensor,
    block_size: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    scale: tl.tensor,
    SIGNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    pieces, program = tl.cdiv(block_size, PIECE), tl.program_id(0).to(tl.int64)
    block = program // pieces * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    within = program % pieces * PIECE + tl.arange(0, PIECE)[None, :]
    index, exists = block * block_size + within, block * block_size < count
    inside = (within < block_size) & (index < count)
    if scales is None:
        step = tl.full((BLOCKS, 1), scale, tl.float32)
    else:
        step = tl.load(scales + block, exists, other=1)
    zero = 0.0 if zeros is None else tl.load(zeros + block, exists, other=0)

    values = tl.load(x + index, inside, other=0).to(tl.float32)
    scaled = tl.div_rn(values, tl.where(step == 0, float("inf"), step))
    if SIGNS:
        level = tl.where(scaled >= 0, 1.0, tl.where(scaled < 0, -1.0, scaled))
        kept, slope = tl.abs(scaled) <= 1, level
    else:
        # Adding 1.5 * 2^23 rounds to even. What is too large for that is clipped anyway.
        rounded = scaled + 12582912.0 - 12582912.0
        level = tl.where(rounded < lowest - zero, lowest - zero, rounded)
        level = tl.where(level > highest - zero, highest - zero, level)
        kept = level == rounded
        slope = level - tl.where(kept, scaled, 0.0)

    if grad is None:
        tl.store(out + index, (level * step).to(out.dtype.element_ty), inside)
    else:
        incoming = tl.load(grad + index, inside, other=0).to(tl.float32)
        if out is not None:
            tl.store(out + index, tl.where(kept, incoming, 0.0).to(out.dtype.element_ty), inside)
        total = tl.sum(incoming * slope, 1, keep_dims=True) * step
        tl.store(sums + block * pieces + program % pieces, total, exists)


def _run(x: Tensor, how: Rounding, out: Tensor | None, grad: Tensor | None) -> Tensor | None:
    count, block_size, grid = x.numel(), how.block_size, how.grid
    piece = min(_TILE, 1 << (block_size - 1).bit_length())
    blocks, pieces = ceil_div(count, block_size), ceil_div(block_size, piece)
    shape = (blocks, pieces) if pieces > 1 else (blocks,)
    sums = None if grad is None else x.new_empty(shape, dtype=torch.float32)
    launch(
        rounding_kernel,
        (ceil_div(blocks, _TILE // piece) * pieces,),
        (x, out, grad, sums, how.scales, how.zeros),
        count,
        block_size,
        float(grid.lowest),
        float(grid.highest),
        grid.scale,
        SIGNS=grid.kind == "signs",
        BLOCKS=_TILE // piece,
        PIECE=piece,
        num_warps=8,
    )
    return sums.sum(1) if sums is not None and pieces > 1 else sums


def fake_quantize(x: Tensor, how: Rounding) -> Tensor:
    out = torch.empty_like(x)
    _run(x, how, out, None)
    return out


def fake_quantize_backward(
    grad: Tensor, x: Tensor, how: Rounding, mask: bool
) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(x) if mask else None
    sums = _run(x, how, out, grad)
    assert sums is not None
    return grad if out is None else out, sums
