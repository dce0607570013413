"""Store given scales in any format, and find the nearest codes under them."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor, codebooks
from kbit.formats.encoder import encoder_for
from kbit.formats.format import FORMATS, FOUR_BIT_NAMES, SCALES_PER_OUTER, unit_of
from kbit.formats.levels import levels_of
from kbit.formats.packing import ceil_div, pack
from kbit.formats.scales import block_scales
from kbit.formats.tensor import block_length, part_specs
from kbit.kernels import dispatch
from kbit.kernels.reference.codec import CHUNK, as_blocks
from kbit.ops.fitting import by_statistics, within_range
from kbit.ops.nesting import nest_scales

_E4M3_MAX, _E4M3_TINY = 448, 2**-6


def chunks(count: int, block_size: int) -> Iterator[tuple[slice, slice]]:
    """Runs of whole blocks that end on a byte, in values and in blocks. They bound temporaries."""
    step = ceil_div(4 * CHUNK, 8 * block_size) * 8
    for first in range(0, ceil_div(count, block_size), step):
        yield slice(first * block_size, (first + step) * block_size), slice(first, first + step)


def steps_of(tensor: QuantizedTensor) -> Tensor:
    """What each block's levels are multiplied by."""
    return block_scales(tensor) * unit_of(tensor.format)


def over(values: Tensor, steps: Tensor) -> Tensor:
    """The quotient, or zero where the step is."""
    return values / steps.masked_fill(steps == 0, math.inf)


def scaled_chunks(values: Tensor, like: QuantizedTensor) -> Iterator[Tensor]:
    """Flat pieces of `values` in units of `like`'s levels."""
    flat, steps = values.reshape(-1), steps_of(like)
    size = max(min(block_length(like), len(flat)), 1)
    for some, blocks in chunks(len(flat), size):
        scaled = over(as_blocks(flat[some].float(), size), steps[blocks, None]).nan_to_num_(0)
        if like.zeros is not None:
            scaled += like.zeros[blocks, None]
        yield scaled.view(-1)[: len(flat[some])]


def with_positions(like: QuantizedTensor, pieces: Iterator[Tensor]) -> QuantizedTensor:
    """`like` with the codes of the levels at these positions."""
    codes = levels_of(like.format, like.device).codes
    packed = [pack(codes[piece], like.format.bits) for piece in pieces]
    return dataclasses.replace(like, codes=torch.cat(packed)) if packed else like


def with_nearest_codes(values: Tensor, like: QuantizedTensor) -> QuantizedTensor:
    format = like.format
    if format.name in FOUR_BIT_NAMES and format.codebook and format.block_size:
        encoder = encoder_for(format.codebook, values.device)
        codes, _ = dispatch.quantize(values, encoder, format.block_size, block_scales(like))
        return dataclasses.replace(like, codes=codes)
    nearest = levels_of(format, like.device).nearest
    return with_positions(like, map(nearest, scaled_chunks(values, like)))


def quantize_to_table(values: Tensor, format: Format) -> QuantizedTensor:
    """Round to nearest in those of kbit's formats that training does not produce."""
    assert format.block_size
    levels, row = levels_of(format, values.device), FORMATS[format.name]
    size, flat = min(format.block_size, max(values.numel(), 1)), values.reshape(-1)
    if row.grid:
        how = by_statistics(values, row.grid, size, False)
        scales = within_range(how, values.dtype, margin=1 / 16).scales  # for a nested one's error
    else:
        scales = as_blocks(flat, size).abs().amax(1).float()
    assert scales is not None
    if row.scale_table:
        stored = _in_8_bit_floats(scales, row.scale_table)
    else:
        scales = scales if row.grid else scales / max(-levels.lowest, levels.highest)
        stored = nest_scales(scales, values.dtype)[0] if format.nested else [scales]
    specs = part_specs(format, values.shape)
    codes, table = flat.new_empty(specs["codes"][1], dtype=torch.uint8), format.codebook
    parts = codes, stored[0], scales.new_tensor(table), *stored[1:]
    named: Any = dict(zip(specs, parts, strict=True))
    return with_nearest_codes(values, QuantizedTensor(format, values.shape, values.dtype, **named))


def _in_8_bit_floats(magnitudes: Tensor, kind: str) -> list[Tensor]:
    """The scales of MXFP4 or NVFP4, as nested ones. Both have a code for NaN."""
    finite, shared = magnitudes.isfinite(), magnitudes.new_ones(())
    if kind == "e8m0":  # the exponent, less that of E2M1's largest value
        codes = ((magnitudes.view(torch.int32) >> 23) - 2).clamp_min(0).where(finite, 255)
        table = codebooks.E8M0
    else:
        if len(magnitudes):
            shared = magnitudes.where(finite, 0).max() / (6 * _E4M3_MAX)
        wanted = over(magnitudes / 6, shared).clamp(_E4M3_TINY, _E4M3_MAX)
        codes = wanted.to(torch.float8_e4m3fn).view(torch.uint8).where(finite, 127)
        table = codebooks.e4m3(math.nan)
    outer = shared.repeat(ceil_div(len(codes), SCALES_PER_OUTER))
    return [codes.to(torch.uint8), outer, outer.new_tensor(table), outer.new_zeros(1)]
