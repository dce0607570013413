"""Tiles and launches for int8_matmul.cu and outliers.cu."""

import functools
import struct
from collections.abc import Callable

import torch
from torch import Tensor

from kbit.formats.blocks import ceil_div
from kbit.kernels.cuda.driver import Device, properties
from kbit.kernels.cuda.launcher import Kernel, launcher
from kbit.kernels.cuda.tensor_maps import mapper
from kbit.kernels.interface import Scaling
from kbit.kernels.memory import address_of

_STEP = 32  # outlier columns are gathered and multiplied this many at a time
_MAX_LISTED = 2**16  # columns are listed in 16 bits
_NO_MAPS = bytes(2 * 128)
_pack_matmul = struct.Struct("4Q3i20x").pack
_pack_outliers = struct.Struct("8Q3i4x").pack

_Matmul = Callable[[Tensor, Tensor, Scaling], Tensor]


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
    address, sizes = address_of, (rows, height, width)

    def matmul(a: Tensor, b: Tensor, scaling: Scaling) -> Tensor:
        _, a_scales, b_scales, bias, x, outliers = scaling
        a_at, b_at, scales_at = address(a), address(b), address(a_scales)
        y, outlier_maps, count_at = a.new_empty(rows, height, dtype=dtype), _NO_MAPS, 0
        if x is not None and outliers is not None:
            # It has room for every column, but only the marked ones are ever touched.
            buffer = a.new_empty((2 * rows + height) * room + 4)
            lost_at = address(buffer)
            gathered_at = lost_at + 2 * rows * room
            count_at = gathered_at + height * room
            sources = address(outliers), address(x), a_at, b_at, scales_at
            gather()(_pack_outliers(*sources, lost_at, gathered_at, count_at, *sizes))
            outlier_maps = lost_map(lost_at) + gathered_map(gathered_at)
        maps = x_map(a_at) + weight_map(b_at) + y_map(address(y)) + outlier_maps
        bias_at = 0 if bias is None else address(bias)
        launch(maps + _pack_matmul(scales_at, address(b_scales), bias_at, count_at, *sizes))
        return y

    return matmul


def int8_matmul(a: Tensor, b: Tensor, scaling: Scaling | None) -> Tensor | None:
    rows, width = a.shape
    if scaling is None or (a.data_ptr() | b.data_ptr()) % 16:
        return None
    if scaling.outliers is not None and width > _MAX_LISTED:
        return None
    matmul = _plan(rows, b.shape[0], width, scaling.dtype, a.get_device())
    return matmul and matmul(a, b, scaling)
