"""How a block's scale and offset are stored. Each way is a value, with its parts and decoder."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kbit.formats import codebooks
from kbit.formats.blocks import ceil_div
from kbit.formats.codebooks import Codebook

SCALES_PER_OUTER = 256  # two-level scales are themselves quantized, in blocks of this size

PartSpecs = dict[str, tuple[torch.dtype, int]]
"""The dtype and length of some of a `QuantizedTensor`'s parts."""


@dataclass(frozen=True, eq=False)
class Scales:
    """Each is a plain number."""

    dtype: torch.dtype
    signed: bool = True

    def parts(self, blocks: int) -> PartSpecs:
        return {"scales": (self.dtype, blocks)}

    def decode(self, tensor: Any, blocks: Tensor | None) -> Tensor:
        scales: Tensor = tensor.scales if blocks is None else tensor.scales.index_select(0, blocks)
        return scales.float()


@dataclass(frozen=True, eq=False)
class TwoLevelScales(Scales):
    """Each is the code of an entry of `table`, times an outer scale, plus the tensor's offset."""

    table: Codebook = ()

    def parts(self, blocks: int) -> PartSpecs:
        outer = ceil_div(blocks, SCALES_PER_OUTER)
        floats = {"outer_scales": outer, "scale_codebook": len(self.table), "scale_offset": 1}
        return super().parts(blocks) | {name: (torch.float32, n) for name, n in floats.items()}

    def decode(self, tensor: Any, blocks: Tensor | None) -> Tensor:
        """The product is rounded before the sum; a kernel must not fuse the two."""
        if blocks is None:
            blocks = torch.arange(len(tensor.scales), device=tensor.device)
        inner = tensor.scale_codebook[tensor.scales.index_select(0, blocks).int()]
        scales: Tensor = inner * tensor.outer_scales[blocks // SCALES_PER_OUTER]
        return scales.add_(tensor.scale_offset)


FLOAT32 = Scales(torch.float32)
DOUBLE_QUANTIZED = TwoLevelScales(torch.uint8, table=codebooks.dynamic())
E8M0 = TwoLevelScales(torch.uint8, signed=False, table=codebooks.E8M0)
E4M3 = TwoLevelScales(torch.uint8, signed=False, table=codebooks.E4M3)


class Offset(NamedTuple):
    """What a block has beside its scale, in the part `zeros`."""

    dtype: torch.dtype | None
    decode: Callable[[Tensor, Tensor, Any], Tensor]
    """The values, from levels that it may overwrite, their scales and their `zeros`."""

    def parts(self, blocks: int) -> PartSpecs:
        return {"zeros": (self.dtype, blocks)} if self.dtype else {}


NO_OFFSET = Offset(None, lambda levels, scales, _: levels.mul_(scales))
ZERO_POINT = Offset(torch.float32, lambda levels, scales, zeros: levels.sub_(zeros).mul_(scales))
