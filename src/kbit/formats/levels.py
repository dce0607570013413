"""`Levels`: the values that a format's codes can take, in order, whatever kind of format it is."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from kbit.formats.format import FORMATS, INT8_MAX, Format


class Levels(NamedTuple):
    """A value above exactly `i` of the `boundaries` becomes `values[i]`, whose code is `codes[i]`.

    A tie goes to the even code, as in floating point.
    """

    values: Tensor
    codes: Tensor
    boundaries: Tensor
    lowest: float
    highest: float
    whole: bool
    """They are all the whole numbers between those two."""
    symmetric: bool

    def nearest(self, scaled: Tensor) -> Tensor:
        """Each value's position among the levels."""
        return torch.bucketize(scaled, self.boundaries, out_int32=True)

    def round(self, scaled: Tensor) -> Tensor:
        if self.whole:
            return scaled.round().clamp_(self.lowest, self.highest)
        return self.values[self.nearest(scaled)]


@functools.lru_cache(maxsize=64)
def levels_of(format: Format, device: torch.device) -> Levels:
    """The tensors are shared, so clone what you hand out."""
    if format.codebook == ():
        raise ValueError(f"{format.name} needs its values: Format('custom', codebook=[...])")
    table = format.codebook or (*range(INT8_MAX + 1), *range(-INT8_MAX - 1, 0))
    grid = FORMATS[format.name].grid
    least = grid.lowest if grid else -INT8_MAX if format.codebook is None else min(table)
    ascending = sorted({value for value in table if value >= least})
    values = torch.tensor(ascending, dtype=torch.float32, device="cpu")
    codes = torch.tensor([table.index(v) for v in ascending], dtype=torch.uint8, device="cpu")
    middles = (values[1:] + values[:-1]) / 2
    boundaries = middles.where(codes[1:] % 2 == 1, middles.nextafter(values[:-1]))
    lowest, highest = ascending[0], ascending[-1]
    whole = all(value == int(lowest) + i for i, value in enumerate(ascending))
    tables = values.to(device), codes.to(device), boundaries.to(device)
    return Levels(*tables, lowest, highest, whole, ascending == [-v for v in ascending[::-1]])
