"""`Levels`: a table's values in order, and the boundaries at which rounding goes to the next."""

import functools
import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from kbit.formats import Format
from kbit.formats.codebooks import Codebook
from kbit.formats.presets import INT8_MAX

BUCKETS = 2**16


class Levels(NamedTuple):
    """A value above exactly `i` of the `boundaries` becomes `values[i]`, whose code is `codes[i]`.

    The last boundary is infinity. The tensors are shared, so clone what you hand out.
    """

    codebook: Tensor
    values: Tensor
    codes: Tensor
    boundaries: Tensor
    starts: Tensor
    """By a float's upper 16 bits, the fewest boundaries that it can be above."""
    buckets: Tensor
    """A `bucket_table`, which includes the first of the `steps`."""
    steps: int
    """How many boundaries beyond its start a float can be above."""
    bucket_shift: int
    bits: int
    ascending: Codebook
    """`values`, on the host."""
    is_sorted: bool
    """Whether `codes[i]` is `i`."""
    whole: bool
    """Whether they are consecutive whole numbers."""

    def nearest(self, scaled: Tensor) -> Tensor:
        """Each value's position among the levels."""
        return torch.bucketize(scaled, self.boundaries[:-1], out_int32=True)

    def round(self, scaled: Tensor) -> Tensor:
        if self.whole:
            return scaled.round().clamp_(self.ascending[0], self.ascending[-1])
        return self.values[self.nearest(scaled)]


@functools.lru_cache(maxsize=64)
def levels_of(format: Format, device: torch.device) -> Levels:
    """Those that methods choose among. A tie goes to the even code, as in floating point."""
    codes = format._parts.codes
    if codes.table == ():
        raise ValueError(f"{format.name} needs its values: Format('custom', codebook=[...])")
    table = codes.table or (*range(INT8_MAX + 1), *range(-INT8_MAX - 1, 0))
    least = codes.grid.lowest if codes.grid else -math.inf if codes.table else -INT8_MAX
    return levels_for(table, device, "even", least)


@functools.lru_cache(maxsize=64)
def levels_for(
    table: Codebook,
    device: torch.device,
    ties: Literal["down", "even"] = "down",
    least: float = -math.inf,
) -> Levels:
    bits = (len(table) - 1).bit_length()
    codebook = torch.tensor(table, dtype=torch.float32, device="cpu")
    values, codes = codebook.sort(stable=True)
    if ties == "even" or bits == 8:  # bitsandbytes uses both of FP4's zeros, and so must `quantize`
        kept = (values.diff(prepend=values.new_tensor([-torch.inf])) != 0) & (values >= least)
        values, codes = values[kept], codes[kept]
    middles = (values[:-1] + values[1:]) / 2
    if ties == "even":
        middles = middles.where(codes[1:] % 2 == 1, middles.nextafter(values[:-1]))
    elif bits == 8:
        middles = _exact_boundaries(values)
    boundaries = torch.cat([middles, middles.new_tensor([torch.inf])])
    starts, steps = _starts(boundaries)
    # codec.h takes this shift for granted.
    shift = 16 if bits == 8 and device.type == "cpu" else _widest_shift(boundaries)
    tables = codebook, values, codes.int(), boundaries, starts, bucket_table(boundaries, shift)
    ascending, is_sorted = tuple(values.tolist()), codes.tolist() == [*range(len(codes))]
    whole = all(value == int(ascending[0]) + i for i, value in enumerate(ascending))
    facts = steps, shift, bits, ascending, is_sorted, whole
    return Levels._make([*(each.to(device) for each in tables), *facts])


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
