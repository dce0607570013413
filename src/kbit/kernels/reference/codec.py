"""Quantize and dequantize."""

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.encoder import Encoder
from kbit.formats.format import INT8_MAX
from kbit.formats.packing import pack, packed_size, unpack
from kbit.formats.scales import block_scales
from kbit.formats.tensor import assemble, int8_codes, layout_of
from kbit.kernels.interface import BOOST, DequantizeKernel

CHUNK = 2**20  # values at a time, to bound the temporaries; every block size divides it


def quantize(
    values: Tensor, encoder: Encoder, block_size: int, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    all_codes, all_scales = [], []
    for start in range(0, len(values), CHUNK):
        blocks = as_blocks(values[start : start + CHUNK].float(), block_size)
        if scales is None:
            scale = blocks.abs().amax(1)
        else:
            scale = scales[start // block_size :][: len(blocks)]
        if encoder.bits == 8:
            scaled = blocks / scale.masked_fill(scale == 0, torch.inf)[:, None]
        else:  # bitsandbytes multiplies, and the bytes are to be the same
            scaled = times_inverse(blocks, scale)
        # A NaN is above no boundary. Its block's scale is what keeps it visible.
        position = torch.bucketize(scaled, encoder.boundaries).masked_fill(scaled.isnan(), 0)
        all_codes.append(pack(encoder.order[position.view(-1)].to(torch.uint8), encoder.bits))
        all_scales.append(scale)
    size = packed_size(len(values), encoder.bits)
    all_codes[-1] = all_codes[-1][: size - sum(map(len, all_codes[:-1]))]
    return torch.cat(all_codes), torch.cat(all_scales)


def times_inverse(rows: Tensor, scales: Tensor, top: int = 1) -> Tensor:
    """Each row times `top` over its scale, or times zero where that is zero."""
    boost = torch.ones_like(scales).masked_fill(scales.abs() < 1 / BOOST, BOOST)
    inverse = (scales * boost).reciprocal().masked_fill(scales == 0, 0) * top
    return rows * boost[:, None] * inverse[:, None]


def plan_dequantize(weight: QuantizedTensor, dtype: torch.dtype) -> DequantizeKernel:
    layout = layout_of(weight)
    return lambda parts: _dequantize(assemble(layout, parts, dtype), dtype)


def _dequantize(weight: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    bits, block_size = weight.format.bits, weight.format.block_size
    scales = block_scales(weight)
    if block_size is None or weight.codebook is None:
        rows = int8_codes(weight).view(len(scales), -1)
        return (rows * scales[:, None]).mul_(1 / INT8_MAX).view(weight.shape).to(dtype)
    out = weight.codes.new_empty(weight.shape, dtype=dtype)
    for start in range(0, out.numel(), CHUNK):
        target = out.view(-1)[start : start + CHUNK]
        packed = weight.codes[packed_size(start, bits) :][: packed_size(len(target), bits)]
        codes = unpack(packed, bits, len(target)).to(torch.int32)
        blocks = as_blocks(weight.codebook.index_select(0, codes), block_size)
        blocks *= scales[start // block_size :][: len(blocks), None]
        target.copy_(blocks.view(-1)[: len(target)])
    return out


def as_blocks(values: Tensor, block_size: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, -len(values) % block_size)).view(-1, block_size)
