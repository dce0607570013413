"""Look up rows of a quantized matrix, decoding only those."""

import math
from typing import Any

import torch
from torch import Tensor

from kbit.formats.scales import block_scales
from kbit.formats.tensor import Layout, assemble, int8_layout
from kbit.ops.registry import implement


def embedding_on_parts(
    indices: Tensor, layout: Layout, parts: list[Tensor], dtype: torch.dtype
) -> Tensor:
    rows: Tensor = torch.ops.kbit.embedding(indices, parts, *layout, dtype)
    return rows


def _check(indices: Tensor, parts: list[Tensor]) -> None:
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices must be int32 or int64, not {indices.dtype}")
    if indices.device != parts[0].device:
        raise ValueError(
            f"the indices are on {indices.device}, but the weight is on {parts[0].device}"
        )


def _embedding(indices: Tensor, parts: list[Tensor], *description: Any) -> Tensor:
    *fields, dtype = description
    weight = assemble(Layout(*fields), parts, dtype)
    _check(indices, parts)
    (height, width), format, rows = weight.shape, weight.format, indices.reshape(-1).long()
    shape = (*indices.shape, width)

    def positions(step: int) -> Tensor:
        return (rows[:, None] * width + torch.arange(0, width, step, device=rows.device)).view(-1)

    if format.block_size is None or weight.codebook is None:
        picked = [
            weight.codes.view(height, width).index_select(0, rows),
            block_scales(weight, rows),
        ]
        return assemble(int8_layout(shape), picked, dtype).dequantize()
    run = math.gcd(width, format.block_size)  # values in a row that are sure to share a scale
    if run >= 32:  # then the rows are a quantized tensor of their own, with blocks of `run`
        codes = weight.codes.view(height, width * format.bits // 8).index_select(0, rows)
        picked = [codes, block_scales(weight, positions(run) // format.block_size), weight.codebook]
        return assemble(Layout(format.name, run, False, shape), picked, dtype).dequantize()
    at = positions(1)
    packed = weight.codes.index_select(0, at * format.bits // 8)
    codes = packed >> (8 - format.bits - at * format.bits % 8) & (2**format.bits - 1)
    return (
        (weight.codebook[codes] * block_scales(weight, at // format.block_size))
        .view(shape)
        .to(dtype)
    )


def _fake_embedding(indices: Tensor, parts: list[Tensor], *description: Any) -> Tensor:
    *_, shape, dtype = description
    _check(indices, parts)
    return indices.new_empty((*indices.shape, shape[1]), dtype=dtype)


implement("embedding", _embedding, _fake_embedding)
