"""The int8 matmul, with its scaling, bias and outlier columns in the same kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kbit.formats.packing import ceil_div
from kbit.kernels.interface import Scaling
from kbit.kernels.triton.decoding import INT8_STEP
from kbit.kernels.triton.launcher import launch


@triton.jit
def list_kernel(marked: tl.tensor, listed: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    """Writes how many columns are marked, and then their indices. The host never learns either."""
    count = 0
    for start in range(0, WIDTH, TILE):
        k = start + tl.arange(0, TILE)
        flags = tl.load(marked + k, k < WIDTH, other=0).to(tl.int32)
        tl.store(listed + count + tl.cumsum(flags), k, flags != 0)
        count += tl.sum(flags)
    tl.store(listed, count)


@triton.jit
def int8_matmul_kernel(
    y: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    bias: tl.tensor,
    x: tl.tensor,
    outliers: tl.tensor,
    a_tiles: tl.tensor,
    b_tiles: tl.tensor,
    rows: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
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

    total = tl.zeros((TILE_M, TILE_N), tl.int32)
    for start in range(0, WIDTH, TILE_K):
        if a_tiles is not None:
            left, right = a_tiles.load([first_m, start]), b_tiles.load([first_n, start])
        else:
            k = start + tl.arange(0, TILE_K)[None, :]
            left = tl.load(a + a_rows[:, None] * WIDTH + k, k < WIDTH, other=0)
            right = tl.load(b + b_rows[:, None] * WIDTH + k, k < WIDTH, other=0)
        total = tl.dot(left, tl.trans(right), total, out_dtype=tl.int32)

    if a_scales is not None:
        result = total.to(tl.float32) * (tl.load(a_scales + a_rows) * INT8_STEP)[:, None]
        if outliers is not None:
            count, done = tl.load(outliers), 0
            while done < count:
                j = done + tl.arange(0, 16)[None, :]
                column = tl.load(outliers + 1 + j, j < count, other=0)
                inputs = tl.load(x + a_rows[:, None] * WIDTH + column, j < count, other=0)
                codes = tl.load(b + b_rows[:, None] * WIDTH + column, j < count, other=0)
                weights = tl.trans(codes.to(inputs.dtype))
                result = tl.dot(inputs, weights, result, input_precision="ieee")
                done += 16
        result *= (tl.load(b_scales + b_rows) * INT8_STEP)[None, :]
        if bias is not None:
            result += tl.load(bias + b_rows).to(tl.float32)[None, :]
    else:
        result = total
    inside = (m[:, None] < rows) & (n[None, :] < height)
    tl.store(y + m[:, None].to(tl.int64) * height + n[None, :], result.to(y.dtype.element_ty), inside)


def choose_tiles(rows: int, height: int) -> dict[str, int]:
    return {"TILE_M": 128, "TILE_N": 128, "TILE_K": 128, "num_warps": 4, "num_stages": 3, "tma": 0}


def int8_matmul(a: Tensor, b: Tensor, scaling: Scaling | None) -> Tensor:
    (rows, width), height = a.shape, len(b)
    dtype, *floats, outliers = scaling or (torch.int32, None, None, None, None, None)
    if outliers is not None:
        marked, outliers = outliers, a.new_empty(1 + width, dtype=torch.int32)
        launch(list_kernel, (1,), (marked, outliers), WIDTH=width, TILE=4096, num_warps=16)
    y, tiles = a.new_empty(rows, height, dtype=dtype), choose_tiles(rows, height)
    grid = (ceil_div(rows, tiles["TILE_M"]) * ceil_div(height, tiles["TILE_N"]),)
    if tiles.pop("tma"):
        from triton.tools.tensor_descriptor import TensorDescriptor as D
        da, db = D.from_tensor(a, [tiles["TILE_M"], tiles["TILE_K"]]), D.from_tensor(b, [tiles["TILE_N"], tiles["TILE_K"]])
        int8_matmul_kernel[grid](y, a, b, *floats, outliers, da, db, rows, height, WIDTH=width, enable_fp_fusion=False, **tiles)
        return y
    tensors = (y, a, b, *floats, outliers, None, None)
    launch(int8_matmul_kernel, grid, tensors, rows, height, WIDTH=width, **tiles)
    return y
