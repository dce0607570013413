"""GGUF's blocks. Each of its types is a format of kbit's, with the same bits in other places."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.blocks import CHUNK
from kbit.formats.codebooks import E8M0
from kbit.formats.packing import pack, unpack
from kbit.formats.tensor import part_specs, parts_of


class _Field(NamedTuple):
    """Some bytes of a block, which hold `bits` bits of each of a run of a part's numbers.

    The bytes come in groups of `stride`. A group's lowest bits are of the next `stride` numbers,
    the bits above those of the numbers after them, and so on.
    """

    part: str
    start: int
    size: int
    bits: int = 8
    stride: int = 1
    shift: int = 0
    """The lowest of a number's bits that is here."""
    first: int = 0
    """The first of the block's numbers that is here."""
    place: int | None = None
    """If a byte has only one of this part's numbers, the bit at which that starts."""
    flip: int = 0

    @property
    def places(self) -> Sequence[int]:
        return range(0, 8, self.bits) if self.place is None else [self.place]

    def views(self, blocks: Tensor, numbers: Tensor) -> Iterator[tuple[Tensor, int, Tensor]]:
        """For each place in a byte: the bytes, the place, and the numbers that belong there."""
        stored = blocks[:, self.start : self.start + self.size].unflatten(1, (-1, self.stride))
        own = numbers[:, self.first : self.first + self.size * len(self.places)]
        own = own.unflatten(1, (-1, len(self.places), self.stride))
        return ((stored, place, own[:, :, index]) for index, place in enumerate(self.places))


class BlockType(NamedTuple):
    values: int
    nbytes: int
    fields: Sequence[_Field]


def _half(part: str, start: int) -> _Field:
    """A float16, as its two bytes."""
    return _Field(part, start, 2)


def _nibbles(start: int, size: int = 16, stride: int = 16) -> _Field:
    return _Field("codes", start, size, 4, stride)


def _fifth_bits(start: int, size: int = 4, stride: int = 1) -> _Field:
    return _Field("codes", start, size, 1, stride, shift=4)


_SCALE, _OFFSET = _half("scales", 0), _half("zeros", 2)
_SIX_BIT_PAIRS = (
    _half("outer_scales", 0),
    _half("outer_zeros", 2),
    _Field("scales", 4, 4, 6, place=0),
    _Field("scales", 4, 4, 2, shift=4, first=4, place=6),
    _Field("scales", 12, 4, 4, first=4, place=0),
    _Field("zeros", 8, 4, 6, place=0),
    _Field("zeros", 8, 4, 2, shift=4, first=4, place=6),
    _Field("zeros", 12, 4, 4, first=4, place=4),
)
_Q2_K = (
    _Field("scales", 0, 16, 4, place=0),
    _Field("zeros", 0, 16, 4, place=4),
    _Field("codes", 16, 64, 2, 32),
    _half("outer_scales", 80),
    _half("outer_zeros", 82),
)
_Q3_K = (
    _Field("codes", 0, 32, 1, 32, shift=2),
    _Field("codes", 32, 64, 2, 32),
    _Field("scales", 96, 8, 4, 8),
    _Field("scales", 104, 4, 2, 4, shift=4),
    _half("outer_scales", 108),
)
_Q6_K = (
    _nibbles(0, 128, 64),
    _Field("codes", 128, 64, 2, 32, shift=4),
    _Field("scales", 192, 16, flip=128),  # in two's complement
    _half("outer_scales", 208),
)
_IQ4_XS = (
    _half("outer_scales", 0),
    _Field("scales", 2, 2, 2, shift=4),
    _Field("scales", 4, 4, 4),
    _nibbles(8, 128),
)
FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
TYPES = {
    "q4_0": BlockType(32, 18, (_SCALE, _nibbles(2))),
    "q4_1": BlockType(32, 20, (_SCALE, _OFFSET, _nibbles(4))),
    "q5_0": BlockType(32, 22, (_SCALE, _fifth_bits(2), _nibbles(6))),
    "q5_1": BlockType(32, 24, (_SCALE, _OFFSET, _fifth_bits(4), _nibbles(8))),
    "q8_0": BlockType(32, 34, (_SCALE, _Field("codes", 2, 32, stride=32))),
    "q2_k": BlockType(256, 84, _Q2_K),
    "q3_k": BlockType(256, 110, _Q3_K),
    "q4_k": BlockType(256, 144, (*_SIX_BIT_PAIRS, _nibbles(16, 128, 32))),
    "q5_k": BlockType(256, 176, (*_SIX_BIT_PAIRS, _fifth_bits(16, 32, 32), _nibbles(48, 128, 32))),
    "q6_k": BlockType(256, 210, _Q6_K),
    "iq4_nl": BlockType(32, 18, (_SCALE, _nibbles(2))),
    "iq4_xs": BlockType(256, 136, _IQ4_XS),
    "mxfp4": BlockType(32, 17, (_Field("scales", 0, 1), _nibbles(1))),
}


