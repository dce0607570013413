"""Codes of 1 to 8 bits as one stream of bytes, most significant bit first."""

import math

import torch
from torch import Tensor

from kbit.formats.blocks import ceil_div


def packed_size(count: int, bits: int) -> int:
    """Bytes that `count` codes take."""
    return ceil_div(count * bits, 8)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack flat uint8 codes. Unused bits of the last byte are zero."""
    return _regroup(codes, bits, 8)[: packed_size(len(codes), bits)]


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of `packed`, one uint8 each."""
    return _regroup(packed, 8, bits)[:count]


def codes_at(packed: Tensor, bits: int, at: Tensor) -> Tensor:
    """The codes with these flat indices, as int64."""
    first, last = (packed.index_select(0, (at * bits + bit) // 8) for bit in (0, bits - 1))
    return ((first.long() << 8 | last) >> 16 - bits - at * bits % 8) & (1 << bits) - 1


def _regroup(fields: Tensor, width: int, new_width: int) -> Tensor:
    """Read a stream of `width`-bit fields as `new_width`-bit ones, through words that hold both."""
    word_bits = math.lcm(width, new_width)
    word_type = torch.uint8 if word_bits == 8 else torch.int64

    def shifts(step: int) -> Tensor:
        return torch.arange(word_bits - step, -1, -step, device=fields.device).to(word_type)

    per_word = word_bits // width
    padded = torch.nn.functional.pad(fields, (0, -len(fields) % per_word))
    words = (padded.view(-1, per_word).to(word_type) << shifts(width)).sum(1, True, dtype=word_type)
    return ((words >> shifts(new_width)) & ((1 << new_width) - 1)).to(torch.uint8).view(-1)
