"""How the Triton kernels read a weight's parts."""

import torch
import triton
import triton.language as tl

from kbit.formats import QuantizedTensor
from kbit.formats.format import INT8_MAX, SCALES_PER_OUTER
from kbit.formats.tensor import PART_NAMES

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
def decode(
    packed: tl.tensor, codebook: tl.tensor, scale: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """The values of a tile of bytes. The last axis grows by the codes in a byte."""
    if codebook is None:
        values = packed.to(tl.int8, bitcast=True).to(tl.float32) * scale * INT8_STEP
    else:
        codes = packed.to(tl.int32)
        if BITS == 4:
            codes = tl.interleave(codes >> 4, codes & 15)
        values = tl.load(codebook + codes) * scale
    return values


def part_dtypes(weight: QuantizedTensor) -> list[torch.dtype]:
    """The dtypes of all of `PART_NAMES`, whether or not the weight has those parts."""
    return [torch.uint8, weight.scales.dtype, *[torch.float32] * (len(PART_NAMES) - 2)]
