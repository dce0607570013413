"""How the Triton kernels read a weight.

They pass it on as `parts`: the pointers of `KERNEL_PARTS`, with None for those that it lacks.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.presets import INT8_MAX
from kbit.formats.scales import SCALES_PER_OUTER, TILE, TiledScales
from kbit.formats.tensor import block_length, part_names, part_specs
from kbit.kernels.interface import KERNEL_PARTS, packing_of

INT8_STEP = tl.constexpr(1 / INT8_MAX)
_SCALES_PER_OUTER, _TILE = tl.constexpr(SCALES_PER_OUTER), tl.constexpr(TILE)


@dataclass(frozen=True)
class Decoding:
    """What a kernel is compiled for, beyond the parts' dtypes. Triton would flatten a tuple."""

    bits: int
    block: int
    unit: float
    tiled_width: int
    """The matrix's, if its scales belong to tiles."""
    offset_sign: int
    """0 for zero points."""
    scale_bits: int
    scale_lowest: int
    scales_per_outer: int
    zero_bits: int
    zero_lowest: int
    zeros_per_outer: int


def decoding_of(weight: QuantizedTensor) -> Decoding:
    parts = weight.format._parts
    return Decoding(
        parts.codes.bits,
        block_length(weight),
        parts.codes.unit,
        math.prod(weight.shape[-1:]) if isinstance(parts.scales, TiledScales) else 0,
        0 if parts.offset.is_zero_point else parts.offset.sign,
        *packing_of(parts.scales),
        *packing_of(parts.offset.numbers),
    )


