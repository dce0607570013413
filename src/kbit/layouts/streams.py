"""Rows of codes as other libraries pack them: from the lowest bit of the first byte on.

Such a row, with its bytes reversed, is kbit's packing of its codes in reverse.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from kbit.formats.blocks import CHUNK, ceil_div
from kbit.formats.packing import pack, packed_size, unpack

SIGN = 0x80  # turns a biased byte into a signed one, and back


def unpack_rows(words: Tensor, bits: int, width: int) -> Tensor:
    """The first `width` fields of each row of integers, one uint8 each."""
    rows = _as_bytes(words)
    if bits == 4:
        pairs = rows.short()
        return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)[:, :width]
    rows = pad(rows, (0, -rows.shape[1] % bits))
    fields = unpack(rows.reshape(-1).flip(0), bits, rows.numel() * 8 // bits)
    return fields.flip(0).view(len(rows), -1)[:, :width]


def pack_rows(fields: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """Invert `unpack_rows`. Each row is filled with zeros to whole words of `dtype`."""
    size = ceil_div(fields.shape[1] * bits, 8 * dtype.itemsize) * dtype.itemsize
    whole = pad(fields, (0, -fields.shape[1] % 32))
    rows = pack(whole.reshape(-1).flip(0), bits).flip(0).view(len(fields), -1)
    return rows[:, :size].contiguous().view(dtype)


def codes_from(fields: Callable[[slice], Tensor], shape: tuple[int, int], bits: int) -> Tensor:
    """kbit's codes for a matrix, given the biased fields of a few of its rows at a time."""
    codes = torch.empty(packed_size(shape[0] * shape[1], bits), dtype=torch.uint8, device="cpu")
    for rows in _few_rows(*shape):
        own = fields(rows).reshape(-1)
        if bits == 4 and len(own) % 2 == 0:  # as `pack`, and far faster
            pairs = own.contiguous().view(torch.int16)
            packed = (pairs << 4 | pairs >> 8).to(torch.uint8)
        else:
            packed = own ^ SIGN if bits == 8 else pack(own, bits)
        codes[rows.start * shape[1] * bits // 8 :][: len(packed)] = packed
    return codes


def codes_from_words(words: Tensor, bits: int, width: int) -> Tensor:
    """`codes_from`, for fields that are packed along each row."""
    height = len(words)
    if bits != 4 or words.shape[1] * words.element_size() * 2 != width:
        return codes_from(lambda rows: unpack_rows(words[rows], bits, width), (height, width), bits)
    codes = torch.empty(height * width // 2, dtype=torch.uint8, device="cpu")
    for rows in _few_rows(height, width):
        codes.view(height, -1)[rows] = _swapped(_as_bytes(words[rows]))
    return codes


def words_from_codes(
    codes: Tensor, shape: tuple[int, int], bits: int, dtype: torch.dtype
) -> Tensor:
    """Invert `codes_from_words`."""
    height, width = shape
    if bits == 4 and width % (2 * dtype.itemsize) == 0:
        return _swapped(codes).view(height, -1).view(dtype)
    pieces = []
    for rows in _few_rows(height, width):
        count = (rows.stop - rows.start) * width
        own = codes[rows.start * width * bits // 8 :][: packed_size(count, bits)]
        fields = own ^ SIGN if bits == 8 else unpack(own, bits, count)
        pieces.append(pack_rows(fields.view(-1, width), bits, dtype))
    return torch.cat(pieces)


def _few_rows(height: int, width: int) -> list[slice]:
    """Each run starts on a byte and, if the fields are packed down the columns, on a word."""
    step = ceil_div(CHUNK, 32 * width) * 32
    return [slice(start, min(start + step, height)) for start in range(0, height, step)]


def _as_bytes(words: Tensor) -> Tensor:
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _swapped(pairs: Tensor) -> Tensor:
    return pairs << 4 | pairs >> 4
