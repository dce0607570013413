"""The tiles of many_rows.cu, and its tensor maps."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from kbit.formats import Format
from kbit.formats.blocks import ceil_div
from kbit.kernels.cuda import weight
from kbit.kernels.cuda.driver import Device
from kbit.kernels.cuda.launcher import Kernel
from kbit.kernels.cuda.tensor_maps import mapper

_MAX_ROWS = 2048  # beyond these, dequantizing is a small part of a dense matmul


class _Tiling(NamedTuple):
    """The parameters of the same names, and the microseconds for 256 columns of each share."""

    rows: int
    tiles: int
    shares: int
    time: float
    start: float = 0
    """More microseconds for each thread block of a cluster."""


# Times are fitted to a sweep of 16 shapes on an H100, which they predict within about 5%. With one
# tile and many rows, the L2 cache is the limit and they vary more, so those are a tenth higher.
_TILINGS = (
    _Tiling(16, 1, 2, 1.06),
    _Tiling(16, 1, 4, 1.79),
    _Tiling(16, 2, 2, 1.65),
    _Tiling(32, 1, 2, 1.07),
    _Tiling(32, 1, 4, 1.75, start=1.5),
    _Tiling(32, 2, 2, 1.71),
    _Tiling(64, 1, 2, 1.26),
    _Tiling(64, 2, 1, 1.18),
    _Tiling(96, 1, 2, 1.60),
    _Tiling(96, 2, 1, 1.40),
    _Tiling(128, 1, 2, 1.85),
    _Tiling(128, 2, 1, 1.59),
    _Tiling(192, 2, 1, 2.06),
    _Tiling(256, 2, 1, 2.50),
)


def can_run(width: int, format: Format, device: Device) -> bool:
    return device.architecture == 90 and width * format.bits % 128 == 0  # rows of whole 16 bytes


def best_time(rows: int, shape: Sequence[int], device: Device) -> float:
    return min(_estimates(rows, shape, device))[0]


def dense_time(rows: int, shape: Sequence[int], format: Format) -> float:
    """Of dequantizing for a dense matmul, on the scale of the tilings' times, which are NF4's."""
    time = 6 + shape[0] * shape[1] * (0.95e-6 + max(0.7e-6, rows * 2.6e-9))
    if rows <= 256 or (format.bits == 4 and weight.group_size(shape[1], format) == 64):
        return time
    return time / (1.05 if format.bits == 4 else 1.15)


def choose(
    rows: int, shape: Sequence[int], format: Format, dtype: torch.dtype, device: Device
) -> Kernel | None:
    """None where it cannot run, or where few_rows.cu or a dense matmul is faster."""
    values = shape[0] * shape[1]
    if not can_run(shape[1], format, device):
        return None
    few = 64 if values <= 2**20 else 16 if values < 48e6 else 8
    if format.bits != 4 and format.codebook is not None:  # these take longer to decode here
        few = max(few, 32)
    if weight.group_size(shape[1], format) <= 32:  # and so do short groups
        few = max(few, 16)
    if not few < rows <= _MAX_ROWS:
        return None
    time, tiling, split = min(_estimates(rows, shape, device))
    if time > dense_time(rows, shape, format):
        return None
    return _kernel(tiling, split, rows, shape, format, dtype, device)


def _estimates(
    rows: int, shape: Sequence[int], device: Device
) -> Iterator[tuple[float, _Tiling, int]]:
    for tiling in _TILINGS:
        chunks = ceil_div(shape[1], 256 * tiling.shares)
        tiles = ceil_div(shape[0], 64 * tiling.tiles) * ceil_div(rows, tiling.rows)
        for split in (1, 2, 4):
            # A cluster cannot straddle two groups of processors, so those of 4 leave some idle.
            at_once = device.processors * (0.75 if split == 4 else 1) // split
            ends = (
                3
                + tiling.start * split
                + tiling.rows * tiling.tiles / 250
                + (split > 1) * (1.3 + split * tiling.shares / 8)
            )
            if split <= chunks and at_once:
                each = ends + ceil_div(chunks, split) * tiling.time
                yield ceil_div(tiles, int(at_once)) * each, tiling, split


def _kernel(
    tiling: _Tiling,
    split: int,
    rows: int,
    shape: Sequence[int],
    format: Format,
    dtype: torch.dtype,
    device: Device,
) -> Kernel:
    groups, table = tiling.tiles * tiling.shares, ceil_div(weight.table_bytes(format), 1024) * 1024
    code_slot, x_slot = groups * 64 * 128, tiling.shares * tiling.rows * 128
    code_depth = 8 // groups + (format.bits > 4)
    x_depth = min(8, (device.shared_limit - 256 - table - code_depth * code_slot) // x_slot)
    sums = tiling.shares * tiling.rows * (64 * tiling.tiles + 4) * 4
    own = {"ROWS": tiling.rows, "TILES": tiling.tiles, "SHARES": tiling.shares, "SPLIT": split}
    own |= {"CODE_DEPTH": code_depth, "X_DEPTH": x_depth, "WEIGHTS": 1, "EARLY": 0}
    return Kernel(
        "many_rows",
        weight.defines(shape[1], format, dtype) | own,
        (ceil_div(shape[0], 64 * tiling.tiles) * split, ceil_div(rows, tiling.rows)),
        128 * groups + (128 if tiling.rows > 128 else 64),
        max(table + code_depth * code_slot + x_depth * x_slot, sums) + 16 * (code_depth + x_depth),
    )


def for_step(kernel: Kernel, heights: Sequence[int]) -> Kernel:
    """The kernel for their sum, made to take several weights that no kernel in flight writes."""
    tiles = sum(ceil_div(height, 64 * kernel.defines["TILES"]) for height in heights)
    defines = kernel.defines | {"WEIGHTS": len(heights), "EARLY": 1}
    return kernel._replace(defines=defines, grid=(tiles * kernel.defines["SPLIT"], kernel.grid[1]))


def mappers(
    kernel: Kernel, rows: int, shape: Sequence[int], device: int
) -> tuple[Callable[[int], bytes], Callable[[int], bytes]]:
    """For x and for a weight's codes, as warpgroups.cuh takes them."""
    (height, width), own = shape, kernel.defines
    x = mapper(device, (rows, 2 * width), (own["ROWS"], 128))
    return x, mapper(device, (height, width * own["BITS"] // 8), (64 * own["TILES"], 128))
