"""Tile choice and launch for linear.cu."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.packing import ceil_div
from kbit.kernels.cuda.launcher import launcher, shared_memory_limit
from kbit.kernels.interface import LinearKernel, linear_args

# On an H100, dequantizing for a dense matmul catches up at about this many rows.
MAX_ROWS = 128
_MAX_TILES = 7  # with 4 batches, more sums than this spill from registers


class Tiling(NamedTuple):
    """The parameters of the same names in linear.cu."""

    tiles: int
    batches: int
    warps: int
    depth: int


def group_size(width: int, block_size: int | None) -> int:
    if block_size is None:
        return 128
    return 64 if width % 64 == 0 and block_size >= 64 else 32


def shared_bytes(tiling: Tiling, width: int, block_size: int | None) -> int:
    """The table, the rings and the scales, as linear.cu lays them out. int8 needs only rings."""
    slots = tiling.warps * tiling.depth
    if block_size is None:
        return slots * 2048
    scale_stride = ceil_div(width, 128) * (128 // group_size(width, block_size)) + 1
    return 32768 + slots * 1024 + 16 * tiling.tiles * scale_stride * 4


def choose_tiling(
    rows: int, shape: Sequence[int], block_size: int | None, processors: int, shared_limit: int
) -> Tiling | None:
    """Share the weight evenly among as few waves of thread blocks as possible."""
    height, width = shape
    slices = ceil_div(rows, 32)
    batches = ceil_div(rows, 8 * slices)
    # The best of a sweep on an H100, for widths from 576 to 28672. Deeper rings were slower.
    warps, depth = {1: (16, 2), 2: (8, 3)}.get(batches, (8, 4))
    depth = 2 if block_size is None else depth  # int8 slots are twice the size
    work = ceil_div(height, 16) * slices
    for most in range(_MAX_TILES, 0, -1):
        waves = ceil_div(work, processors * most)
        tiling = Tiling(ceil_div(work, processors * waves), batches, warps, depth)
        if shared_bytes(tiling, width, block_size) <= shared_limit:
            return tiling
    return None


def defines(tiling: Tiling, width: int, format: Format, dtype: torch.dtype) -> dict[str, int]:
    return {
        "BF16": int(dtype == torch.bfloat16),
        "BITS": format.bits,
        "NESTED": int(format.nested),
        "WIDTH": width,
        "GROUP": group_size(width, format.block_size),
        **{name.upper(): value for name, value in tiling._asdict().items()},
    }


def plan_linear(x: Tensor, weight: QuantizedTensor) -> LinearKernel | None:
    height, width = weight.shape
    rows, device, format = x.numel() // width, x.device.index, weight.format
    if x.dtype == torch.float32 or width % 32 or rows > MAX_ROWS:
        return None
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    limit = shared_memory_limit(device)
    tiling = choose_tiling(rows, weight.shape, format.block_size, processors, limit)
    if tiling is None:
        return None
    launch = launcher(
        "linear",
        defines(tiling, width, format, x.dtype),
        device,
        grid=(ceil_div(height, 16 * tiling.tiles), ceil_div(rows, 8 * tiling.batches)),
        threads=32 * tiling.warps,
        shared_bytes=shared_bytes(tiling, width, format.block_size),
    )
    pack, sizes = linear_args(weight, rows)
    out_shape = (*x.shape[:-1], height)
    address = Tensor.data_ptr

    def kernel(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        x_at, parts_at = address(x), [*map(address, parts)]
        if (x_at | parts_at[0]) % 16:  # a view into a larger buffer; the kernel reads 16 bytes
            return kernel(x.clone(), [parts[0].clone(), *parts[1:]], bias)
        y = x.new_empty(out_shape)
        launch(pack(x_at, 0 if bias is None else address(bias), address(y), *parts_at) + sizes)
        return y

    return kernel
