"""How a block's scale and offset are stored. Each way is a value, with its parts and decoder."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kbit.formats import codebooks
from kbit.formats.blocks import ceil_div
from kbit.formats.codebooks import Codebook
from kbit.formats.packing import codes_at, packed_size, unpack

SCALES_PER_OUTER = 256  # two-level scales are themselves quantized, in blocks of this size
TILE = 128  # rows and columns

PartSpecs = dict[str, tuple[torch.dtype, int]]
"""The dtype and length of some of a `QuantizedTensor`'s parts."""


@dataclass(frozen=True, eq=False)
class Scales:
    """A number for each block, in the part `name`. Here it is a plain float."""

    dtype: torch.dtype
    signed: bool = True
    name: str = "scales"

    @property
    def bits_per_block(self) -> float:
        return 8 * self.dtype.itemsize

    def parts(self, blocks: int, shape: Sequence[int]) -> PartSpecs:
        return {self.name: (self.dtype, blocks)}

    def decode(self, tensor: Any, blocks: Tensor | None) -> Tensor:
        """In float32, for all blocks or for those at these flat indices."""
        stored: Tensor = getattr(tensor, self.name)
        return (stored if blocks is None else stored.index_select(0, blocks)).float()


@dataclass(frozen=True, eq=False)
class TwoLevelScales(Scales):
    """Each is the code of an entry of `table`, times an outer scale, plus the tensor's offset."""

    table: Codebook = ()

    @property
    def bits_per_block(self) -> float:
        return 8 + 32 / SCALES_PER_OUTER

    def parts(self, blocks: int, shape: Sequence[int]) -> PartSpecs:
        outer = ceil_div(blocks, SCALES_PER_OUTER)
        floats = {"outer_scales": outer, "scale_codebook": len(self.table), "scale_offset": 1}
        codes = super().parts(blocks, shape)
        return codes | {name: (torch.float32, n) for name, n in floats.items()}

    def decode(self, tensor: Any, blocks: Tensor | None) -> Tensor:
        """The product is rounded before the sum; a kernel must not fuse the two."""
        if blocks is None:
            blocks = torch.arange(len(tensor.scales), device=tensor.device)
        inner = tensor.scale_codebook[tensor.scales.index_select(0, blocks).int()]
        scales: Tensor = inner * tensor.outer_scales[blocks // SCALES_PER_OUTER]
        return scales.add_(tensor.scale_offset)


@dataclass(frozen=True, eq=False)
class PackedScales(Scales):
    """Each is a whole number from `lowest` on, packed as codes are.

    With `per_outer`, so many of them share a float16 factor, in the part `outer_<name>`.
    """

    bits: int = 8
    lowest: int = 0
    per_outer: int = 0

    @property
    def bits_per_block(self) -> float:
        return self.bits + (16 / self.per_outer if self.per_outer else 0)

    def parts(self, blocks: int, shape: Sequence[int]) -> PartSpecs:
        specs = {self.name: (torch.uint8, packed_size(blocks, self.bits))}
        if self.per_outer:
            specs[f"outer_{self.name}"] = torch.float16, ceil_div(blocks, self.per_outer)
        return specs

    def decode(self, tensor: Any, blocks: Tensor | None) -> Tensor:
        stored = getattr(tensor, self.name)
        if blocks is None:
            count = ceil_div(tensor.numel(), tensor.format.block_size)
            blocks, codes = (
                torch.arange(count, device=tensor.device),
                unpack(stored, self.bits, count),
            )
        else:
            codes = codes_at(stored, self.bits, blocks)
        numbers = codes.float().add_(self.lowest)
        if self.per_outer:
            numbers *= getattr(tensor, f"outer_{self.name}")[blocks // self.per_outer]
        return numbers


@dataclass(frozen=True, eq=False)
class TiledScales(Scales):
    """One for each square tile of a matrix. Tiles at its edges may be short.

    A block is then a run of values that never crosses a tile's edge.
    """

    @property
    def bits_per_block(self) -> float:
        return super().bits_per_block / TILE

    def parts(self, blocks: int, shape: Sequence[int]) -> PartSpecs:
        sides = math.prod(shape[:-1]), math.prod(shape[-1:])
        return super().parts(math.prod(ceil_div(side, TILE) for side in sides), shape)

    def decode(self, tensor: Any, blocks: Tensor | None) -> Tensor:
        return super().decode(tensor, tiles_of(tensor.shape, blocks, tensor.device))


def tiles_of(shape: Sequence[int], blocks: Tensor | None, device: torch.device) -> Tensor:
    """The tile that each block lies in."""
    width = max(math.prod(shape[-1:]), 1)
    run = math.gcd(width, TILE)
    if blocks is None:
        blocks = torch.arange(math.prod(shape) // run, device=device)
    rows, columns = blocks // (width // run), blocks % (width // run) * run
    return rows // TILE * ceil_div(width, TILE) + columns // TILE


FLOAT32, FLOAT16, BFLOAT16 = map(Scales, (torch.float32, torch.float16, torch.bfloat16))
TILED = TiledScales(torch.float32)
DOUBLE_QUANTIZED = TwoLevelScales(torch.uint8, table=codebooks.dynamic())
E8M0 = TwoLevelScales(torch.uint8, signed=False, table=codebooks.E8M0)
E4M3 = TwoLevelScales(torch.uint8, signed=False, table=codebooks.E4M3)
E4M3_ALIGNED = replace(E4M3)
"""Stored as `E4M3`, and chosen so that tensors can later share their outer scale without loss."""


class Offset(NamedTuple):
    """What a block has beside its scale, in the part `zeros`."""

    numbers: Scales | None
    is_zero_point: bool = False
    """A zero point is taken from a level before scaling. An offset is added after it."""
    sign: int = 1
    """The factor from the stored numbers."""

    def apply(self, levels: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """The values, from levels that it may overwrite, their scales and their decoded `zeros`."""
        if zeros is None:
            return levels.mul_(scales)
        if self.is_zero_point:
            return levels.sub_(zeros).mul_(scales)
        return levels.mul_(scales).add_(zeros)


NO_OFFSET = Offset(None)
ZERO_POINT = Offset(Scales(torch.float32, name="zeros"), is_zero_point=True)
OFFSET32, OFFSET16 = (Offset(Scales(each, name="zeros")) for each in (torch.float32, torch.float16))