class _Part(NamedTuple):
    """What each block holds of one of a `QuantizedTensor`'s parts."""

    name: str
    fields: Sequence[_Field]
    numbers: int
    bits: int

    def by_block(self, tensor: QuantizedTensor) -> Tensor:
        part: Tensor = getattr(tensor, self.name)
        return part.view(torch.uint8).view(-1, self.numbers * self.bits // 8)


def _parts(kind: BlockType) -> Iterator[_Part]:
    for name in dict.fromkeys(field.part for field in kind.fields):
        own = [field for field in kind.fields if field.part == name]
        numbers = max(field.first + field.size * len(field.places) for field in own)
        yield _Part(name, own, numbers, max(field.shift + field.bits for field in own))


def empty(name: str, shape: Sequence[int], device: torch.device) -> QuantizedTensor:
    """A tensor of this type with its tables, whose blocks are still to be filled."""
    format = Format(name)
    parts = {
        part: torch.empty(length, dtype=dtype, device=device)
        for part, (dtype, length) in part_specs(format, shape).items()
    }
    tables = {"codebook": format.codebook}
    if name == "mxfp4":
        tables |= {"scale_codebook": E8M0, "outer_scales": (1.0,), "scale_offset": (0.0,)}
    for part in tables.keys() & parts.keys():
        parts[part].copy_(torch.tensor(tables[part], dtype=torch.float32, device="cpu"))
    return QuantizedTensor(format, torch.Size(shape), torch.float32, **parts)


def from_blocks(data: Tensor, name: str, shape: Sequence[int]) -> QuantizedTensor:
    """The tensor whose blocks are the bytes `data`. It shares no memory with them."""
    kind, tensor = TYPES[name], empty(name, shape, data.device)
    if shape[-1] % kind.values or data.numel() != math.prod(shape) // kind.values * kind.nbytes:
        raise ValueError(f"{data.numel()} bytes are not {name} of shape {tuple(shape)}")
    for part, blocks, packed in _pieces(data, tensor):
        numbers = blocks.new_zeros(len(blocks), part.numbers)
        for field in part.fields:
            for stored, place, own in field.views(blocks, numbers):
                own |= _moved(stored, place, field.shift, field)
        packed.view(-1).copy_(pack(numbers.view(-1), part.bits))
    halves = (part for part in parts_of(tensor) if part.dtype == torch.float16)
    has_nan = name == "mxfp4" and tensor.scales.max() == len(E8M0) - 1
    if has_nan or not all(part.isfinite().all() for part in halves):
        raise ValueError("a scale is a NaN or an infinity")
    return tensor


def to_blocks(tensor: QuantizedTensor) -> Tensor:
    """The bytes of each row. The tensor is one that `gguf_fitting.fitted` gave."""
    kind = TYPES[tensor.format.name]
    *rows, width = tensor.shape
    data = tensor.codes.new_zeros(*rows, width // kind.values * kind.nbytes)
    for part, blocks, packed in _pieces(data, tensor):
        numbers = unpack(packed.view(-1), part.bits, len(blocks) * part.numbers)
        for field in part.fields:
            for stored, place, own in field.views(blocks, numbers.view(len(blocks), -1)):
                stored |= _moved(own, field.shift, place, field)
    return data


def _pieces(data: Tensor, tensor: QuantizedTensor) -> Iterator[tuple[_Part, Tensor, Tensor]]:
    """Each part of a few blocks at a time: views of the blocks' bytes, and of the part's."""
    kind = TYPES[tensor.format.name]
    for part in _parts(kind):
        step = CHUNK // 4 // part.numbers  # packing makes an int64 of each number
        runs = data.view(-1, kind.nbytes).split(step), part.by_block(tensor).split(step)
        yield from ((part, blocks, packed) for blocks, packed in zip(*runs, strict=True))


def _moved(source: Tensor, old: int, new: int, field: _Field) -> Tensor:
    """The field's bits, from bit `old` of each byte to bit `new`."""
    if field.bits == 8:
        return source ^ field.flip if field.flip else source
    if old != new:
        source = source >> old - new if old > new else source << new - old
    return source & (1 << field.bits) - 1 << new
