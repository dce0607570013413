"""Take rows out of a quantized matrix, and put matrices together. No value changes."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kbit.formats.format import Format, with_plain_scales
from kbit.formats.packing import pack, packed_size, unpack
from kbit.formats.presets import ACT_ORDER
from kbit.formats.scales import (
    DOUBLE_QUANTIZED,
    FLOAT32,
    SCALES_PER_OUTER,
    TILE,
    ZERO_POINT,
    PackedScales,
    TiledScales,
)
from kbit.formats.tensor import (
    QuantizedTensor,
    TensorSpec,
    assemble,
    block_length,
    block_scales,
    block_zeros,
    with_table,
)

_BY_BLOCK = "codes", "scales", "outer_scales", "zeros", "outer_zeros"


def rows_of(matrix: QuantizedTensor, begin: int, end: int) -> QuantizedTensor:
    """With float32 scales. Its codes are a view, unless they start or end within a byte."""
    format, width, size = matrix.format, matrix.shape[1], block_length(matrix)
    first, last, bits = begin * width, end * width, format.bits
    if first * bits % 8 == last * bits % 8 == 0:
        codes = matrix.codes[first * bits // 8 : last * bits // 8]
    else:
        around = matrix.codes[first // 8 * bits : packed_size(last, bits)]
        codes = pack(unpack(around, bits, first % 8 + last - first)[first % 8 :], bits)
    run = math.gcd(size, first, last)  # values that are sure to share a scale
    is_plain = format._parts.scales is FLOAT32 and (
        matrix.zeros is None or format._parts.offset is ZERO_POINT
    )
    if run == size and is_plain:
        scales, zeros = (
            None if part is None else part[first // size : last // size]
            for part in (matrix.scales, matrix.zeros)
        )
    else:
        blocks = torch.arange(first, last, run, device=matrix.device) // size
        scales, zeros = block_scales(matrix, blocks), block_zeros(matrix, blocks)
    parts = [
        each for each in (codes, scales, matrix.codebook, zeros, matrix.columns) if each is not None
    ]
    name = with_plain_scales(format)
    if matrix.columns is not None:  # a custom format takes no suffix
        name = (format.name.partition("-")[0] if name.startswith("custom") else name) + ACT_ORDER
    spec = TensorSpec(name, format.block_size and run, False, (end - begin, width))
    return assemble(spec, parts, matrix.dtype)


def is_whole(format: Format, shape: Sequence[int]) -> bool:
    """Whether a matrix ends with a block and with a byte, so that another can follow it."""
    count = math.prod(shape)
    ends_block = count % (format.block_size or 1) == 0
    return (
        ends_block or isinstance(format._parts.scales, TiledScales)
    ) and not count * format.bits % 8


def _owns_its_scales(format: Format, shape: Sequence[int]) -> bool:
    """Whether it also ends with a tile, an outer scale and a byte of scales, if it has such."""
    if isinstance(format._parts.scales, TiledScales):
        return shape[0] % TILE == 0
    blocks = math.prod(shape) // (format.block_size or 1)
    encodings = format._parts.scales, format._parts.offset.numbers
    packed = (each for each in encodings if isinstance(each, PackedScales))
    return all(blocks * each.bits % 8 == blocks % (each.per_outer or 1) == 0 for each in packed)


def split_rows(matrix: QuantizedTensor, count: int) -> list[QuantizedTensor] | None:
    """Views of equal height, or None if they would share blocks or bytes.

    Scales become float32 ones, if the pieces would have to share some of what stores them.
    """
    shape = torch.Size((matrix.shape[0] // count, matrix.shape[1]))
    if matrix.shape[0] % count or not shape.numel() or not is_whole(matrix.format, shape):
        return None
    if not _owns_its_scales(matrix.format, shape):
        return split_rows(_in_one_level(matrix), count)
    own: dict[str, Tensor] = {}
    if matrix.format.nested:
        if (outer := _regrouped(_outer_by_block(matrix).view(count, -1))) is None:
            return split_rows(_in_one_level(matrix), count)
        own["outer_scales"] = outer
    for name in _BY_BLOCK:
        if name not in own and (part := getattr(matrix, name)) is not None:
            own[name] = part.view(count, -1)
    return [
        dataclasses.replace(matrix, shape=shape, **{name: own[name][index] for name in own})  # type: ignore[arg-type]
        for index in range(count)
    ]


def join_rows(pieces: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Matrices of one format and shape, one below the other.

    Scales become float32 ones, unless the pieces agree on all that they must then share.
    """
    first = pieces[0]
    if any((each.format, each.shape) != (first.format, first.shape) for each in pieces):
        raise ValueError("they differ in format or shape")
    if not _agree(pieces, "codebook", "columns"):
        raise ValueError("their codebooks or their orders of columns differ")
    if len(first.shape) != 2 or not is_whole(first.format, first.shape):
        raise ValueError(f"shape {tuple(first.shape)} is no matrix of whole blocks")
    if not _owns_its_scales(first.format, first.shape):
        return join_rows([*map(_in_one_level, pieces)])
    own: dict[str, Tensor] = {}
    if first.format.nested:
        outer = _regrouped(torch.cat([*map(_outer_by_block, pieces)])[None])
        if outer is None or not _agree(pieces, "scale_codebook", "scale_offset"):
            return join_rows([*map(_in_one_level, pieces)])
        own["outer_scales"] = outer[0]
    for name in _BY_BLOCK:
        if name not in own and getattr(first, name) is not None:
            own[name] = torch.cat([getattr(each, name) for each in pieces])
    for name in "codebook", "scale_codebook", "scale_offset", "columns":
        if getattr(first, name) is not None:
            own[name] = getattr(first, name).clone()
    shape = torch.Size((len(pieces) * first.shape[0], first.shape[1]))
    return dataclasses.replace(first, shape=shape, **own)  # type: ignore[arg-type]


def _agree(pieces: Sequence[QuantizedTensor], *names: str) -> bool:
    pairs = ((getattr(pieces[0], n), getattr(each, n)) for each in pieces for n in names)
    return all(a is b or a.nan_to_num().equal(b.nan_to_num()) for a, b in pairs)


def _outer_by_block(matrix: QuantizedTensor) -> Tensor:
    assert matrix.outer_scales is not None
    return matrix.outer_scales.repeat_interleave(SCALES_PER_OUTER)[: len(matrix.scales)]


def _regrouped(by_block: Tensor) -> Tensor | None:
    """Outer scales that give each row's blocks the ones that they have, if there are such."""
    outer = by_block[:, ::SCALES_PER_OUTER].contiguous()
    spread = outer.repeat_interleave(SCALES_PER_OUTER, 1)[:, : by_block.shape[1]]
    return outer if spread.equal(by_block) else None


def _in_one_level(matrix: QuantizedTensor) -> QuantizedTensor:
    """Under its own name, where there is one: other libraries know no custom format."""
    plain, format = rows_of(matrix, 0, matrix.shape[0]), matrix.format
    if format._parts.scales is DOUBLE_QUANTIZED:
        plain = dataclasses.replace(plain, format=Format(format.name, format.block_size))
    elif isinstance(format._parts.scales, TiledScales):
        plain = dataclasses.replace(plain, format=Format("fp8", plain.format.block_size))
    return with_table(plain)
