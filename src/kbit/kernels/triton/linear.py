"""The fused matmul for few rows, in float32 too, and on GPUs that linear.cu does not cover."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.packing import ceil_div
from kbit.formats.tensor import assemble, layout_of
from kbit.kernels.interface import LinearKernel
from kbit.kernels.triton.common import decode, launch, load_scales, part_arguments

MAX_ROWS = 64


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
    rows: tl.tensor,
    height: tl.tensor,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    RUNS: tl.constexpr = TILE_K // 32  # a run of 32 columns never crosses a block
    RUN_BYTES: tl.constexpr = 4 * BITS
    m = tl.program_id(1) * TILE_M + tl.arange(0, TILE_M)
    n = tl.program_id(0).to(tl.int64) * TILE_N + tl.arange(0, TILE_N)
    first_run = tl.minimum(n, height - 1) * (WIDTH // 32)
    total = tl.zeros((TILE_N, TILE_K if TILE_M == 1 else TILE_M), tl.float32)
    for start in range(0, WIDTH, TILE_K):
        # Past the end of a row, the last run is read again and meets zeros in x.
        run = first_run[:, None] + tl.minimum(start // 32 + tl.arange(0, RUNS), WIDTH // 32 - 1)
        packed = tl.load(codes + run[:, :, None] * RUN_BYTES + tl.arange(0, RUN_BYTES))
        scale = load_scales(scales, outer_scales, scale_codebook, scale_offset, run // (BLOCK // 32))
        weight = tl.reshape(decode(packed, codebook, BITS) * scale[:, :, None], (TILE_N, TILE_K))
        k = start + tl.arange(0, TILE_K)
        inside = (m[:, None] < rows) & (k[None, :] < WIDTH)
        inputs = tl.load(x + m[:, None] * WIDTH + k[None, :], inside, other=0)
        if TILE_M == 1:
            total = tl.fma(weight, inputs.to(tl.float32), total)
        else:
            total = tl.dot(weight.to(inputs.dtype), tl.trans(inputs), total, input_precision="ieee")
    if TILE_M == 1:
        total = tl.sum(total, 1, keep_dims=True)
    if bias is not None:
        total += tl.load(bias + n, n < height).to(tl.float32)[:, None]
    inside = (n[:, None] < height) & (m[None, :] < rows)
    tl.store(y + m[None, :].to(tl.int64) * height + n[:, None], total.to(y.dtype.element_ty), inside)


def choose_tiles(rows: int, dtype: torch.dtype) -> dict[str, int] | None:
    if rows <= 2:
        return {"TILE_M": 1, "TILE_N": 4, "TILE_K": 1024, "num_warps": 4}
    if rows <= MAX_ROWS:
        return {"TILE_M": max(16, triton.next_power_of_2(rows)), "TILE_N": 32, "TILE_K": 128, "num_warps": 4}
    return None


def plan_linear(x: Tensor, weight: QuantizedTensor) -> LinearKernel | None:
    height, width = weight.shape
    rows = math.prod(x.shape[:-1])
    tiles = choose_tiles(rows, x.dtype)
    if tiles is None or width % 32:
        return None
    grid = ceil_div(height, tiles["TILE_N"]), ceil_div(rows, tiles["TILE_M"])
    layout, bits = layout_of(weight), weight.format.bits
    constants = {"BITS": bits, "BLOCK": layout.block_size, "WIDTH": width, **tiles}

    def kernel(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        y = x.new_empty((*x.shape[:-1], height))
        arguments = part_arguments(assemble(layout, parts, x.dtype))
        launch(linear_kernel, grid, x, bias, y, *arguments, rows, height, **constants)
        return y

    return kernel
