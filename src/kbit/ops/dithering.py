"""Round to a quantized tensor's levels at random, so that changes below a step are not lost."""

import dataclasses

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.format import INT8_MAX, unit_of
from kbit.formats.packing import pack
from kbit.formats.scales import block_scales
from kbit.formats.tensor import block_length
from kbit.kernels.reference.codec import as_blocks


def round_stochastically(
    values: Tensor, like: QuantizedTensor, generator: torch.Generator
) -> QuantizedTensor:
    """`like` with new codes, whose expected value is `values` wherever its scales reach."""
    scales = block_scales(like)[:, None] * unit_of(like.format)
    scaled = (as_blocks(values.reshape(-1).float(), block_length(like)) / scales).nan_to_num(0)
    if like.zeros is not None:
        scaled += like.zeros[:, None]
    if like.codebook is None:
        codes = torch.arange(-INT8_MAX - (like.format.name != "int8"), INT8_MAX + 1)
        levels, codes = codes.to(scaled), codes.to(like.device, torch.int8).view(torch.uint8)
    else:
        levels, codes = like.codebook.sort()
        if like.format.name == "ternary":
            levels, codes = levels[1:], codes[1:]
    below = torch.bucketize(scaled, levels[1:-1], out_int32=True)
    share = (scaled - levels[below]) / levels.diff()[below]
    draws = torch.rand(share.shape, generator=generator, device=generator.device)
    chosen = codes.to(torch.uint8)[below + (draws.to(like.device) < share)].view(-1)
    return dataclasses.replace(like, codes=pack(chosen[: like.numel()], like.format.bits))
