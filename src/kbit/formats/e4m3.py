"""Rounding to the 8-bit float E4M3, in float32 arithmetic, since Apple's GPUs lack its dtype."""

import torch
from torch import Tensor

LARGEST = 448.0
SMALLEST_NORMAL = 2.0**-6


def nearest(x: Tensor) -> Tensor:
    """For float32 values of at most `LARGEST`. Ties go to even."""
    powers = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    steps = powers.clamp_min(SMALLEST_NORMAL) / 8
    return (x / steps).round() * steps


def codes_of(sizes: Tensor) -> Tensor:
    """The bytes of the `nearest` to values that are not negative."""
    sizes = nearest(sizes)
    normal = (sizes.view(torch.int32) >> 20) - (127 - 7 << 3)
    return normal.where(sizes >= SMALLEST_NORMAL, (sizes * 2**9).int()).to(torch.uint8)
