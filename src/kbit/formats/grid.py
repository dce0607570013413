"""`Grid`: the levels that a value over its scale is rounded to."""

from typing import Literal, NamedTuple

GridKind = Literal["integers", "signs", "nf4"]


class Grid(NamedTuple):
    """Whole numbers from `lowest` to `highest`; just -1 and 1; or NF4's table."""

    lowest: float
    highest: float
    kind: GridKind = "integers"
    scale: float = 1.0
    """For a tensor that comes with no scales of its own."""


SIGNS, TERNARY, NORMAL = Grid(-1, 1, "signs"), Grid(-1, 1), Grid(-1, 1, "nf4")


def integers(bits: int) -> Grid:
    return Grid(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
