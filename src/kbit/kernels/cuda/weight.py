"""The parameters and arguments of weight.cuh."""

import math
import struct
from collections.abc import Callable

import torch

from kbit.formats import Format, QuantizedTensor
from kbit.formats.scales import PackedScales, Scales, TiledScales
from kbit.kernels.interface import KERNEL_PARTS, KERNEL_TYPES, kind_of, packing_of, weight_args

_BLOCKS, _ROWS, _TILES = range(3)  # Span


def _span(width: int, format: Format) -> int:
    if isinstance(format._parts.scales, TiledScales):
        return _TILES
    return _ROWS if format.block_size in (None, width) and not format.nested else _BLOCKS


def can_read(width: int, format: Format) -> bool:
    """Packed scales are read for 128 columns at once."""
    step, size = (
        128 if isinstance(format._parts.scales, PackedScales) else 32,
        format.block_size or 0,
    )
    has_groups = _span(width, format) != _BLOCKS or (size >= 16 and size.bit_count() == 1)
    return has_groups and width % step == 0 and kind_of(format) != "other"


def has_offsets(format: Format) -> bool:
    """Zero points count too: the kernels turn them into offsets."""
    return format._parts.offset.numbers is not None


def by_row(width: int, format: Format) -> bool:
    return _span(width, format) == _ROWS and not has_offsets(format)


def group_size(width: int, format: Format, longest: int = 64) -> int:
    if by_row(width, format):
        return 128 if format.bits == 8 else 64
    return math.gcd(longest, width, format.block_size or 0)


def _in_runs(width: int, format: Format) -> bool:
    """Packed scales share bytes and an outer scale. Other short blocks at least share an index."""
    is_short = (format.block_size or width) <= 32 and _span(width, format) == _BLOCKS
    is_regular = width % 128 == 0 and not format.nested
    return isinstance(format._parts.scales, PackedScales) or (is_short and is_regular)


def table_bytes(format: Format) -> int:
    is_computed = format.codebook is None or format.bits in (5, 6)
    return 0 if is_computed else 128 * min(int(4**format.bits), 256)


def _encoding(name: str, numbers: Scales | None) -> dict[str, int]:
    kind = KERNEL_TYPES.index(numbers.dtype) if numbers and numbers.dtype in KERNEL_TYPES else 0
    keys = (f"{name}_{key}" for key in ("TYPE", "BITS", "LOWEST", "PER_OUTER"))
    return dict(zip(keys, (kind, *packing_of(numbers)), strict=True))


def defines(width: int, format: Format, dtype: torch.dtype, longest: int = 64) -> dict[str, int]:
    scales, offset, table = format._parts.scales, format._parts.offset, table_bytes(format) > 0
    # Other tables share one build.
    lowest = int((format.codebook or (-128,))[0]) if has_offsets(format) or not table else 0
    return {
        "BF16": int(dtype == torch.bfloat16),
        "BITS": format.bits,
        "TABLE": int(table),
        "LOWEST": lowest,
        "NESTED": int(format.nested),
        "GROUP": group_size(width, format, longest),
        "IN_RUNS": int(_in_runs(width, format)),
        "SPAN": _span(width, format),
        "BY_ROW": int(by_row(width, format)),
        "OFFSETS": int(has_offsets(format)),
        "OFFSET_SIGN": 0 if offset.is_zero_point else offset.sign,
        **_encoding("SCALE", scales),
        **_encoding("ZERO", offset.numbers),
    }


def linear_args(weight: QuantizedTensor, rows: int) -> tuple[Callable[..., bytes], bytes]:
    """`Args`, as a function that packs the addresses of x, bias, y and the parts; and the rest."""
    known = KERNEL_PARTS[:-1] if weight.outer_zeros is None else KERNEL_PARTS
    pack, sizes = weight_args(weight, 3, known)
    return pack, sizes + struct.pack("3q", rows, *weight.shape)
