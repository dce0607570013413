"""Change the scales of a tensor whose codes stay: each run of values is multiplied by a gain."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.blocks import as_blocks
from kbit.formats.levels import levels_for
from kbit.formats.scales import (
    DOUBLE_QUANTIZED,
    SCALES_PER_OUTER,
    PackedScales,
    TiledScales,
    TwoLevelScales,
)
from kbit.formats.tensor import block_length, block_scales
from kbit.methods.codes import over

_ITERATIONS = 4


def gain_run(tensor: QuantizedTensor) -> int | None:
    """How many values share a gain. None if the scales are too coarse, or tied to others."""
    scales, size = tensor.format._parts.scales, block_length(tensor)
    if isinstance(scales, TiledScales | TwoLevelScales) and scales is not DOUBLE_QUANTIZED:
        return None
    size *= scales.per_outer if isinstance(scales, PackedScales) else 1
    return min(size, tensor.numel()) or None


def run_sums(values: Tensor, run: int) -> Tensor:
    return as_blocks(values.reshape(-1), run).sum(1)


def with_gains(tensor: QuantizedTensor, gains: Tensor) -> QuantizedTensor:
    """The scales are rounded as they are stored."""
    parts, gains = tensor.format._parts, gains.nan_to_num(1).clamp(1 / 2, 2)
    if parts.scales is DOUBLE_QUANTIZED:
        assert tensor.outer_scales is not None
        assert tensor.scale_offset is not None
        outer = tensor.outer_scales.repeat_interleave(SCALES_PER_OUTER)[: len(gains)]
        wanted = over(block_scales(tensor) * gains - tensor.scale_offset, outer)
        levels = levels_for(DOUBLE_QUANTIZED.table, tensor.device)
        return dataclasses.replace(tensor, scales=levels.codes[levels.nearest(wanted)].byte())
    changed: dict[str, Any] = {}
    for numbers in parts.scales, None if parts.offset.is_zero_point else parts.offset.numbers:
        if numbers:
            name = f"outer_{numbers.name}" if isinstance(numbers, PackedScales) else numbers.name
            changed[name] = (gains * (stored := getattr(tensor, name))).to(stored.dtype)
    return dataclasses.replace(tensor, **changed)


def refitted(
    tensor: QuantizedTensor, aim: Tensor, weigh: Callable[[Tensor], Tensor], diagonal: Tensor
) -> QuantizedTensor:
    """With the gains that make `(error * weigh(error)).sum()` least, by conjugate gradients.

    `diagonal` is about that of the linear map `weigh`.
    """
    if not (run := gain_run(tensor)):
        return tensor
    values = tensor.dequantize(torch.float32)
    sizes = run_sums(values.square().mul_(diagonal), run)
    residual = run_sums(weigh(aim - values).mul_(values), run)
    gains, direction, before = torch.ones_like(sizes), torch.zeros_like(sizes), sizes.new_ones(())
    for _ in range(_ITERATIONS):
        size = (step := over(residual, sizes)) @ residual
        direction, before = step + over(size, before) * direction, size
        change = as_blocks(values.view(-1), run) * direction[:, None]
        change = weigh(change.view(-1)[: values.numel()].view(values.shape))
        response = run_sums(change.mul_(values), run)
        length = over(size, direction @ response)
        gains, residual = gains + length * direction, residual - length * response
    return with_gains(tensor, gains)
