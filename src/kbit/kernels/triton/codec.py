"""Quantize and dequantize. Each program takes one flat tile of whole blocks."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.blocks import ceil_div
from kbit.formats.levels import Levels
from kbit.formats.packing import packed_size
from kbit.kernels.interface import BOOST, DequantizeKernel
from kbit.kernels.triton.decoding import decoding_of, load_runs, part_dtypes, spreader
from kbit.kernels.triton.launcher import INTERPRETED, launch, planned

_BOOST = tl.constexpr(BOOST)
_HAS_FMA = tl.constexpr(not INTERPRETED)  # the interpreter rounds twice
# The best of a sweep on an H100. Lone warps need no barriers to find a block's largest value.
_QUANTIZED_PER_WARP = 1024
_TILE = 2048  # values that a program dequantizes


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """As integers, magnitudes keep their order and a NaN is the largest."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def largest_magnitudes(rows: tl.tensor) -> tl.tensor:
    return tl.max(magnitude_bits(rows), 1).to(tl.float32, bitcast=True)


@triton.jit
def times_inverse(x: tl.tensor, scale: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    boost = tl.where(tl.abs(scale) < 1 / _BOOST, _BOOST, 1.0)
    inverse = tl.div_rn(1.0, tl.where(scale == 0, float("inf"), scale * boost))
    return x * boost * (inverse * TOP)


@triton.jit
def _over(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.div_rn(x, tl.where(scale == 0, float("inf"), scale))


@triton.jit
def over_absmax(x: tl.tensor, absmax: tl.tensor) -> tl.tensor:
    """`x / absmax`, rounded as a division is, but with one division for the whole block.

    An estimate by the inverse is corrected by its remainder. A power of two first takes the divisor
    near 1, so that only quotients below 2^-100 can meet an underflow.
    """
    if not _HAS_FMA:
        return _over(x, absmax)
    exponent = tl.minimum(absmax.to(tl.int32, bitcast=True) & 0x7F800000, 0x7E800000)
    power = (0x7F000000 - exponent).to(tl.float32, bitcast=True)
    gives_zeros = (absmax == 0) | (absmax == float("inf"))
    x, divisor = x * tl.where(gives_zeros, 0.0, power), tl.where(gives_zeros, 1.0, absmax * power)
    inverse = tl.div_rn(1.0, divisor)
    estimate = x * inverse
    return tl.fma(tl.fma(-estimate, divisor, x), inverse, estimate)


@triton.jit
def count_in_bucket(
    x: tl.tensor, buckets: tl.tensor, SHIFT: tl.constexpr, SIGNED: tl.constexpr
) -> tl.tensor:
    """Its low byte is what a `bucket_table` says about `x`."""
    bits = x.to(tl.int32, bitcast=True)
    key = bits ^ bits >> 31 if SIGNED else bits
    return tl.load(buckets + (bits.to(tl.uint32) >> SHIFT)) + key >> SHIFT


@triton.jit
def nearest_codes(
    x: tl.tensor,
    boundaries: tl.tensor,
    order: tl.tensor,
    buckets: tl.tensor,
    STEPS: tl.constexpr,
    SHIFT: tl.constexpr,
) -> tl.tensor:
    code = count_in_bucket(x, buckets, SHIFT, True) & 255
    for _ in range(STEPS - 1):
        code += (x > tl.load(boundaries + code)).to(tl.int32)
    if order is not None:
        code = tl.load(order + code)
    return code


@triton.jit
def quantize_kernel(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    boundaries: tl.tensor,
    order: tl.tensor,
    buckets: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    FIND_SCALES: tl.constexpr,
    STEPS: tl.constexpr,
    SHIFT: tl.constexpr,
) -> None:
    BYTES: tl.constexpr = BLOCK * BITS // 8
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    index = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = tl.load(values + index, index < count, other=0).to(tl.float32)
    if FIND_SCALES:
        scale = largest_magnitudes(x)
        tl.store(scales + block, scale, block * BLOCK < count)
    else:
        scale = tl.load(scales + block, block * BLOCK < count, other=0)
    if BITS == 8 and FIND_SCALES:
        x = over_absmax(x, scale[:, None])
    elif BITS == 8:
        x = _over(x, scale[:, None])
    else:
        x = times_inverse(x, scale[:, None], 1)
    code = nearest_codes(x, boundaries, order, buckets, STEPS, SHIFT)
    if BITS == 4:
        high, low = tl.split(tl.reshape(code, (BLOCKS, BYTES, 2)))
        code = high << 4 | low
    byte = block[:, None] * BYTES + tl.arange(0, BYTES)[None, :]
    tl.store(codes + byte, code.to(tl.uint8), byte < size)


def quantize(
    values: Tensor, levels: Levels, block_size: int, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    count = values.numel()
    blocks = ceil_div(count, block_size)
    codes = values.new_empty(packed_size(count, levels.bits), dtype=torch.uint8)
    found = values.new_empty(blocks, dtype=torch.float32) if scales is None else scales
    order = None if levels.is_sorted else levels.codes
    per_program = ceil_div(_QUANTIZED_PER_WARP, block_size)
    launch(
        quantize_kernel,
        (ceil_div(blocks, per_program),),
        (values, codes, found, levels.boundaries, order, levels.buckets),
        count,
        codes.numel(),
        BITS=levels.bits,
        BLOCK=block_size,
        BLOCKS=per_program,
        FIND_SCALES=scales is None,
        STEPS=levels.steps,
        SHIFT=levels.bucket_shift,
        num_warps=ceil_div(block_size, _QUANTIZED_PER_WARP),
    )
    return codes, found


@triton.jit
def dequantize_kernel(
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    codebook: tl.tensor,
    outer_scales: tl.tensor,
    scale_codebook: tl.tensor,
    scale_offset: tl.tensor,
    zeros: tl.tensor,
    outer_zeros: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    HOW: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    parts = codes, scales, codebook, outer_scales, scale_codebook, scale_offset, zeros, outer_zeros
    # A run is the 8 values that one thread decodes and stores together.
    run = (tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS))[:, None]
    index = run * 8 + tl.arange(0, 8)[None, :]
    block = tl.minimum(run * 8 if HOW.block % 8 == 0 else index, count - 1) // HOW.block
    values = load_runs(parts, run, block, size, HOW, 8, FOR_DOT=False)
    tl.store(out + index, values.to(out.dtype.element_ty), index < count)


def plan_dequantize(weight: QuantizedTensor, dtype: torch.dtype) -> DequantizeKernel:
    shape, count, spread = weight.shape, weight.numel(), spreader(weight)
    run = planned(
        dequantize_kernel,
        (ceil_div(count, _TILE),),
        [dtype, *part_dtypes(weight)],
        count,
        len(weight.codes),
        HOW=decoding_of(weight),
        RUNS=_TILE // 8,
    )

    def kernel(parts: Sequence[Tensor]) -> Tensor:
        out = parts[0].new_empty(shape, dtype=dtype)
        run(out, *spread(parts))
        return out

    return kernel
