"""Tiles and launches for int8_matmul.cu, and for the two kernels that prepare its input."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kbit.formats.blocks import ceil_div
from kbit.kernels.cuda.driver import Device, properties
from kbit.kernels.cuda.launcher import Kernel, allocator, launcher, zeroer
from kbit.kernels.cuda.tensor_maps import mapper
from kbit.kernels.interface import LlmInt8Kernel, Scaling
from kbit.kernels.memory import address_of

_STEP = 32  # outlier columns are gathered and multiplied this many at a time
_MAX_LISTED = 2**16  # columns are listed in 16 bits
_WIDEST_ROW = 2**15  # that int8_rows.cu keeps in registers
_NO_MAPS = bytes(2 * 128)
_pack_matmul = struct.Struct("4Q3i20x").pack
_pack_outliers = struct.Struct("8Q3i4x").pack
_pack_rows = struct.Struct("4Qf4x").pack


def choose(rows: int, height: int, dtype: torch.dtype, device: Device) -> Kernel:
    """From a sweep on an H100. Shorter tiles pay when tall ones would leave processors idle."""

    def waves(tile_rows: int) -> int:
        return ceil_div(ceil_div(rows, tile_rows) * ceil_div(height, 128), device.processors)

    tile_rows = 128 if 0.62 * waves(128) < waves(256) else 256
    blocks = 2 if waves(tile_rows) > 3 else 1  # sharing x pays once the L2 cache is the limit
    depth = 192 * 1024 // (128 * (128 + tile_rows))
    tiles = ceil_div(rows, tile_rows) * ceil_div(height, 128 * blocks)
    return Kernel(
        "int8_matmul",
        {"BF16": int(dtype == torch.bfloat16), "ROWS": tile_rows, "BLOCKS": blocks, "DEPTH": depth},
        (min(tiles, device.processors // blocks) * blocks, 1),
        384,
        (192 + 32) * 1024 + 8 * tile_rows + 16 * depth,
    )


def choose_gather(width: int, dtype: torch.dtype, device: Device) -> Kernel:
    defines = {"BF16": int(dtype == torch.bfloat16)}
    return Kernel("outliers", defines, (device.processors, 1), 1024, 128 + 2 * width)


def choose_quantizer(rows: int, width: int, dtype: torch.dtype) -> Kernel:
    defines = {"BF16": int(dtype == torch.bfloat16), "WIDTH": width}
    return Kernel("int8_rows", defines, (rows, 1), 256, 32)


class _Matmul(NamedTuple):
    run: Callable[..., None]
    """It takes addresses. For outliers, those of the marks, of x and of scratch memory."""
    scratch_bytes: int
    """There is room for every column to be an outlier, but only the marked ones are touched."""


@functools.lru_cache(maxsize=1024)
def _plan(rows: int, height: int, width: int, dtype: torch.dtype, device: int) -> _Matmul | None:
    found, room = properties(device), ceil_div(width, _STEP) * _STEP
    if found.architecture != 90 or dtype.itemsize != 2 or width % 16 or height % 8:
        return None
    if max(rows, height) * room // _STEP >= 2**31:
        return None
    chosen = choose(rows, height, dtype, found)
    launch, own = launcher(chosen, device), chosen.defines
    x_map = mapper(device, (rows, width), (own["ROWS"] // own["BLOCKS"], 128))
    weight_map = mapper(device, (height, width), (128, 128))
    y_map = mapper(device, (rows, height), (64, 64), 2)
    lost_map = mapper(device, (rows * room // _STEP, _STEP), (own["ROWS"], _STEP), 2)
    gathered_map = mapper(device, (height * room // _STEP, _STEP), (128, _STEP))
    gather = functools.cache(lambda: launcher(choose_gather(width, dtype, found), device))
    sizes = rows, height, width

    def run(
        y: int, a: int, b: int, a_scales: int, b_scales: int, bias: int, outliers: Sequence[int]
    ) -> None:
        outlier_maps, count = _NO_MAPS, 0
        if outliers:
            marked, x, lost = outliers
            gathered = lost + 2 * rows * room
            count = gathered + height * room
            gather()(_pack_outliers(marked, x, a, b, a_scales, lost, gathered, count, *sizes))
            outlier_maps = lost_map(lost) + gathered_map(gathered)
        maps = x_map(a) + weight_map(b) + y_map(y) + outlier_maps
        launch(maps + _pack_matmul(a_scales, b_scales, bias, count, *sizes))

    return _Matmul(run, (2 * rows + height) * room + 128)


def int8_matmul(a: Tensor, b: Tensor, scaling: Scaling | None) -> Tensor | None:
    (rows, width), height = a.shape, len(b)
    if scaling is None or (a.data_ptr() | b.data_ptr()) % 16:
        return None
    dtype, a_scales, b_scales, bias, x, marked = scaling
    if marked is not None and width > _MAX_LISTED:
        return None
    if not (matmul := _plan(rows, height, width, dtype, a.get_device())):
        return None
    y, outliers = a.new_empty(rows, height, dtype=dtype), list[Tensor]()
    if x is not None and marked is not None:
        outliers = [marked, x, a.new_empty(matmul.scratch_bytes)]
    operands = map(address_of, (y, a, b, a_scales, b_scales))
    matmul.run(*operands, 0 if bias is None else address_of(bias), [*map(address_of, outliers)])
    return y


def plan_llm_int8(x: Tensor, height: int, threshold: float) -> LlmInt8Kernel | None:
    """With few allocations and lookups, since the Python for each step alone outlasts it."""
    width, device = x.shape[-1], x.get_device()
    rows = x.numel() // width
    if width > _WIDEST_ROW or not (matmul := _plan(rows, height, width, x.dtype, device)):
        return None
    quantize, clear = launcher(choose_quantizer(rows, width, x.dtype), device), zeroer(device)
    run, room = matmul.run, matmul.scratch_bytes * bool(threshold)
    new_scratch = allocator((room + rows * (width + 4),), torch.uint8, device)
    new_output = allocator((*x.shape[:-1], height), x.dtype, device)
    new_marks = allocator((width,), torch.bool, device)
    limit = ctypes.c_float(threshold or math.nan).value  # nothing reaches a NaN

    def kernel(
        x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        x_at, codes_at = address_of(x), address_of(codes)
        if (x_at | codes_at) % 16:  # a view into a larger buffer; the kernels read 16 bytes
            return kernel(x.clone(), codes.clone(), scales, bias)
        y, scratch, marked = new_output(), new_scratch(), new_marks() if threshold else None
        start, marked_at = scratch.data_ptr(), 0 if marked is None else marked.data_ptr()
        a_at, a_scales_at = start + room, start + room + rows * width
        if marked_at:
            clear(marked_at, width)
        quantize(_pack_rows(x_at, a_at, a_scales_at, marked_at, limit))
        floats = a_scales_at, address_of(scales), 0 if bias is None else address_of(bias)
        run(y.data_ptr(), a_at, codes_at, *floats, (marked_at, x_at, start) if marked_at else ())
        return y, marked

    return kernel
