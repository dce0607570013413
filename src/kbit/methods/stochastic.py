"""Round to a quantized tensor's levels at random, so that changes below a step are not lost."""

import dataclasses

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.blocks import ceil_div
from kbit.formats.levels import levels_of
from kbit.formats.tensor import block_scales
from kbit.methods.codes import with_codes

_MIN_RANDOM = 1024
_GOLDEN = (5**0.5 - 1) / 2


def round_with_generator(
    values: Tensor, like: QuantizedTensor, generator: torch.Generator
) -> QuantizedTensor:
    """`like` with new codes, whose expected value is `values` wherever its scales reach."""
    levels = levels_of(like.format, like.device).values

    def round(scaled: Tensor, zeros: Tensor | None) -> Tensor:
        zero = 0 if zeros is None else zeros[:, None]
        below = torch.bucketize(scaled + zero, levels[1:-1], out_int32=True)
        share = (scaled + zero - levels[below]) / levels.diff()[below]
        draws = torch.rand(share.shape, generator=generator, device=generator.device)
        return levels[below + (draws.to(like.device) < share)] - zero

    return with_codes(values, like, round)


def round_with_uniforms(values: Tensor, nearest: QuantizedTensor, rand: Tensor) -> QuantizedTensor:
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
    laps = torch.arange(ceil_div(count, rand.numel()), device="cpu", dtype=torch.float64)
    shifts = (laps * _GOLDEN).frac().float().to(rand.device)
    shifted = rand.reshape(1, -1).float() + shifts[:, None]
    return shifted.frac().view(-1)[:count]
