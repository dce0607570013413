"""The search tables with which kernels find a value's nearest code."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from kbit.formats.codebooks import Codebook

BUCKETS = 2**16


class Encoder(NamedTuple):
    """A value above exactly `i` of the ascending `boundaries` has the code `order[i]`.

    The last boundary is infinity.
    """

    bits: int
    codebook: Tensor
    boundaries: Tensor
    order: Tensor
    starts: Tensor
    """By a float's upper 16 bits, the fewest boundaries that it can be above."""
    steps: int
    """How many more it can be above."""
    buckets: Tensor
    """A `bucket_table`, which includes the first of those steps."""
    bucket_shift: int
    is_ascending: bool
    """Whether `order[i]` is `i`."""


@functools.lru_cache(maxsize=64)
def encoder_for(codebook: Codebook, device: torch.device) -> Encoder:
    """Search tables for `codebook`. They are shared, so clone what you hand out."""
    bits = (len(codebook) - 1).bit_length()
    values = torch.tensor(codebook, dtype=torch.float32, device="cpu")
    ascending, order = values.sort(stable=True)
    if bits < 8:  # as in bitsandbytes, which makes the bytes the same
        boundaries = (ascending[:-1] + ascending[1:]) / 2
    else:
        first_of_equals = ascending.diff(prepend=ascending.new_tensor([-torch.inf])) != 0
        order, boundaries = order[first_of_equals], _exact_boundaries(ascending[first_of_equals])
    boundaries = torch.cat([boundaries, boundaries.new_tensor([torch.inf])])
    starts, steps = _starts(boundaries)
    # codec.h takes this shift for granted.
    shift = 16 if bits == 8 and device.type == "cpu" else _widest_shift(boundaries)
    buckets, is_ascending = bucket_table(boundaries, shift), order.tolist() == [*range(len(order))]
    tables = values.to(device), boundaries.to(device), order.to(device, torch.int32)
    return Encoder(bits, *tables, starts.to(device), steps, buckets.to(device), shift, is_ascending)


def _exact_boundaries(ascending: Tensor) -> Tensor:
    """Midpoints rounded down, so that comparing a float with them is exact."""
    middles = (ascending[:-1].double() + ascending[1:]) / 2
    rounded = middles.float()
    below = rounded.nextafter(rounded.new_tensor(-torch.inf))
    return below.where(rounded > middles, rounded)


def _widest_shift(boundaries: Tensor) -> int:
    """That keeps boundaries in buckets of their own. Wide ones make a GPU read few cache lines."""
    bits = (boundaries + 0.0).view(torch.int32)
    return next((shift for shift in range(22, 16, -1) if (bits >> shift).diff().all()), 16)


def bucket_table(boundaries: Tensor, shift: int) -> Tensor:
    """Tells in one lookup how many boundaries a float is above, up to the first in its bucket.

    A bucket is the floats that share their bits above `shift`. With `key` a float's bits, inverted
    if it is negative, the count is the low byte of `(table[bits >> shift] + key) >> shift`: the sum
    carries into it at the boundary.
    """
    upper = torch.arange(BUCKETS, dtype=torch.int32, device="cpu") << shift
    lowest = upper.where(upper >= 0, upper + (2**shift - 1))
    values = lowest.view(torch.float32)
    counts = torch.bucketize(values, boundaries).masked_fill(values.isnan(), 0)
    boundary = (boundaries + 0.0).view(torch.int32)[counts]  # no negative zero
    last = boundary.where(boundary >> shift == upper >> shift, lowest ^ (2**shift - 1))
    return ((counts + 1 << shift) - (last ^ last >> 31) - 1).to(torch.int32)


def _starts(boundaries: Tensor) -> tuple[Tensor, int]:
    upper = torch.arange(BUCKETS, dtype=torch.int32, device="cpu") << 16
    ends = torch.stack([upper, upper | 0xFFFF]).view(torch.float32)
    ends[1] = ends[0].where(ends[0].isinf(), ends[1])
    above = torch.bucketize(ends, boundaries).masked_fill(ends.isnan(), 0)
    return above.amin(0).to(torch.uint8), int((above[0] - above[1]).abs().max())
