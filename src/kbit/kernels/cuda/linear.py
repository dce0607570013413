"""Tile choice and launch for linear.cu."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.packing import ceil_div
from kbit.kernels.cuda.launcher import launcher, shared_memory_limit
from kbit.kernels.interface import LinearKernel, has_whole_runs, linear_args

# On an H100, dequantizing for a dense matmul catches up at about this many rows.
MAX_ROWS = 128
_MAX_TILES = 7  # with 4 batches, more sums than this spill from registers
_DEPTHS = {8: 2, 2: 4, 1: 4}  # for slots of other sizes than the sweep's


class Tiling(NamedTuple):
    """The parameters of the same names in linear.cu."""

    tiles: int
    batches: int
    warps: int
    depth: int


def _by_row(width: int, format: Format) -> bool:
    return format.block_size in (None, width) and not format.nested


def group_size(width: int, format: Format) -> int:
    if _by_row(width, format):
        return 128 if format.bits == 8 else 64
    if format.block_size == 16:
        return 16
    return 64 if width % 64 == 0 and (format.block_size or 0) >= 64 else 32


def shared_bytes(tiling: Tiling, width: int, format: Format) -> int:
    """The table, the rings and the scales, as linear.cu lays them out; or else the final sums."""
    table = 0 if format.codebook is None else 128 * min(4**format.bits, 256)
    rings = tiling.warps * tiling.depth * 256 * (4 if format.bits == 3 else format.bits)
    scale_stride = ceil_div(width, 128) * (128 // group_size(width, format)) + 1
    scales = 0 if _by_row(width, format) else 16 * tiling.tiles * scale_stride * 4
    return max(table + rings + scales, tiling.warps * 8 * (16 * tiling.tiles + 4) * 4)


def choose_tiling(
    rows: int, shape: Sequence[int], format: Format, processors: int, shared_limit: int
) -> Tiling | None:
    """Share the weight evenly among as few waves of thread blocks as possible."""
    height, width = shape
    slices = ceil_div(rows, 32)
    batches = ceil_div(rows, 8 * slices)
    # The best of a sweep on an H100, for widths from 576 to 28672. Deeper rings were slower.
    warps, depth = {1: (16, 2), 2: (8, 3)}.get(batches, (8, 4))
    depth = _DEPTHS.get(format.bits, depth)
    work = ceil_div(height, 16) * slices
    for most in range(_MAX_TILES, 0, -1):
        waves = ceil_div(work, processors * most)
        tiling = Tiling(ceil_div(work, processors * waves), batches, warps, depth)
        if shared_bytes(tiling, width, format) <= shared_limit:
            return tiling
    return None


def defines(tiling: Tiling, width: int, format: Format, dtype: torch.dtype) -> dict[str, int]:
    return {
        "BF16": int(dtype == torch.bfloat16),
        "BITS": format.bits,
        "TABLE": int(format.codebook is not None),
        "NESTED": int(format.nested),
        "WIDTH": width,
        "GROUP": group_size(width, format),
        "BY_ROW": int(_by_row(width, format)),
        **{name.upper(): value for name, value in tiling._asdict().items()},
    }


def plan_linear(x: Tensor, weight: QuantizedTensor) -> LinearKernel | None:
    height, width = weight.shape
    rows, device, format = x.numel() // width, x.device.index, weight.format
    if (
        x.dtype == torch.float32
        or rows > MAX_ROWS
        or weight.zeros is not None
        or not has_whole_runs(weight)
    ):
        return None
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    limit = shared_memory_limit(device)
    tiling = choose_tiling(rows, weight.shape, format, processors, limit)
    if tiling is None:
        return None
    launch = launcher(
        "linear",
        defines(tiling, width, format, x.dtype),
        device,
        grid=(ceil_div(height, 16 * tiling.tiles), ceil_div(rows, 8 * tiling.batches)),
        threads=32 * tiling.warps,
        shared_bytes=shared_bytes(tiling, width, format),
    )
    pack, sizes = linear_args(weight, rows)
    out_shape = (*x.shape[:-1], height)
    address = Tensor.data_ptr

    def kernel(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        x_at, parts_at = address(x), [*map(address, parts)]
        if (x_at | parts_at[0]) % 16:  # a view into a larger buffer; the kernel reads 16 bytes
            return kernel(x.clone(), [parts[0].clone(), *parts[1:]], bias)
        y = x.new_empty(*out_shape)
        launch(pack(x_at, 0 if bias is None else address(bias), address(y), *parts_at) + sizes)
        return y

    return kernel
