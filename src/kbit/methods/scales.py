"""Store scales in a format's encoding.

Double quantization follows bitsandbytes: subtract the mean and take the nearest codes. With scales
of very different sizes that gives negative, infinite or wildly wrong ones, so each step has a
safeguard. None of them changes how a file is decoded.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kbit.formats import e4m3
from kbit.formats.blocks import as_blocks, ceil_div
from kbit.formats.levels import levels_for
from kbit.formats.packing import pack
from kbit.formats.scales import (
    DOUBLE_QUANTIZED,
    E4M3,
    E4M3_ALIGNED,
    E8M0,
    SCALES_PER_OUTER,
    Offset,
    PackedScales,
    Scales,
    TiledScales,
    TwoLevelScales,
    tiles_of,
)
from kbit.formats.tensor import TensorSpec
from kbit.kernels import dispatch
from kbit.kernels.interface import NESTING_TOLERANCE
from kbit.methods.codes import over
from kbit.methods.ranges import extremes
from kbit.ops.codec import dequantize_parts

_FLOAT32_MAX = torch.finfo(torch.float32).max
_ROOM = 24  # for a tensor that is 16 times larger, and for a search to go three codes down


def store_scales(encoding: Scales, sizes: Tensor, top: float, dtype: torch.dtype) -> list[Tensor]:
    """The parts under which the level `top` decodes to about each block's size, in `dtype`."""
    if encoding is DOUBLE_QUANTIZED:
        return nest_scales(sizes / top, dtype)[0]
    if not isinstance(encoding, TwoLevelScales):
        return store_numbers(encoding, sizes / top)
    codes, shared = _FLOAT_ENCODERS[encoding](sizes, top)
    outer = shared.repeat(ceil_div(len(codes), SCALES_PER_OUTER))
    return [codes.to(torch.uint8), outer, outer.new_tensor(encoding.table), outer.new_zeros(1)]


def store_numbers(encoding: Scales, numbers: Tensor) -> list[Tensor]:
    """The parts that hold the nearest ones, as floats or packed."""
    if not isinstance(encoding, PackedScales):
        return [numbers.to(encoding.dtype)]
    lowest, highest, outer = encoding.lowest, encoding.lowest + 2**encoding.bits - 1, []
    if encoding.per_outer:
        sharers = as_blocks(numbers, encoding.per_outer)
        outer = [(extremes(sharers) / (lowest or highest)).half()]
        numbers = over(sharers, outer[0].float()[:, None]).view(-1)[: len(numbers)]
    codes = numbers.nan_to_num(0).round_().clamp_(lowest, highest).sub_(lowest)
    return [pack(codes.to(torch.uint8), encoding.bits), *outer]


def store_zeros(offset: Offset, zeros: Tensor | None) -> list[Tensor]:
    if offset.numbers is None or zeros is None:
        return []
    return store_numbers(offset.numbers, zeros if offset.sign > 0 else -zeros)


def by_tile(encoding: TiledScales, sizes: Tensor, shape: Sequence[int]) -> Tensor:
    """The largest of the blocks' sizes in each tile."""
    largest = sizes.new_zeros(encoding.parts(0, shape)["scales"][1])
    return largest.scatter_reduce_(0, tiles_of(shape, None, sizes.device), sizes, "amax")


def _as_e8m0(sizes: Tensor, top: float) -> tuple[Tensor, Tensor]:
    codes = ((sizes.view(torch.int32) >> 23) - int(math.log2(top))).clamp_min(0)
    return codes.where(sizes.isfinite(), 255), sizes.new_ones(())


def _as_e4m3(sizes: Tensor, top: float, aligned: bool = False) -> tuple[Tensor, Tensor]:
    """Under a power of two, and with room below, the codes can move to a larger one exactly."""
    finite = sizes.isfinite()
    largest, least = e4m3.LARGEST, e4m3.SMALLEST_NORMAL * (_ROOM if aligned else 1)
    shared = sizes.where(finite, 0).max() / (top * largest) if len(sizes) else sizes.new_ones(())
    shared = shared.log2().ceil().exp2() if aligned else shared
    wanted = over(sizes / top, shared).clamp(least, largest)
    return e4m3.codes_of(wanted).where(finite, 127), shared


# Each gives the codes, with its NaN for what is not finite, and a factor for the whole tensor.
_FLOAT_ENCODERS: dict[Scales, Callable[[Tensor, float], tuple[Tensor, Tensor]]] = {
    E8M0: _as_e8m0,
    E4M3: _as_e4m3,
    E4M3_ALIGNED: functools.partial(_as_e4m3, aligned=True),
}


def nest_scales(scales: Tensor, dtype: torch.dtype) -> tuple[list[Tensor], Tensor | None]:
    """The four parts that store `scales`, and the scales to encode again with, if any differ."""
    if not (scales.is_cuda and torch.cuda.is_current_stream_capturing()):
        parts, stored_well = _about_the_mean(scales, min(torch.finfo(dtype).max, _FLOAT32_MAX))
        if stored_well:
            return parts, None
        if not scales.isfinite().all():
            raise ValueError("nested scales cannot hold a NaN or an infinity; use plain scales")

    # A few huge scales can drag the mean far above all others.
    codes, *tables = encode_nested(scales, _mean(scales).minimum(4 * _geometric_mean(scales)))
    decoded = _decode(codes, *tables)
    # The table ascends, so the next code gives the next scale.
    too_small = (decoded < scales / 2) & (codes < 255)
    overflows = decoded.to(dtype).isinf() & (codes > 0)
    codes = codes + too_small.to(torch.uint8) - overflows.to(torch.uint8)
    decoded = _decode(codes, *tables)
    is_off = (decoded / scales - 1).abs() > NESTING_TOLERANCE
    return [codes, *tables], decoded.where(is_off, scales)


def encode_nested(scales: Tensor, offset: Tensor) -> list[Tensor]:
    levels = levels_for(DOUBLE_QUANTIZED.table, scales.device)
    codes, outer = dispatch.quantize(scales - offset, levels, SCALES_PER_OUTER)
    return [codes, outer, levels.codebook.clone(), offset]


def _decode(codes: Tensor, outer: Tensor, codebook: Tensor, offset: Tensor) -> Tensor:
    spec = TensorSpec("dynamic8", SCALES_PER_OUTER, False, codes.shape)
    decoded = dequantize_parts([codes, outer, codebook], *spec, torch.float32)
    return decoded.add_(offset)


def _about_the_mean(scales: Tensor, limit: float) -> tuple[list[Tensor], Tensor]:
    """As `Backend.nest` defines it."""
    if fused := dispatch.nest(scales, levels_for(DOUBLE_QUANTIZED.table, scales.device), limit):
        return fused
    parts = encode_nested(scales, _mean(scales))
    decoded = _decode(*parts)
    is_close = (decoded - scales).abs() <= NESTING_TOLERANCE * scales
    return parts, (is_close & (decoded <= limit)).all()


def _mean(scales: Tensor) -> Tensor:
    # A float64 sum does not overflow, and rounds to the same float32 on each device that has one.
    total = scales.sum(0, keepdim=True, dtype=torch.float32 if scales.is_mps else torch.float64)
    return total.div_(max(len(scales), 1)).float()


def _geometric_mean(scales: Tensor) -> Tensor:
    """Of those that are not zero. A float's bits are close to its logarithm, and sum exactly."""
    sample = scales[:: len(scales) >> 12 | 1]  # an odd step, so as to meet every column
    mean_bits = sample.view(torch.int32).sum() // sample.count_nonzero().clamp_min(1)
    return mean_bits.to(torch.int32).view(torch.float32)
