"""The parameters of weight.cuh."""

import math

import torch

from kbit.formats import Format


def by_row(width: int, format: Format) -> bool:
    return format.block_size in (None, width) and not format.nested


def group_size(width: int, format: Format, longest: int = 64) -> int:
    if by_row(width, format):
        return 128 if format.bits == 8 else 64
    return math.gcd(longest, width, format.block_size or 0)


def table_bytes(format: Format) -> int:
    return 0 if format.codebook is None else 128 * min(int(4**format.bits), 256)


def defines(width: int, format: Format, dtype: torch.dtype, longest: int = 64) -> dict[str, int]:
    return {
        "BF16": int(dtype == torch.bfloat16),
        "BITS": format.bits,
        "TABLE": int(format.codebook is not None),
        "NESTED": int(format.nested),
        "GROUP": group_size(width, format, longest),
        "BY_ROW": int(by_row(width, format)),
    }
