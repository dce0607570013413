"""How the Triton kernels read a weight's parts."""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.presets import INT8_MAX
from kbit.formats.scales import SCALES_PER_OUTER
from kbit.formats.tensor import block_length, part_names
from kbit.kernels.interface import KERNEL_PARTS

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
    FOR_DOT: tl.constexpr,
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
        if FOR_DOT:  # in a loop with `tl.dot`, each load would become an asynchronous copy
            table, flat = (
                tl.load(codebook + tl.arange(0, 1 << BITS)),
                tl.reshape(codes, (codes.numel,)),
            )
            values = tl.reshape(tl.gather(table, flat, 0), codes.shape)
        else:
            values = tl.load(codebook + codes)
    if zeros is not None:
        values -= tl.load(zeros + block)
    values *= scale
    if UNIT != 1:
        values *= UNIT
    return values


@triton.jit
def load_tile(
    codes: tl.tensor,
    scales: tl.tensor,
    codebook: tl.tensor,
    outer_scales: tl.tensor,
    scale_codebook: tl.tensor,
    scale_offset: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    FOR_DOT: tl.constexpr,
) -> tl.tensor:
    """The values of int64 `rows`, from column `start` on. Past the end, the last run repeats."""
    RUN: tl.constexpr = 16 if BLOCK % 32 else 32  # columns that never cross a block
    UNITS: tl.constexpr = RUN // 2 if BITS == 3 else RUN * BITS // 8  # in a run
    within = tl.minimum(start // RUN + tl.arange(0, COLUMNS // RUN), WIDTH // RUN - 1)
    run = (rows * (WIDTH // RUN))[:, None] + within
    packed = load_units(codes, run[:, :, None] * UNITS + tl.arange(0, UNITS), None, BITS)
    block = run // (BLOCK // RUN)
    scale = load_scales(scales, outer_scales, scale_codebook, scale_offset, block)
    scale, block = scale[:, :, None], block[:, :, None]
    values = decode(packed, codebook, scale, zeros, block, BITS, UNIT, FOR_DOT)
    return tl.reshape(values, (rows.shape[0], COLUMNS))


def has_runs(weight: QuantizedTensor) -> bool:
    """Whether `load_tile` can read it."""
    return weight.shape[1] % 32 == block_length(weight) % 16 == 0


def spreader(weight: QuantizedTensor) -> Callable[[Sequence[Tensor]], Sequence[Tensor | None]]:
    """A function that puts each part at its place in `KERNEL_PARTS`."""
    names = part_names(weight.format)
    if names == KERNEL_PARTS[: len(names)]:
        return lambda parts: parts
    return lambda parts: [parts[names.index(n)] if n in names else None for n in KERNEL_PARTS]


def part_dtypes(weight: QuantizedTensor) -> list[torch.dtype]:
    """The dtypes of all of `KERNEL_PARTS`, whether or not the weight has those parts."""
    return [torch.uint8, weight.scales.dtype, *[torch.float32] * (len(KERNEL_PARTS) - 2)]
