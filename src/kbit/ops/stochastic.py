"""Stochastic rounding to a codebook."""

import dataclasses

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.scales import block_scales

_MIN_RANDOM = 1024
_GOLDEN = (5**0.5 - 1) / 2


def round_stochastically(values: Tensor, nearest: QuantizedTensor, rand: Tensor) -> QuantizedTensor:
    """`nearest`, an 8-bit tensor, with each code one of the two around its value, and unbiased."""
    if rand.numel() < _MIN_RANDOM or not rand.is_floating_point():
        raise ValueError(f"rand must have at least {_MIN_RANDOM} uniform floats")
    codebook, block_size, count = nearest.codebook, nearest.format.block_size, values.numel()
    if codebook is None or block_size is None or nearest.format.bits != 8:
        raise ValueError(f"stochastic rounding needs 8-bit blocks, not {nearest.format}")
    scales = block_scales(nearest).repeat_interleave(block_size)[:count]
    scaled = values.detach().reshape(-1).float() / scales.masked_fill(scales == 0, torch.inf)
    ascending, order = codebook.sort(stable=True)
    upper = torch.bucketize(scaled, ascending).clamp_(1, len(ascending) - 1)
    low, high = ascending[upper - 1], ascending[upper]
    goes_up = _uniform(rand.to(values.device), count) * (high - low) < scaled - low
    codes = order[upper - (~goes_up).long()].to(torch.uint8)
    return dataclasses.replace(
        nearest, codes=codes.where(scaled != high, order[upper].to(torch.uint8))
    )


def _uniform(rand: Tensor, count: int) -> Tensor:
    """`rand` repeated, with a new shift each time, or its own small bias would add up."""
    laps = torch.arange(-(-count // rand.numel()), device=rand.device, dtype=torch.float64)
    return (
        (rand.reshape(1, -1).float() + (laps * _GOLDEN).frac().float()[:, None])
        .frac()
        .view(-1)[:count]
    )
