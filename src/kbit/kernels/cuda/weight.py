"""The parameters of weight.cuh."""

import torch

from kbit.formats import Format


def by_row(width: int, format: Format) -> bool:
    return format.block_size in (None, width) and not format.nested


def group_size(width: int, format: Format) -> int:
    if by_row(width, format):
        return 128 if format.bits == 8 else 64
    if format.block_size == 16:
        return 16
    return 64 if width % 64 == 0 and (format.block_size or 0) >= 64 else 32


def table_bytes(format: Format) -> int:
    return 0 if format.codebook is None else 128 * min(int(4**format.bits), 256)


def defines(width: int, format: Format, dtype: torch.dtype) -> dict[str, int]:
    return {
        "BF16": int(dtype == torch.bfloat16),
        "BITS": format.bits,
        "TABLE": int(format.codebook is not None),
        "NESTED": int(format.nested),
        "GROUP": group_size(width, format),
        "BY_ROW": int(by_row(width, format)),
    }
