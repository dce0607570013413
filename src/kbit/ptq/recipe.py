"""`Recipe`: the checked options of a quantization, by whichever route it was asked for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kbit.formats import Format
from kbit.formats.activations import WEIGHT_ONLY, Activations
from kbit.formats.format import as_format
from kbit.layouts import layout_for
from kbit.methods import CALIBRATED, check_method
from kbit.ops.int8 import check_threshold


class Recipe(NamedTuple):
    format: Format | None
    """None if `bits` is to decide."""
    bits: float | None
    method: str
    activations: Activations
    skip: list[str]

    @property
    def needs_data(self) -> bool:
        return self.method in CALIBRATED or self.bits is not None


def make_recipe(
    format: Format | str | None,
    block_size: int | None,
    nested: bool | None,
    method: str,
    bits: float | None,
    threshold: float | None,
    skip: str | Sequence[str],
) -> Recipe:
    """From `kbit.quantize`'s arguments."""
    chosen = None
    if bits is None:
        chosen = as_format("nf4" if format is None else format, block_size, nested)
        layout_for(chosen)
    elif format is not None or block_size is not None or nested:
        raise ValueError("bits chooses the formats, so give no format, block size or nesting")
    elif isinstance(bits, bool) or not isinstance(bits, int | float) or not 0 < bits < math.inf:
        raise ValueError(f"bits must be a positive number, not {bits!r}")
    check_method(method)
    if threshold is not None and chosen and chosen._parts.activations != "token":
        raise ValueError(f"an outlier threshold is for int8, not for {chosen.name}")
    activations = WEIGHT_ONLY if threshold is None else Activations(threshold=threshold)
    check_threshold(activations.threshold)
    return Recipe(chosen, bits, method, activations, [skip] if isinstance(skip, str) else [*skip])
