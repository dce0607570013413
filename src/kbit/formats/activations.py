"""`Activations`: how a layer quantizes its input."""

from typing import Literal, NamedTuple

from kbit.formats.grid import Grid

DEFAULT_THRESHOLD = 6.0

Dynamic = Literal["token", "group", "fp8"]


class Activations(NamedTuple):
    grid: Grid | None = None
    """Static, from quantization-aware training. The input is rounded to it first."""
    int8: Dynamic | None = None
    """Dynamic. To int8 where that is faster, with a scale per token (LLM.int8) or per group of 32
    values; or always to E4M3, with a scale per token."""
    threshold: float = DEFAULT_THRESHOLD
    """In LLM.int8, the magnitude from which a column stays float. 0 is off."""


WEIGHT_ONLY = Activations()
