"""Look up rows of a quantized matrix, decoding only those."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from kbit.formats.format import Format, with_plain_scales
from kbit.formats.packing import codes_at
from kbit.formats.tensor import (
    TensorSpec,
    assemble,
    block_length,
    block_scales,
    block_zeros,
    in_order,
    part_specs,
)
from kbit.ops.codec import dequantize_directly
from kbit.ops.registry import implement

_ROWS_TRIED = 4096  # enough to show any rounding up of one row's parts


def _check(indices: Tensor, parts: list[Tensor]) -> None:
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices must be int32 or int64, not {indices.dtype}")
    if indices.device != parts[0].device:
        raise ValueError(
            f"the indices are on {indices.device}, but the weight is on {parts[0].device}"
        )


@functools.cache
def _row_lengths(format: Format, width: int) -> list[int] | None:
    """Of each part, with 0 for the codebook. None if rows share blocks or bytes."""
    one, many = (part_specs(format, (height, width)) for height in (1, _ROWS_TRIED))
    lengths = {name: length for name, (_, length) in one.items() if name != "codebook"}
    is_apart = all(0 < length * _ROWS_TRIED == many[name][1] for name, length in lengths.items())
    return [lengths.get(name, 0) for name in one] if is_apart else None


def _whole_rows(
    indices: Tensor, parts: list[Tensor], spec: TensorSpec, dtype: Any
) -> Tensor | None:
    """The usual case, in a fraction of the calls."""
    height, width = spec.shape
    if not (lengths := _row_lengths(spec.format, width)) or len(lengths) != len(parts):
        return None
    pairs, rows = [*zip(parts, lengths, strict=True)], indices.reshape(-1)
    if any(length and part.shape != (height * length,) for part, length in pairs):
        return None
    own = [p.view(height, n).index_select(0, rows).view(-1) if n else p for p, n in pairs]
    return dequantize_directly(own, *spec[:3], (*indices.shape, width), dtype)


def _embedding(indices: Tensor, parts: list[Tensor], *description: Any) -> Tensor:
    *fields, dtype = description
    _check(indices, parts)
    if (found := _whole_rows(indices, parts, TensorSpec(*fields), dtype)) is not None:
        return found
    weight = assemble(TensorSpec(*fields), parts, dtype)
    (height, width), format, rows = weight.shape, weight.format, indices.reshape(-1).long()
    shape = (*indices.shape, width)
    if not width:
        return parts[0].new_empty(shape, dtype=dtype)

    def positions(step: int) -> Tensor:
        return (rows[:, None] * width + torch.arange(0, width, step, device=rows.device)).view(-1)

    def scales_and_zeros(at: Tensor) -> list[Tensor]:
        blocks = at // block_length(weight)
        both = block_scales(weight, blocks), block_zeros(weight, blocks)
        return [each for each in both if each is not None]

    run = math.gcd(width, block_length(weight))  # values in a row that are sure to share a scale
    on_bytes = width * format.bits % 8 == 0
    if on_bytes:
        # The rows are a quantized tensor of their own, with blocks of `run`.
        codes = weight.codes.view(height, width * format.bits // 8).index_select(0, rows)
        scales, *zeros = scales_and_zeros(positions(run))
        table = [] if weight.codebook is None else [weight.codebook]
        spec = TensorSpec(with_plain_scales(format), format.block_size and run, False, shape)
        values = assemble(spec, [codes, scales, *table, *zeros], dtype).dequantize()
        return in_order(values, weight.columns)
    assert weight.codebook is not None
    at = positions(1)
    levels = weight.codebook[codes_at(weight.codes, format.bits, at)]
    scales, *zeros = scales_and_zeros(at)
    values = format._parts.offset.apply(levels, scales, zeros[0] if zeros else None)
    return in_order(values.view(shape).to(dtype), weight.columns)


def _embedding_for_tracing(indices: Tensor, parts: list[Tensor], *description: Any) -> Tensor:
    *_, shape, dtype = description
    _check(indices, parts)
    return indices.new_empty((*indices.shape, shape[1]), dtype=dtype)


embedding_on_parts = implement("embedding", _embedding, _embedding_for_tracing)