@triton.jit
def _load_bytes(stream: tl.tensor, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """If there is a `size`, bytes from it on are zero."""
    if size is None:
        loaded = tl.load(stream + index)
    else:
        loaded = tl.load(stream + index, index < size, other=0)
    return loaded


@triton.jit
def _code_within(loaded: tl.tuple, INDEX: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    END: tl.constexpr = (INDEX + 1) * BITS
    LAST: tl.constexpr = (END - 1) // 8
    window = loaded[LAST]
    if INDEX * BITS // 8 < LAST:
        window |= loaded[LAST - 1] << 8
    return window >> 8 * (LAST + 1) - END & (1 << BITS) - 1


@triton.jit
def _load_codes(
    codes: tl.tensor, run: tl.tensor, size: tl.tensor, BITS: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    BYTES: tl.constexpr = RUN * BITS // 8
    if 8 % BITS == 0:
        found = _load_bytes(codes, run * BYTES + tl.arange(0, BYTES), size).to(tl.int32)
        for halving in tl.static_range(3):
            if 4 >> halving >= BITS:
                found = tl.interleave(found >> (4 >> halving), found & (1 << (4 >> halving)) - 1)
    else:
        # Eight codes are whole bytes. With a tile for each of those, no code leaves its thread.
        first = run * BYTES + tl.arange(0, RUN // 8) * BITS
        loaded: tl.tuple = ()
        for byte in tl.static_range(BITS):
            loaded += (_load_bytes(codes, first + byte, size).to(tl.int32),)
        c: tl.tuple = ()
        for index in tl.static_range(8):
            c += (_code_within(loaded, index, BITS),)
        even = tl.interleave(tl.interleave(c[0], c[4]), tl.interleave(c[2], c[6]))
        odd = tl.interleave(tl.interleave(c[1], c[5]), tl.interleave(c[3], c[7]))
        found = tl.interleave(even, odd)
    return found


@triton.jit
def _load_numbers(
    stored: tl.tensor,
    outer: tl.tensor,
    block: tl.tensor,
    BITS: tl.constexpr,
    LOWEST: tl.constexpr,
    PER_OUTER: tl.constexpr,
) -> tl.tensor:
    """Floats, or with `BITS` what `PackedScales` describes."""
    if BITS == 0:
        numbers = tl.load(stored + block).to(tl.float32)
    else:
        bit = block * BITS
        both = tl.load(stored + (bit >> 3)).to(tl.int32) << 8
        if 8 % BITS != 0:
            both |= tl.load(stored + (bit + BITS - 1 >> 3)).to(tl.int32)
        codes = both >> 16 - BITS - (bit & 7).to(tl.int32) & (1 << BITS) - 1
        numbers = (codes + LOWEST).to(tl.float32)
        if PER_OUTER != 0:
            numbers *= tl.load(outer + block // PER_OUTER).to(tl.float32)
    return numbers


@triton.jit
def _load_scales(parts: tl.tuple, block: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    if HOW.tiled_width != 0:
        IN_ROW: tl.constexpr = HOW.tiled_width // HOW.block
        ACROSS: tl.constexpr = (HOW.tiled_width + _TILE - 1) // _TILE
        block = block // (IN_ROW * _TILE) * ACROSS + block % IN_ROW // (_TILE // HOW.block)
    if parts[4] is None:
        scale = _load_numbers(
            parts[1], parts[3], block, HOW.scale_bits, HOW.scale_lowest, HOW.scales_per_outer
        )
    else:
        inner = tl.load(parts[4] + tl.load(parts[1] + block).to(tl.int32))
        scale = inner * tl.load(parts[3] + block // _SCALES_PER_OUTER) + tl.load(parts[5])
    return scale


@triton.jit
def _levels(
    codes: tl.tensor, codebook: tl.tensor, BITS: tl.constexpr, FOR_DOT: tl.constexpr
) -> tl.tensor:
    if codebook is None:
        levels = codes.to(tl.int8).to(tl.float32)
    elif BITS == 5 or BITS == 6:  # consecutive whole numbers
        levels = codes.to(tl.float32) + tl.load(codebook)
    elif FOR_DOT:  # in a loop with `tl.dot`, each load would become an asynchronous copy
        table, flat = tl.load(codebook + tl.arange(0, 1 << BITS)), tl.reshape(codes, (codes.numel,))
        levels = tl.reshape(tl.gather(table, flat, 0), codes.shape)
    else:
        levels = tl.load(codebook + codes)
    return levels


@triton.jit
def _along(numbers: tl.tensor, run: tl.tensor) -> tl.tensor:
    return tl.expand_dims(numbers, -1) if len(numbers.shape) < len(run.shape) else numbers


@triton.jit
def load_runs(
    parts: tl.tuple,
    run: tl.tensor,
    block: tl.tensor,
    size: tl.tensor,
    HOW: tl.constexpr,
    RUN: tl.constexpr,
    FOR_DOT: tl.constexpr,
) -> tl.tensor:
    """The float32 values of runs of `RUN`, along a last axis that has length 1 in `run`.

    `block` may lack that axis. The blocks must exist, and so must the codes unless their
    `size` in bytes is given.
    """
    codes = _load_codes(parts[0], run, size, HOW.bits, RUN)
    scale = _along(_load_scales(parts, block, HOW), run)
    values = _levels(codes, parts[2], HOW.bits, FOR_DOT)
    if parts[6] is None:
        values *= scale
    else:
        zero = _load_numbers(
            parts[6], parts[7], block, HOW.zero_bits, HOW.zero_lowest, HOW.zeros_per_outer
        )
        zero = _along(zero, run)
        if HOW.offset_sign == 0:
            values = (values - zero) * scale
        else:
            values = values * scale + zero * HOW.offset_sign
    if HOW.unit != 1:
        values *= HOW.unit
    return values


@triton.jit
def load_tile(
    parts: tl.tuple,
    rows: tl.tensor,
    start: tl.tensor,
    HOW: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    FOR_DOT: tl.constexpr,
) -> tl.tensor:
    """The values of int64 `rows`, from column `start` on. Past the end, the last run repeats."""
    RUN: tl.constexpr = 16 if HOW.block % 32 else 32  # columns that never cross a block
    within = tl.minimum(start // RUN + tl.arange(0, COLUMNS // RUN), WIDTH // RUN - 1)
    run = (rows * (WIDTH // RUN))[:, None] + within
    values = load_runs(parts, run[:, :, None], run // (HOW.block // RUN), None, HOW, RUN, FOR_DOT)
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


def part_dtypes(weight: QuantizedTensor) -> list[torch.dtype | None]:
    """Those of `KERNEL_PARTS`."""
    specs = part_specs(weight.format, ())
    return [specs[name][0] if name in specs else None for name in KERNEL_PARTS]
