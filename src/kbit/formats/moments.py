"""How an optimizer's running averages are stored in 8 bits: `table[code] * scale[block]`."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from kbit.formats import codebooks
from kbit.formats.blocks import ceil_div
from kbit.formats.codebooks import Codebook
from kbit.formats.levels import Levels, bucket_table, levels_for

MOMENT_BLOCK = 256
# A block whose extreme is below this is stored as zeros, since its inverse would overflow.
SMALLEST_SCALE = 2.0**-126


class MomentCode(NamedTuple):
    """A block's scale is its extreme, sign included: the signed table has a 1 but no -1.

    With a positive scale, a negative extreme would shrink by 0.7% in every step.
    """

    table: Codebook
    divisor: bool
    """A step is divided by this moment, so a positive value is never rounded to zero."""

    @property
    def signed(self) -> bool:
        return self.table[0] < 0

    @property
    def is_dynamic(self) -> bool:
        return self.table == codebooks.dynamic(self.signed)


def dynamic_code(divisor: bool) -> MomentCode:
    return MomentCode(codebooks.dynamic(not divisor), divisor)


@functools.lru_cache(maxsize=64)
def moment_levels(code: MomentCode, device: torch.device) -> Levels:
    """Shared tables, as from `levels_for`. Only the boundaries know of a divisor's floor."""
    levels = levels_for(code.table, device)
    if not code.divisor or 0 not in code.table:
        return levels
    boundaries = levels.boundaries.clone()
    boundaries[len({value for value in code.table if value < 0})] = 0
    return levels._replace(boundaries=boundaries)


def moment_buckets(code: MomentCode) -> Tensor:
    """A `bucket_table` that finds a dynamic code in one lookup, as the tuned kernels do.

    Its shift is 16, or 17 for the coarser signed code. No bucket then has two boundaries in it.
    """
    return bucket_table(moment_levels(code, torch.device("cpu")).boundaries, 16 + code.signed)


@functools.lru_cache(maxsize=64)
def moment_gaps(code: MomentCode, device: torch.device) -> Tensor:
    """From each level to the next. Stochastic rounding never crosses an infinite one.

    The last is infinite, and also serves as the one below the first.
    """
    values = moment_levels(code, device).values
    gaps = values.diff(append=values.new_full([1], torch.inf))
    return gaps.masked_fill(values == 0, torch.inf) if code.divisor else gaps


def scale_count(param: Tensor) -> int:
    return ceil_div(param.numel(), MOMENT_BLOCK)
