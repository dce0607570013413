"""`Activations`: how a layer quantizes its input."""

from typing import Literal, NamedTuple

from kbit.formats.grid import Grid

DEFAULT_THRESHOLD = 6.0

Dynamic = Literal["token", "group"]


class Activations(NamedTuple):
    grid: Grid | None = None
    """Static, from quantization-aware training. The input is rounded to it first."""
    int8: Dynamic | None = None
    """Dynamic, where that is faster: a scale per token (LLM.int8), or per group of 32 values."""
    threshold: float = DEFAULT_THRESHOLD
    """In LLM.int8, the magnitude from which a column stays float. 0 is off."""


WEIGHT_ONLY = Activations()
