"""Quantize and dequantize."""

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.encoder import Encoder
from kbit.formats.format import unit_of
from kbit.formats.packing import ceil_div, pack, packed_size, unpack
from kbit.formats.scales import block_scales
from kbit.formats.tensor import assemble, block_length, layout_of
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
    bits, size, scales = weight.format.bits, block_length(weight), block_scales(weight)
    out = weight.codes.new_empty(weight.shape, dtype=dtype)
    size = min(size, out.numel())
    step = ceil_div(CHUNK, 8 * size) * 8  # in blocks, and so many that they end on a byte
    for start in range(0, len(scales), step):
        target, own = out.view(-1)[start * size : (start + step) * size], slice(start, start + step)
        packed = weight.codes[packed_size(start * size, bits) :][: packed_size(len(target), bits)]
        if weight.codebook is None:
            values = packed.view(torch.int8).float()
        else:
            values = weight.codebook.index_select(
                0, unpack(packed, bits, len(target)).to(torch.int32)
            )
        blocks = as_blocks(values, size)
        if weight.zeros is not None:
            blocks -= weight.zeros[own, None]
        blocks.mul_(scales[own, None]).mul_(unit_of(weight.format))
        target.copy_(blocks.view(-1)[: len(target)])
    return out


def as_blocks(values: Tensor, block_size: int) -> Tensor:
    padding = -len(values) % block_size
    return (torch.nn.functional.pad(values, (0, padding)) if padding else values).view(
        -1, block_size
    )
