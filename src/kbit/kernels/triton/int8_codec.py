"""Quantize a matrix to int8 with a scale per row, and find its outlier columns on the way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kbit.formats.blocks import ceil_div
from kbit.formats.presets import INT8_MAX
from kbit.kernels.triton.codec import magnitude_bits, times_inverse
from kbit.kernels.triton.launcher import launch

_MAX = tl.constexpr(INT8_MAX)


@triton.jit
def _encode(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    x = times_inverse(x, scale, _MAX)
    x = tl.minimum(tl.maximum(tl.where(x == x, x, 0.0), -_MAX), _MAX)
    # The sum's last place is 1, so it rounds to even and leaves the code in its low byte.
    return (x + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _load(
    x: tl.tensor, inside: tl.tensor, outliers: tl.tensor, threshold: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The values with outliers as zeros, and where those were."""
    values = tl.load(x, inside, other=0).to(tl.float32)
    large = tl.abs(values) >= threshold
    if outliers is not None:
        values = tl.where(large, 0.0, values)
    return values, large


@triton.jit
def _store(
    codes: tl.tensor,
    outliers: tl.tensor,
    k: tl.tensor,
    inside: tl.tensor,
    found: tl.tensor,
    large: tl.tensor,
) -> None:
    tl.store(codes + k, found, inside)
    if outliers is not None:
        # Programs that race store the same. Looking first spares most of them the store.
        known = tl.load(outliers + k, inside, other=1)
        tl.store(outliers + k, large, large & (known == 0))


@triton.jit
def absmax_rows_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    outliers: tl.tensor,
    threshold: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program per row. It keeps the last tile, and finds any others again in the cache."""
    row = tl.program_id(0).to(tl.int64)
    x, codes = x + row * WIDTH, codes + row * WIDTH
    LAST: tl.constexpr = (WIDTH - 1) // TILE * TILE
    k, last = tl.arange(0, TILE), LAST + tl.arange(0, TILE)
    kept, kept_large = _load(x + last, last < WIDTH, outliers, threshold)
    largest = magnitude_bits(kept)
    for start in range(0, LAST, TILE):
        values, large = _load(x + start + k, k < TILE, outliers, threshold)
        largest = tl.maximum(largest, magnitude_bits(values))
    scale = tl.max(largest).to(tl.float32, bitcast=True)
    tl.store(scales + row, scale)
    _store(codes, outliers, last, last < WIDTH, _encode(kept, scale), kept_large)
    for start in range(0, LAST, TILE):
        values, large = _load(x + start + k, k < TILE, outliers, threshold)
        _store(codes, outliers, start + k, k < TILE, _encode(values, scale), large)


@triton.jit
def encode_tiles_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """With the scales known, square tiles read a transposed matrix as fast as a plain one."""
    across = tl.cdiv(width, TILE)
    m = (tl.program_id(0) // across).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    k = (tl.program_id(0) % across).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    inside = (m < rows) & (k < width)
    values = tl.load(x + m * row_stride + k * column_stride, inside, other=0).to(tl.float32)
    scale = tl.load(scales + m, m < rows, other=1)
    tl.store(codes + m * width + k, _encode(values, scale), inside)


def quantize_rows(
    x: Tensor, scales: Tensor | None, threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = x.shape
    codes = x.new_empty(x.shape, dtype=torch.int8)
    outliers = x.new_zeros(width if threshold else 0, dtype=torch.bool)
    if threshold or (scales is None and x.is_contiguous()):
        scales = x.new_empty(rows, dtype=torch.float32)
        tensors = x.contiguous(), codes, scales, outliers if threshold else None
        # On an H100, keeping more than 4096 values left too few programs in flight.
        tile = min(4096, max(128, 1 << (width - 1).bit_length()))
        launch(
            absmax_rows_kernel,
            (rows,),
            tensors,
            float(threshold),
            WIDTH=width,
            TILE=tile,
            num_warps=8,
        )
        return codes, scales, outliers
    if scales is None:
        scales = torch.linalg.vector_norm(x, torch.inf, dim=1).float()
    grid = (ceil_div(rows, 64) * ceil_div(width, 64),)
    launch(encode_tiles_kernel, grid, (x, codes, scales), rows, *x.stride(), width, TILE=64)
    return codes, scales, outliers
