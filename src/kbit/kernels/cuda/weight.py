"""The parameters and arguments of weight.cuh."""

import math
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.scales import TILE, PackedScales, Scales, TiledScales
from kbit.formats.tensor import part_names
from kbit.kernels.interface import KERNEL_PARTS, KERNEL_TYPES, kind_of, packing_of, weight_args
from kbit.kernels.memory import address_of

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


def _run(width: int, format: Format) -> tuple[int, int]:
    """The columns whose scales are loaded together, and how many of them share one."""
    if by_row(width, format):  # they are not read, and so all widths share a build
        return 256, 256
    run = math.gcd(width, TILE if _span(width, format) == _TILES else 256)
    return run, math.gcd(run, format.block_size or 0)


def alignments(width: int, format: Format) -> list[int]:
    """What the address of each part must be a multiple of, for the kernels' widest loads."""
    (run, block), parts = _run(width, format), format._parts
    widest = {"codes": 16}
    for numbers in filter(None, (parts.scales, parts.offset.numbers)):
        bits = packing_of(numbers)[0] or 8 * numbers.dtype.itemsize
        widest[numbers.name] = max(math.gcd(run // block * bits, 128) // 8, 1)
    return [widest.get(name, 1) for name in part_names(format)]


def realigned(parts: Sequence[Tensor], alignments: Sequence[int]) -> list[Tensor]:
    """A view into a larger buffer may start anywhere."""
    pairs = zip(parts, alignments, strict=True)
    return [part.clone() if address_of(part) % size else part for part, size in pairs]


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
        **dict(zip(("RUN", "BLOCK"), _run(width, format), strict=True)),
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
