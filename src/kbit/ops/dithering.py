"""Round to a quantized tensor's levels at random, so that changes below a step are not lost."""

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.levels import levels_of
from kbit.ops.encoding import scaled_chunks, with_positions


def round_stochastically(
    values: Tensor, like: QuantizedTensor, generator: torch.Generator
) -> QuantizedTensor:
    """`like` with new codes, whose expected value is `values` wherever its scales reach."""
    levels = levels_of(like.format, like.device).values

    def position(scaled: Tensor) -> Tensor:
        below = torch.bucketize(scaled, levels[1:-1], out_int32=True)
        share = (scaled - levels[below]) / levels.diff()[below]
        draws = torch.rand(share.shape, generator=generator, device=generator.device)
        return below + (draws.to(like.device) < share)

    return with_positions(like, map(position, scaled_chunks(values, like)))
