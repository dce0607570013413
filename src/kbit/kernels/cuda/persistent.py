"""The tiles of persistent.cu."""

from collections.abc import Sequence

import torch

from kbit.formats import Format
from kbit.formats.blocks import ceil_div
from kbit.kernels.cuda import many_rows, weight
from kbit.kernels.cuda.driver import Device
from kbit.kernels.cuda.launcher import Kernel

_ROWS, _X_DEPTH, _STAGING_BYTES = 256, 4, 2**15


def choose(
    rows: int, shape: Sequence[int], format: Format, dtype: torch.dtype, device: Device
) -> Kernel | None:
    """None where it cannot run, or where many_rows.cu or a dense matmul is faster."""
    if not (many_rows.can_run(shape[1], format, device) and _ROWS < rows < 2**31) or shape[0] % 8:
        return None
    time = _estimate(rows, shape, device)
    if time > many_rows.best_time(rows, shape, device):
        return None
    if 1.1 * time > many_rows.dense_time(rows, shape, format):  # its long runs meet the power limit
        return None
    return _kernel(rows, shape, format, dtype, device)


def _tiles(rows: int, shape: Sequence[int]) -> int:
    return ceil_div(rows, _ROWS) * ceil_div(shape[0], 128)


def _estimate(rows: int, shape: Sequence[int], device: Device) -> float:
    """Microseconds, fitted on an H100."""
    whole, rest = divmod(_tiles(rows, shape), device.processors)
    rounds = whole + (0 if not rest else 0.7 if 2 * rest <= device.processors else 1)
    return 3.5 + rounds * (1 + ceil_div(shape[1], 256) * 2.5)


def _kernel(
    rows: int, shape: Sequence[int], format: Format, dtype: torch.dtype, device: Device
) -> Kernel:
    table = ceil_div(weight.table_bytes(format), 1024) * 1024
    code_depth = 2 if table else 4
    own = {"ROWS": _ROWS, "TILES": 2, "SHARES": 1, "BLOCKS": 1}
    own |= {"CODE_DEPTH": code_depth, "X_DEPTH": _X_DEPTH}
    tiles = _tiles(rows, shape)
    blocks = 2 * tiles if 2 * tiles <= device.processors else min(tiles, device.processors)
    rings = code_depth * (128 * 128 + 16) + _X_DEPTH * (_ROWS * 128 + 16)
    defines = weight.defines(shape[1], format, dtype) | own
    return Kernel("persistent", defines, (blocks, 1), 384, table + rings + _STAGING_BYTES)
