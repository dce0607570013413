"""How the Triton kernels read a weight's parts."""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.presets import INT8_MAX
from kbit.formats.scales import SCALES_PER_OUTER
from kbit.formats.tensor import PART_NAMES, part_names

INT8_STEP = tl.constexpr(1 / INT8_MAX)
_SCALES_PER_OUTER = tl.constexpr(SCALES_PER_OUTER)


@triton.jit
def load_scales(
    scales: tl.tensor,
    outer_scales: tl.tensor,
    scale_codebook: tl.tensor,
    scale_offset: tl.tensor,
    block: tl.tensor,
) -> tl.tensor:
    """The float32 scales of the given blocks, which must exist."""
    scale = tl.load(scales + block)
    if outer_scales is not None:
        outer = tl.load(outer_scales + block // _SCALES_PER_OUTER)
        scale = tl.load(scale_codebook + scale.to(tl.int32)) * outer + tl.load(scale_offset)
    return scale


@triton.jit
def load_units(codes: tl.tensor, unit: tl.tensor, size: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """A unit is a byte, or two 3-bit codes. If there is a `size`, bytes from it on are zero."""
    if BITS == 3:
        first, last = unit * 6 >> 3, unit * 6 + 5 >> 3
        both = _load_bytes(codes, first, size).to(tl.int32) << 8 | _load_bytes(codes, last, size)
        packed = both >> 10 - (unit * 6 & 7).to(tl.int32) & 63
    else:
        packed = _load_bytes(codes, unit, size)
    return packed


@triton.jit
def _load_bytes(codes: tl.tensor, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    if size is None:
        loaded = tl.load(codes + index)
    else:
        loaded = tl.load(codes + index, index < size, other=0)
    return loaded


@triton.jit
def decode(
    packed: tl.tensor,
    codebook: tl.tensor,
    scale: tl.tensor,
    zeros: tl.tensor,
    block: tl.tensor,
    BITS: tl.constexpr,
    UNIT: tl.constexpr,
) -> tl.tensor:
    """The values of a tile of units. The last axis grows by the codes in a unit."""
    if codebook is None:
        values = packed.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        codes = packed.to(tl.int32)
        if BITS == 3:
            codes = tl.interleave(codes >> 3, codes & 7)
        else:
            for halving in tl.static_range(3):
                if 4 >> halving >= BITS:
                    codes = tl.interleave(
                        codes >> (4 >> halving), codes & (1 << (4 >> halving)) - 1
                    )
        values = tl.load(codebook + codes)
    if zeros is not None:
        values -= tl.load(zeros + block)
    values *= scale
    if UNIT != 1:
        values *= UNIT
    return values


def spreader(weight: QuantizedTensor) -> Callable[[Sequence[Tensor]], Sequence[Tensor | None]]:
    """A function that puts each part at its place in `PART_NAMES`."""
    names = part_names(weight.format)
    if names == PART_NAMES[: len(names)]:
        return lambda parts: parts
    return lambda parts: [parts[names.index(n)] if n in names else None for n in PART_NAMES]


def part_dtypes(weight: QuantizedTensor) -> list[torch.dtype]:
    """The dtypes of all of `PART_NAMES`, whether or not the weight has those parts."""
    return [torch.uint8, weight.scales.dtype, *[torch.float32] * (len(PART_NAMES) - 2)]
