"""Find outlier columns, and quantize a matrix to int8 with a scale per row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kbit.formats.format import INT8_MAX
from kbit.formats.packing import ceil_div
from kbit.kernels.triton.codec import magnitude_bits, times_inverse
from kbit.kernels.triton.launcher import launch

_MAX = tl.constexpr(INT8_MAX)


@triton.jit
def outlier_kernel(
    x: tl.tensor,
    found: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    threshold: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    across = tl.cdiv(width, TILE_K)
    m = (tl.program_id(0) // across).to(tl.int64) * TILE_M + tl.arange(0, TILE_M)[:, None]
    k = tl.program_id(0) % across * TILE_K + tl.arange(0, TILE_K)
    values = tl.load(x + m * width + k, (m < rows) & (k < width), other=0).to(tl.float32)
    large = tl.max((tl.abs(values) >= threshold).to(tl.int32), 0)
    tl.store(found + k, 1, large != 0)  # programs that race store the same


def outlier_columns(x: Tensor, threshold: float) -> Tensor:
    rows, width = x.shape
    found = x.new_zeros(width, dtype=torch.bool)
    grid = (ceil_div(rows, 32) * ceil_div(width, 256),)
    launch(outlier_kernel, grid, (x, found), rows, width, threshold, TILE_M=32, TILE_K=256)
    return found


@triton.jit
def _encode(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    x = times_inverse(x, scale, _MAX)
    x = tl.minimum(tl.maximum(tl.where(x == x, x, 0.0), -_MAX), _MAX)
    # The sum's last place is 1, so it rounds to even and leaves the code in its low byte.
    return (x + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _load(x: tl.tensor, skip: tl.tensor, k: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    values = tl.load(x, inside & (k < WIDTH), other=0).to(tl.float32)
    if skip is not None:
        values = tl.where(tl.load(skip + k, k < WIDTH, other=0), 0.0, values)
    return values


@triton.jit
def absmax_rows_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    skip: tl.tensor,
    WIDTH: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """One program per row. Its second pass finds the row in the cache."""
    row = tl.program_id(0).to(tl.int64)
    largest = tl.zeros((TILE_K,), tl.int32)
    for start in range(0, WIDTH, TILE_K):
        k = start + tl.arange(0, TILE_K)
        largest = tl.maximum(largest, magnitude_bits(_load(x + row * WIDTH + k, skip, k, k >= 0, WIDTH)))
    scale = tl.max(largest).to(tl.float32, bitcast=True)
    tl.store(scales + row, scale)
    for start in range(0, WIDTH, TILE_K):
        k = start + tl.arange(0, TILE_K)
        values = _load(x + row * WIDTH + k, skip, k, k >= 0, WIDTH)
        tl.store(codes + row * WIDTH + k, _encode(values, scale), k < WIDTH)


@triton.jit
def encode_tiles_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    skip: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """With the scales known, square tiles read a transposed matrix as fast as a plain one."""
    ACROSS: tl.constexpr = (WIDTH + TILE - 1) // TILE
    m = (tl.program_id(0) // ACROSS).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    k = (tl.program_id(0) % ACROSS).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    values = _load(x + m * row_stride + k * column_stride, skip, k, m < rows, WIDTH)
    scale = tl.load(scales + m, m < rows, other=1)
    tl.store(codes + m * WIDTH + k, _encode(values, scale), (m < rows) & (k < WIDTH))


def quantize_rows(x: Tensor, scales: Tensor | None, skip: Tensor | None) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    codes = x.new_empty(x.shape, dtype=torch.int8)
    if scales is None and (skip is not None or x.is_contiguous()):
        scales = x.new_empty(rows, dtype=torch.float32)
        tile = min(4096, max(128, triton.next_power_of_2(width)))
        tensors = x.contiguous(), codes, scales, skip
        launch(absmax_rows_kernel, (rows,), tensors, WIDTH=width, TILE_K=tile, num_warps=8)
        return codes, scales
    if scales is None:
        scales = torch.linalg.vector_norm(x, torch.inf, dim=1).float()
    grid = (ceil_div(rows, 64) * ceil_div(width, 64),)
    launch(encode_tiles_kernel, grid, (x, codes, scales, skip), rows, *x.stride(), WIDTH=width, TILE=64)
    return codes, scales
