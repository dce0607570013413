"""RMSNorm with the residual sum before it, the gated activation, and a change of column order."""

import math

import triton
import triton.language as tl

from kbit.formats.blocks import ceil_div
from kbit.kernels.steps import AddNorm, Gate, Norm, Reorder
from kbit.kernels.triton.launcher import launch, tile_for
from kbit.kernels.triton.overlap import await_previous_kernel, overlap_options, prefetch

WIDEST_NORM = 2**16  # a program keeps a whole row in registers
_GATE_TILE = 1024


def norm_fields(norm: Norm | None) -> tuple[float, float]:
    return (norm.eps, float(norm.offset)) if norm else (0.0, 0.0)


@triton.jit
def _normed(
    x: tl.tensor, weight: tl.tensor, eps: tl.tensor, offset: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    i = tl.arange(0, x.shape[0])
    gain = tl.load(weight + i, i < WIDTH, other=0).to(tl.float32) + offset
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain


@triton.jit
def add_norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    delta: tl.tensor,
    delta_weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    delta_eps: tl.tensor,
    delta_offset: tl.tensor,
    factor: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # A token's matmuls have swept the weights out of the cache since their last use.
    lines = tl.minimum(tl.arange(0, (TILE + 31) // 32) * 32, WIDTH - 1)
    if tl.program_id(0) == 0:
        prefetch(weight + lines, OVERLAP)
        if delta_weight is not None:
            prefetch(delta_weight + lines, OVERLAP)
    await_previous_kernel(OVERLAP)
    inside = tl.arange(0, TILE) < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, TILE)
    row = tl.load(x + at, inside, other=0)
    if delta is not None:
        added = tl.load(delta + at, inside, other=0).to(tl.float32)
        if delta_weight is not None:
            added = _normed(added, delta_weight, delta_eps, delta_offset, WIDTH)
        row = (row.to(tl.float32) + factor * added).to(x.dtype.element_ty)
    result = _normed(row.to(tl.float32), weight, eps, offset, WIDTH)
    if delta is not None:
        tl.store(x + at, row, inside)
    tl.store(out + at, result.to(x.dtype.element_ty), inside)


def add_norm(step: AddNorm) -> None:
    (rows, width), second = step.x.shape, step.delta_norm
    tile = tile_for(width)
    launch(
        add_norm_kernel,
        (rows,),
        [step.x, step.norm.weight, step.out, step.delta, second.weight if second else None],
        *norm_fields(step.norm),
        *norm_fields(second),
        float(step.factor),
        WIDTH=width,
        TILE=tile,
        num_warps=min(max(tile // 512, 1), 16),
        **overlap_options(step.x.device),
    )


@triton.jit
def reorder_kernel(
    x: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    start, i = tl.program_id(0).to(tl.int64) * WIDTH, tl.program_id(1) * TILE + tl.arange(0, TILE)
    source = tl.load(columns + i, i < WIDTH, other=-1)
    values = tl.load(x + start + source, (source >= 0) & (source < WIDTH), other=float("nan"))
    tl.store(out + start + i, values, i < WIDTH)


def reorder(step: Reorder) -> None:
    rows, width = step.x.shape
    grid = rows, ceil_div(width, _GATE_TILE)
    launch(
        reorder_kernel, grid, step, WIDTH=width, TILE=_GATE_TILE, **overlap_options(step.x.device)
    )


@triton.jit
def gate_kernel(
    x: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    up_stride: tl.tensor,
    width: tl.tensor,
    linear: tl.tensor,
    cubic: tl.tensor,
    STEP: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    tiles = tl.cdiv(width, TILE)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    i = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    gate = tl.load(x + row * x_stride + i * STEP, i < width).to(tl.float32)
    other = tl.load(up + row * up_stride + i * STEP, i < width).to(tl.float32)
    if LIMIT is not None:  # by comparisons, which let a NaN through
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        other = tl.where(other > LIMIT, LIMIT, tl.where(other < -LIMIT, -LIMIT, other))
    if SHIFT != 0:
        other += SHIFT
    result = gate * tl.sigmoid(gate * (linear + cubic * gate * gate)) * other
    tl.store(out + row * width + i, result.to(x.dtype.element_ty), i < width)


def gate(step: Gate) -> None:
    rows, width = step.x.shape
    launch(
        gate_kernel,
        (rows * ceil_div(width, _GATE_TILE),),
        [step.x, step.up, step.out],
        *(step.x.stride(0), step.up.stride(0), width, *step.curve),
        STEP=step.x.stride(1),
        LIMIT=float(step.limit) if math.isfinite(step.limit) else None,
        SHIFT=float(step.shift),
        TILE=_GATE_TILE,
        **overlap_options(step.x.device),
    )
