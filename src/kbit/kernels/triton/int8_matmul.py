"""The int8 matmul, with its scaling, bias and outlier columns in the same kernel."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kbit._torch import int_mm
from kbit.formats.blocks import ceil_div
from kbit.kernels import gpu
from kbit.kernels.interface import Scaling, failure
from kbit.kernels.triton.decoding import INT8_STEP
from kbit.kernels.triton.launcher import launch

_STEP = tl.constexpr(32)  # outlier columns are gathered and multiplied this many at a time
_SCALING_TILES: dict[str, Any] = {"TILE_M": 32, "TILE_N": 64, "TILE_K": 0}


@triton.jit
def list_kernel(
    marked: tl.tensor, listed: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Writes how many columns are marked, and then their indices. The host never learns either."""
    count = 0
    for start in range(0, WIDTH, TILE):
        k = start + tl.arange(0, TILE)
        flags = tl.load(marked + k, k < WIDTH, other=0).to(tl.int32)
        tl.store(listed + count + tl.cumsum(flags), k, flags != 0)
        count += tl.sum(flags)
    tl.store(listed, count)


@triton.jit
def gather_kernel(
    gathered: tl.tensor,
    codes: tl.tensor,
    listed: tl.tensor,
    x: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Copies the listed columns of `codes`, or what they lost of `x`, to (steps, rows, _STEP).

    Gathering inside the matmul would repeat these scattered reads in each of its tiles.
    """
    m = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    count, done = tl.load(listed), 0
    while done < count:
        j = tl.arange(0, _STEP)[None, :]
        inside = (m < rows) & (done + j < count)
        at = m * WIDTH + tl.load(listed + 1 + done + j, done + j < count, other=0)
        values = tl.load(codes + at, inside, other=0).to(tl.float32)
        if x is not None:
            scale = tl.load(scales + m, m < rows, other=0) * INT8_STEP
            values = tl.load(x + at, inside, other=0).to(tl.float32) - values * scale
        to = gathered + tl.cast(done, tl.int64) * rows + m * _STEP + j
        tl.store(to, values.to(gathered.dtype.element_ty), m < rows)
        done += _STEP


@triton.jit
def int8_matmul_kernel(
    y: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    bias: tl.tensor,
    listed: tl.tensor,
    a_outliers: tl.tensor,
    b_outliers: tl.tensor,
    product: tl.tensor,
    rows: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # Programs that run together cover a squarish patch, whose operands fit in the L2 cache.
    GROUP: tl.constexpr = 16
    per_group = GROUP * tl.cdiv(height, TILE_N)
    first = tl.program_id(0) // per_group * GROUP
    tall = tl.minimum(tl.cdiv(rows, TILE_M) - first, GROUP)
    first_m = (first + tl.program_id(0) % per_group % tall) * TILE_M
    first_n = tl.program_id(0) % per_group // tall * TILE_N
    m, n = first_m + tl.arange(0, TILE_M), first_n + tl.arange(0, TILE_N)
    # Rows past the end repeat the last one, so that only the store needs a mask for them.
    a_rows, b_rows = tl.minimum(m, rows - 1).to(tl.int64), tl.minimum(n, height - 1).to(tl.int64)

    if product is None:
        total = tl.zeros((TILE_M, TILE_N), tl.int32)
        for start in range(0, width, TILE_K):
            k = start + tl.arange(0, TILE_K)[None, :]
            left = tl.load(a + a_rows[:, None] * width + k, k < width, other=0)
            right = tl.load(b + b_rows[:, None] * width + k, k < width, other=0)
            total = tl.dot(left, tl.trans(right), total, out_dtype=tl.int32)
    else:
        total = tl.load(product + a_rows[:, None] * height + b_rows[None, :])

    if a_scales is not None:
        result = total.to(tl.float32) * (tl.load(a_scales + a_rows) * INT8_STEP)[:, None]
        if listed is not None:
            j = tl.arange(0, _STEP)[None, :]
            lost_at, codes_at = a_rows[:, None] * _STEP + j, b_rows[:, None] * _STEP + j
            remaining = tl.load(listed)
            while remaining > 0:
                lost = tl.load(a_outliers + lost_at)
                weights = tl.trans(tl.load(b_outliers + codes_at).to(lost.dtype))
                result = tl.dot(lost, weights, result, input_precision=PRECISION)
                a_outliers += rows * _STEP
                b_outliers += height * _STEP
                remaining -= _STEP
        result *= (tl.load(b_scales + b_rows) * INT8_STEP)[None, :]
        if bias is not None:
            result += tl.load(bias + b_rows).to(tl.float32)[None, :]
    else:
        result = total
    inside = (m[:, None] < rows) & (n[None, :] < height)
    tl.store(
        y + m[:, None].to(tl.int64) * height + n[None, :], result.to(y.dtype.element_ty), inside
    )


def choose_tiles(rows: int, height: int) -> dict[str, Any]:
    """From a sweep on an H100. Shorter tiles pay when tall ones would leave processors idle."""
    if ceil_div(rows, 128) * ceil_div(height, 128) < 100:
        return {"TILE_M": 64, "TILE_N": 128, "TILE_K": 128, "num_stages": 4}
    return {"TILE_M": 128, "TILE_N": 128, "TILE_K": 128, "num_stages": 3}


def _product_by_cublas(a: Tensor, b: Tensor) -> Tensor:
    """For a GPU whose tensor cores Triton does not use. PyTorch takes only some sizes."""

    def padded(codes: Tensor, least: int) -> Tensor:
        more = 0, -codes.shape[1] % 16, 0, max(least - len(codes), -len(codes) % 8)
        is_ready = not (any(more) or codes.data_ptr() % 16)
        return codes if is_ready else torch.nn.functional.pad(codes, more)

    try:
        return int_mm(padded(a, 32), padded(b, 8).T)[: len(a), : len(b)].contiguous()
    except RuntimeError as error:
        raise failure(f"PyTorch's int8 matmul: {error}") from error


def _gather_outliers(
    a: Tensor, b: Tensor, x: Tensor, scales: Tensor, marked: Tensor
) -> tuple[Tensor, ...]:
    """The buffers have room for every column, but only the marked ones are ever touched."""
    width = a.shape[1]
    listed, room = (
        a.new_empty(1 + width, dtype=torch.int32),
        ceil_div(width, _STEP.value) * _STEP.value,
    )
    launch(list_kernel, (1,), (marked, listed), WIDTH=width, TILE=4096, num_warps=16)
    buffers = x.new_empty(len(a) * room), b.new_empty(len(b) * room)
    for buffer, codes, floats in zip(buffers, (a, b), ((x, scales), (None, None)), strict=True):
        rows, tensors = len(codes), (buffer, codes, listed, *floats)
        launch(gather_kernel, (ceil_div(rows, 16),), tensors, rows, WIDTH=width, TILE=16)
    return listed, *buffers


def int8_matmul(a: Tensor, b: Tensor, scaling: Scaling | None) -> Tensor:
    (rows, width), height = a.shape, len(b)
    product = _product_by_cublas(a, b) if gpu.precedes_ampere(a.device) else None
    if product is not None and not scaling:
        return product
    floats: Sequence[Tensor | None] = [None] * 3
    outliers: Sequence[Tensor | None] = [None] * 3
    dtype = torch.int32
    if scaling:
        dtype, floats = scaling.dtype, (scaling.a_scales, scaling.b_scales, scaling.bias)
        if scaling.x is not None and scaling.outliers is not None:
            outliers = _gather_outliers(a, b, scaling.x, scaling.a_scales, scaling.outliers)
    y = a.new_empty(rows, height, dtype=dtype)
    tiles = choose_tiles(rows, height) if product is None else _SCALING_TILES
    precision = "tf32x3" if gpu.architecture(a.device) >= 80 else "ieee"
    grid = (ceil_div(rows, tiles["TILE_M"]) * ceil_div(height, tiles["TILE_N"]),)
    tensors = (y, a, b, *floats, *outliers, product)
    launch(int8_matmul_kernel, grid, tensors, rows, height, width, PRECISION=precision, **tiles)
    return y
