"""The fused matmul for few rows, in float32 too, and where few_rows.cu cannot run."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.blocks import ceil_div
from kbit.kernels.interface import LinearKernel
from kbit.kernels.triton.decoding import decoding_of, has_runs, load_tile, part_dtypes, spreader
from kbit.kernels.triton.launcher import planned


@triton.jit
def linear_kernel(
    x: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    codebook: tl.tensor,
    outer_scales: tl.tensor,
    scale_codebook: tl.tensor,
    scale_offset: tl.tensor,
    zeros: tl.tensor,
    outer_zeros: tl.tensor,
    height: tl.tensor,
    HOW: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    parts = codes, scales, codebook, outer_scales, scale_codebook, scale_offset, zeros, outer_zeros
    n = tl.program_id(0).to(tl.int64) * TILE_N + tl.arange(0, TILE_N)
    rows = tl.minimum(n, height - 1)
    totals = (tl.zeros((TILE_N, TILE_K), tl.float32),) * ROWS
    for start in range(0, WIDTH, TILE_K):
        weight = load_tile(parts, rows, start, HOW, WIDTH, TILE_K, FOR_DOT=False)
        k = start + tl.arange(0, TILE_K)[None, :]
        updated = ()
        for row in tl.static_range(ROWS):
            inputs = tl.load(x + row * WIDTH + k, k < WIDTH, other=0).to(tl.float32)
            updated += (tl.fma(weight, inputs, totals[row]),)  # type: ignore[assignment]
        totals = updated
    for row in tl.static_range(ROWS):
        total = tl.sum(totals[row], 1)
        if bias is not None:
            total += tl.load(bias + n, n < height).to(tl.float32)
        tl.store(y + n + row * height, total.to(y.dtype.element_ty), n < height)


def choose_tiles(rows: int, dtype: torch.dtype) -> dict[str, int] | None:
    """From a sweep on an H100. With more rows, dequantizing for a dense matmul is faster."""
    if rows <= 4:
        return {"TILE_N": 4, "TILE_K": 256, "num_warps": 1}
    if rows <= 8 and dtype == torch.float32:
        return {"TILE_N": 8, "TILE_K": 256, "num_warps": 4}
    return None


def plan_linear(x: Tensor, weight: QuantizedTensor) -> LinearKernel | None:
    height, width = weight.shape
    rows = math.prod(x.shape[:-1])
    tiles = choose_tiles(rows, x.dtype)
    if tiles is None or not has_runs(weight):
        return None
    run = planned(
        linear_kernel,
        (ceil_div(height, tiles["TILE_N"]),),
        [x.dtype] * 3 + part_dtypes(weight),
        height,
        HOW=decoding_of(weight),
        WIDTH=width,
        ROWS=rows,
        **tiles,
    )
    out_shape, spread = (*x.shape[:-1], height), spreader(weight)

    def kernel(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        y = x.new_empty(*out_shape)
        run(x, bias, y, *spread(parts))
        return y

    return kernel
