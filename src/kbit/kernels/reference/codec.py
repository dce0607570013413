"""Quantize and dequantize."""

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.blocks import CHUNK, as_blocks, chunks
from kbit.formats.levels import Levels
from kbit.formats.packing import pack, packed_size, unpack
from kbit.formats.tensor import assemble, block_length, block_scales, block_zeros, spec_of
from kbit.kernels.interface import BOOST, DequantizeKernel


def quantize(
    values: Tensor, levels: Levels, block_size: int, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    all_codes, all_scales = [], []
    for start in range(0, len(values), CHUNK):
        blocks = as_blocks(values[start : start + CHUNK].float(), block_size)
        if scales is None:
            scale = blocks.abs().amax(1)
        else:
            scale = scales[start // block_size :][: len(blocks)]
        if levels.bits == 8:
            scaled = blocks / scale.masked_fill(scale == 0, torch.inf)[:, None]
        else:  # bitsandbytes multiplies, and the bytes are to be the same
            scaled = times_inverse(blocks, scale)
        # A NaN is above no boundary. Its block's scale is what keeps it visible.
        position = levels.nearest(scaled).masked_fill(scaled.isnan(), 0)
        all_codes.append(pack(levels.codes[position.view(-1)].to(torch.uint8), levels.bits))
        all_scales.append(scale)
    size = packed_size(len(values), levels.bits)
    all_codes[-1] = all_codes[-1][: size - sum(map(len, all_codes[:-1]))]
    return torch.cat(all_codes), torch.cat(all_scales)


def times_inverse(rows: Tensor, scales: Tensor, top: int = 1) -> Tensor:
    """Each row times `top` over its scale, or times zero where that is zero."""
    boost = torch.ones_like(scales).masked_fill(scales.abs() < 1 / BOOST, BOOST)
    inverse = (scales * boost).reciprocal().masked_fill(scales == 0, 0) * top
    return rows * boost[:, None] * inverse[:, None]


def plan_dequantize(weight: QuantizedTensor, dtype: torch.dtype) -> DequantizeKernel:
    spec = spec_of(weight)
    return lambda parts: _dequantize(assemble(spec, parts, dtype), dtype)


def _dequantize(weight: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    parts, scales, all_zeros = weight.format._parts, block_scales(weight), block_zeros(weight)
    out, bits = weight.codes.new_empty(weight.shape, dtype=dtype), parts.codes.bits
    size = min(block_length(weight), out.numel())
    for some, own in chunks(out.numel(), size, CHUNK):
        target = out.view(-1)[some]
        packed = weight.codes[packed_size(some.start, bits) :][: packed_size(len(target), bits)]
        if weight.codebook is None:
            levels = packed.view(torch.int8).float()
        else:
            levels = weight.codebook.index_select(0, unpack(packed, bits, len(target)).int())
        zeros = None if all_zeros is None else all_zeros[own, None]
        blocks = parts.offset.apply(as_blocks(levels, size), scales[own, None], zeros)
        target.copy_(blocks.mul_(parts.codes.unit).view(-1)[: len(target)])
    return out
