"""LoRA for long inputs: an adapter joins its weight as that is decoded, and gets its gradients."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from kbit.formats.blocks import ceil_div
from kbit.formats.tensor import assemble
from kbit.kernels.steps import AdapterGradient, Merge
from kbit.kernels.triton.decoding import decoding_of, load_runs, part_dtypes, spreader
from kbit.kernels.triton.launcher import keep, launchers, planned, tile_for

_MERGE = {"ROWS": 16, "COLUMNS": 128, "STEPS": 4, "num_warps": 1, "num_stages": 1}
_NARROW = {"ROWS": 32, "num_warps": 4, "num_stages": 4}
_OUTER = {"COLUMNS": 64, "num_warps": 4, "num_stages": 4}


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """For activations of this type. In float16, an adapter's small products would underflow."""
    if TYPE.is_bf16():
        total = tl.dot(a.to(TYPE), b.to(TYPE), total)
    elif TYPE.is_fp16():
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total)
    else:
        total = tl.dot(a.to(TYPE), b.to(TYPE), total, input_precision="ieee")
    return total


def _ranks(rank: int) -> dict[str, int]:
    return {"RANK": rank, "RANKS": max(tile_for(rank), 16)}


@triton.jit
def merge_lora_kernel(
    out: tl.tensor,
    down: tl.tensor,
    up: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    codebook: tl.tensor,
    outer_scales: tl.tensor,
    scale_codebook: tl.tensor,
    scale_offset: tl.tensor,
    zeros: tl.tensor,
    outer_zeros: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    factor: tl.tensor,
    HOW: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    parts = codes, scales, codebook, outer_scales, scale_codebook, scale_offset, zeros, outer_zeros
    TYPE: tl.constexpr = out.dtype.element_ty
    start, rank = tl.program_id(0) * COLUMNS, tl.arange(0, RANKS)
    column = start + tl.arange(0, COLUMNS)[None, :]
    within = first_column // 8 + tl.minimum(start // 8 + tl.arange(0, COLUMNS // 8), width // 8 - 1)
    if down is not None:
        inside = (rank[:, None] < RANK) & (column < width)
        right = tl.load(down + rank[:, None] * WIDTH + first_column + column, inside, other=0)
    for step in range(STEPS):
        row = ((tl.program_id(1) * STEPS + step) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        own = first_row + tl.minimum(row, height - 1)
        run = tl.reshape(own * (WIDTH // 8) + within[None, :], (ROWS * COLUMNS // 8, 1))
        values = load_runs(parts, run, run // (HOW.block // 8), None, HOW, 8, FOR_DOT=True)
        values = tl.reshape(values, (ROWS, COLUMNS))
        if down is not None:
            if scale_codebook is None:  # with two levels of scales, ties are too rare to matter
                nearest = values.to(TYPE).to(tl.float32)
                beyond = 2 * values - nearest
                values = tl.where(beyond.to(TYPE).to(tl.float32) == beyond, nearest, values)
            left = tl.load(up + own * RANK + rank[None, :], rank[None, :] < RANK, other=0)
            values += (_dot(left, right, None, TYPE) * factor).to(TYPE)
        tl.store(out + row * width + column, values, (row < height) & (column < width))


def merge(step: Merge) -> None:
    x, (spec, parts, _), corner, down, up, factor = step
    key = spec, x.shape, x.dtype, corner, factor, None if down is None else (down.shape, down.dtype)
    (launchers.get(key) or keep(key, _plan_merge(step)))(x, down, up, parts)


def _plan_merge(step: Merge) -> Callable[..., None]:
    (height, width), (spec, parts, _), down = step.x.shape, step.matrix, step.down
    assert spec is not None
    spread = spreader(weight := assemble(spec, parts, torch.float32))
    run = planned(
        merge_lora_kernel,
        (ceil_div(width, _MERGE["COLUMNS"]), ceil_div(height, _MERGE["ROWS"] * _MERGE["STEPS"])),
        [step.x.dtype, *[None if down is None else down.dtype] * 2, *part_dtypes(weight)],
        *(*step.corner, height, width, float(step.factor)),
        HOW=decoding_of(weight),
        WIDTH=weight.shape[1],
        **_ranks(0 if down is None else len(down)),
        **_MERGE,
    )
    return lambda x, down, up, parts: run(x, down, up, *spread(parts))


@triton.jit
def _narrow(
    side: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    wide, stride, width, matrix, column_stride, rank_stride = side
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    rank, total = tl.arange(0, RANKS)[None, :], tl.zeros((ROWS, RANKS), tl.float32)
    for start in range(0, width, COLUMNS):
        i = start + tl.arange(0, COLUMNS)
        a = tl.load(wide + row * stride + i[None, :], (row < rows) & (i[None, :] < width), other=0)
        at = i[:, None] * column_stride + rank * rank_stride
        b = tl.load(matrix + at, (i[:, None] < width) & (rank < RANK), other=0)
        total = _dot(a, b, total, wide.dtype.element_ty)
    tl.store(out + row * 2 * RANKS + rank, total, row < rows)


@triton.jit(do_not_specialize=["rows"])
def narrow_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    down: tl.tensor,
    up: tl.tensor,
    narrows: tl.tensor,
    rows: tl.tensor,
    x_stride: tl.tensor,
    grad_stride: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each row of `narrows` gets `grad @ up`, and then `x @ down.T`."""
    if tl.program_id(1) == 0:
        outputs = grad, grad_stride, height, up + first_row * RANK, RANK, 1
        _narrow(outputs, narrows, rows, RANK, RANKS, ROWS, COLUMNS)
    else:
        inputs = x, x_stride, width, down + first_column, 1, WIDTH
        _narrow(inputs, narrows + RANKS, rows, RANK, RANKS, ROWS, COLUMNS)


@triton.jit
def _add_outer(
    side: tl.tuple,
    narrow: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    factor: tl.tensor,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    wide, stride, width, out, column_stride, rank_stride = side
    i, rank = tile * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, RANKS)[None, :]
    total = tl.zeros((COLUMNS, RANKS), tl.float32)
    for start in range(0, rows, ROWS):
        row = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        a = tl.load(wide + row * stride + i[None, :], (row < rows) & (i[None, :] < width), other=0)
        b = tl.load(narrow + row * 2 * RANKS + rank, row < rows, other=0)
        total = _dot(tl.trans(a), b, total, wide.dtype.element_ty)
    out += i[:, None] * column_stride + rank * rank_stride
    inside = (i[:, None] < width) & (rank < RANK)
    tl.store(out, tl.load(out, inside) + total * factor, inside)


@triton.jit(do_not_specialize=["rows"])
def outer_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    down_grad: tl.tensor,
    up_grad: tl.tensor,
    narrows: tl.tensor,
    rows: tl.tensor,
    x_stride: tl.tensor,
    grad_stride: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    factor: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program sums over all rows, so the result is the same in every run."""
    tile, tiles = tl.program_id(0), tl.cdiv(width, COLUMNS)
    if tile < tiles:
        inputs = x, x_stride, width, down_grad + first_column, 1, WIDTH
        _add_outer(inputs, narrows, tile, rows, factor, RANK, RANKS, ROWS, COLUMNS)
    else:
        outputs = grad, grad_stride, height, up_grad + first_row * RANK, RANK, 1
        _add_outer(outputs, narrows + RANKS, tile - tiles, rows, factor, RANK, RANKS, ROWS, COLUMNS)


def adapter_gradient(step: AdapterGradient) -> None:
    x, grad, corner, down, up, factor, down_grad, up_grad = step
    sizes = x.shape, x.stride(), grad.shape, grad.stride(), down.shape
    key = sizes, x.dtype, down.dtype, corner, factor
    run = launchers.get(key) or keep(key, _plan_gradient(step))
    run(x, grad, down, up, down_grad, up_grad)


def _plan_gradient(step: AdapterGradient) -> Callable[..., None]:
    (rows, width), height, dtype = step.x.shape, step.grad.shape[1], step.x.dtype
    sizes = rows, step.x.stride(0), step.grad.stride(0), *step.corner, height, width
    between = dtype if dtype == torch.bfloat16 else torch.float32
    options: dict[str, Any] = {"WIDTH": step.down.shape[1], **_ranks(len(step.down))}
    depth = 128 if options["RANKS"] <= 64 else 32  # or a T4's shared memory would not do
    narrow = planned(
        narrow_kernel,
        (ceil_div(rows, _NARROW["ROWS"]), 2),
        [dtype, dtype, step.down.dtype, step.up.dtype, between],
        *sizes,
        **options | _NARROW | {"COLUMNS": depth},
    )
    outer = planned(
        outer_kernel,
        (ceil_div(width, _OUTER["COLUMNS"]) + ceil_div(height, _OUTER["COLUMNS"]),),
        [dtype, dtype, torch.float32, torch.float32, between],
        *(*sizes, float(step.factor)),
        **options | _OUTER | {"ROWS": depth},
    )

    def run(x: Any, grad: Any, down: Any, up: Any, down_grad: Any, up_grad: Any) -> None:
        narrows = x.new_empty(rows * 2 * options["RANKS"], dtype=between)
        narrow(x, grad, down, up, narrows)
        outer(x, grad, down_grad, up_grad, narrows)

    return run
