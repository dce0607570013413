"""The tiles of few_rows.cu."""

import itertools
from collections.abc import Sequence

import torch

from kbit.formats import Format
from kbit.formats.blocks import ceil_div
from kbit.kernels.cuda import weight
from kbit.kernels.cuda.driver import Device
from kbit.kernels.cuda.launcher import Kernel

# On an H100, dequantizing for a dense matmul catches up at about this many rows.
_MAX_ROWS = 128
_MAX_TILES = 7  # with 4 batches, more sums than this spill from registers
_EARLY_BYTES = 2**15
_MAX_IN_ONE_WAVE = 14
# Warps and depth, by batches: the best of a sweep on an H100, for widths from 576 to 28672.
_RINGS = {1: (16, 2), 2: (8, 3), 3: (8, 4), 4: (8, 4)}
_DEPTHS = {8: 2, 2: 3, 1: 4}  # for slots of other sizes than the sweep's


def _is_folded(group: int, batches: int, has_offsets: bool, device: Device) -> bool:
    """On an H100, folding wins from 16 sums that 128 columns would have to scale."""
    lacks_tf32 = has_offsets and device.architecture < 80
    return group < 32 or lacks_tf32 or 128 // group * batches * (1 + has_offsets) >= 16


def _shared_bytes(
    tiles: int, warps: int, depth: int, width: int, format: Format, group: int, is_folded: bool
) -> int:
    """The table, the rings, and the scales and offsets; or else the final sums."""
    rings = warps * depth * 256 * (4 if format.bits == 3 else format.bits)
    plane = 16 * tiles * (ceil_div(width, 128) | 1) * (128 // max(group, 32)) + 16
    planes = 1 + (group < 32 if is_folded else weight.has_offsets(format))
    scales = 0 if weight.by_row(width, format) else 4 * planes * plane
    return max(weight.table_bytes(format) + rings + scales, warps * 8 * (16 * tiles + 4) * 4)


def choose(
    rows: int,
    shape: Sequence[int],
    format: Format,
    dtype: torch.dtype,
    device: Device,
    times: int = 1,
) -> Kernel | None:
    """Share `times` such weights evenly among as few waves of thread blocks as possible."""
    if rows > _MAX_ROWS:
        return None
    height, width = shape
    slices = ceil_div(rows, 32)
    batches = ceil_div(rows, 8 * slices)
    longest = 128 if batches == 1 else 64  # long groups stage fewer scales, but take registers
    group, is_by_row = weight.group_size(width, format, longest), weight.by_row(width, format)
    folds = not is_by_row and _is_folded(group, batches, weight.has_offsets(format), device)
    # Folding leaves the registers for twice the warps.
    best, depth = _RINGS[1 if folds and (batches, format.bits) == (2, 4) else batches]
    depth = _DEPTHS.get(format.bits, depth) if device.architecture >= 80 else 1
    work, tallest = ceil_div(height, 16) * slices * times, _MAX_TILES
    if (batches, format.bits, times) == (1, 4, 1) and work <= _MAX_IN_ONE_WAVE * device.processors:
        tallest = _MAX_IN_ONE_WAVE  # a second wave would set up while the memory idles
    # Folded offsets take no room of their own, which may spare a wave.
    ways = sorted({folds, folds or weight.has_offsets(format)})
    # Fewer warps make room for the scales of a wide weight, where shared memory is small.
    tilings = itertools.product((best, best // 2, 4), range(tallest, 0, -1), ways)
    for warps, most, is_folded in tilings:
        tiles = ceil_div(work, device.processors * ceil_div(work, device.processors * most))
        shared_bytes = _shared_bytes(tiles, warps, depth, width, format, group, is_folded)
        if shared_bytes <= device.shared_limit:
            own = {
                "WIDTH": width,
                "TILES": tiles,
                "BATCHES": batches,
                "WARPS": warps,
                "DEPTH": depth,
                "WHOLE": int(height % (16 * tiles) == 0),
                "FOLDED": int(is_folded),
                "WEIGHTS": 1,
                "EARLY": 0,
                "GROUPED": 0,
            }
            grid = ceil_div(height, 16 * tiles), ceil_div(rows, 8 * batches)
            defines = weight.defines(width, format, dtype, longest) | own
            return Kernel("few_rows", defines, grid, 32 * warps, shared_bytes)
    return None


def for_pairs(
    pairs: int, shape: Sequence[int], format: Format, dtype: torch.dtype, device: Device
) -> Kernel | None:
    """For as many lone rows, each with an expert of this shape."""
    kernel = choose(1, shape, format, dtype, device, pairs) if pairs < 2**16 else None
    if kernel is None:
        return None
    return kernel._replace(defines=kernel.defines | {"GROUPED": 1}, grid=(kernel.grid[0], pairs))


def for_step(kernel: Kernel, heights: Sequence[int]) -> Kernel:
    """The kernel for their sum, made to take several weights that no kernel in flight writes."""
    tile_rows = 16 * kernel.defines["TILES"]
    blocks = sum(ceil_div(height, tile_rows) for height in heights)
    defines = kernel.defines | {"WEIGHTS": len(heights), "EARLY": _EARLY_BYTES}
    defines["WHOLE"] = int(blocks * tile_rows == sum(heights))
    return kernel._replace(defines=defines, grid=(blocks, kernel.grid[1]))
