"""How an optimizer's running averages are stored in 8 bits: `table[code] * scale[block]`."""

import functools
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from kbit.formats import codebooks
from kbit.formats.blocks import ceil_div
from kbit.formats.codebooks import Codebook
from kbit.formats.levels import Levels, bucket_table, levels_for

MOMENT_BLOCK = 256
CODE_UNIT = 2**22  # stochastic rounding counts in such parts of a code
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
def moment_ramps(code: MomentCode, device: torch.device) -> Tensor:
    """The lines that give a magnitude's place among a dynamic code's levels, times `CODE_UNIT`.

    Levels are evenly spaced within a decade, and further apart in each higher one. So the place
    is the lesser of two lines: one across the gap below the decade, and one through its levels.
    Column `k` is for the magnitudes from `ramps[0, k]` on. Rows 1 to 4 have the two slopes and
    intercepts, and `ramps[5, 0]` is the lowest place of a positive value.
    """
    levels, first = code.table[code.table.index(0) :], 2 - code.signed

    def line(low: int, high: int) -> tuple[float, float]:
        slope = (high - low) / (levels[high] - levels[low])
        return slope * CODE_UNIT, (low - slope * levels[low]) * CODE_UNIT

    columns, ends = [], [min(first * (2**k - 1), len(levels) - 1) for k in range(9)]
    for low, high in itertools.pairwise(ends):
        both = *line(low, low + 1), *line(min(low + 1, high - 1), high)
        columns.append([levels[low], *both, code.divisor * CODE_UNIT])
    return torch.tensor(columns * 2, dtype=torch.float32, device=device).T.contiguous()  # 16 wide


def scale_count(param: Tensor) -> int:
    return ceil_div(param.numel(), MOMENT_BLOCK)
