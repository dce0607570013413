"""`Recipe`: the checked options of a quantization, by whichever route it was asked for."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbit.formats import Format
from kbit.formats.activations import WEIGHT_ONLY, Activations
from kbit.formats.format import as_format
from kbit.layouts import layout_for
from kbit.methods import CALIBRATED, check_method
from kbit.ops.int8 import check_threshold
from kbit.ptq.choices import LLAMA_CPP, VLLM, Among
from kbit.ptq.mixes import MIXES, Mix

FEWEST_TOKENS, _MOST_TOKENS = 128, 2**22


class Recipe(NamedTuple):
    format: Format | None
    """None if `bits` or `size` is to decide."""
    bits: float | None
    method: str
    activations: Activations
    skip: list[str]
    head: Format | None
    embeddings: Format | None
    convolutions: Format | None
    overrides: dict[str, Format | None]
    mix: Mix | None = None
    """It gives some layers other types than `format`, and covers the head and the embeddings."""
    size: float | None = None
    among: Among = None
    calibration_tokens: int | None = None
    reserved: int = 0
    """Bytes of `size` that the file needs for other things than weights."""

    @property
    def needs_data(self) -> bool:
        return self.method in CALIBRATED or self.format is None

    @property
    def chooses_for_tables(self) -> bool:
        """Whether the head and the embeddings are among the layers whose formats are chosen."""
        return self.among == LLAMA_CPP or (self.size is not None and self.among != VLLM)


def make_recipe(
    format: Format | str | None,
    block_size: int | None,
    nested: bool | None,
    method: str,
    bits: float | None,
    threshold: float | None,
    skip: str | Sequence[str],
    head: Format | str | None = None,
    embeddings: Format | str | None = None,
    convolutions: Format | str | None = None,
    overrides: Mapping[str, Format | str | None] | None = None,
    activations: str | None = None,
    size: float | None = None,
    among: str | Sequence[Format | str] | None = None,
    calibration_tokens: int | None = None,
) -> Recipe:
    """From `kbit.quantize`'s arguments."""
    chosen, mix = None, MIXES.get(format) if isinstance(format, str) else None
    format = mix.usual if mix else format
    if activations is not None:
        format = _with_activations(format, block_size, activations)
    if bits is None and size is None:
        if among is not None:
            raise ValueError("among lists the formats that bits or size chooses from; give one")
        chosen = _storable(as_format("nf4" if format is None else format, block_size, nested))
    elif format is not None or block_size is not None or nested:
        budget = "size" if bits is None else "bits"
        raise ValueError(f"{budget} chooses the formats, so give no format, block size or nesting")
    elif bits is not None and size is not None:
        raise ValueError("give bits or size, not both")
    for name, value in ("bits", bits), ("size", size):
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if value is not None and not (is_number and 0 < value < math.inf):
            raise ValueError(f"{name} must be a positive number, not {value!r}")
    check_method(method)
    if not isinstance(overrides := overrides or {}, Mapping) or {*map(type, overrides)} - {str}:
        raise TypeError(
            f"overrides maps name patterns to formats or None, and is not {overrides!r}"
        )
    head, embeddings, convolutions = map(_storable, (head, embeddings, convolutions))
    named = {pattern: _storable(own) for pattern, own in overrides.items()}
    used = filter(None, (chosen, head, *named.values()))
    if threshold is not None and chosen and all(f._parts.activations != "token" for f in used):
        raise ValueError(f"an outlier threshold is for int8, not for {chosen.name}")
    inputs = WEIGHT_ONLY if threshold is None else Activations(threshold=threshold)
    check_threshold(inputs.threshold)
    skip = [skip] if isinstance(skip, str) else [*skip]
    recipe = Recipe(chosen, bits, method, inputs, skip, head, embeddings, convolutions, named, mix)
    if (tokens := calibration_tokens) is not None:
        if not recipe.needs_data:
            raise ValueError(f"{method} is not calibrated, so it takes no calibration tokens")
        if type(tokens) is not int or not FEWEST_TOKENS <= tokens <= _MOST_TOKENS:
            raise ValueError(
                f"calibration takes {FEWEST_TOKENS} to {_MOST_TOKENS:,} tokens, not {tokens!r}"
            )
    return recipe._replace(size=size, among=_checked(among), calibration_tokens=tokens)


def _checked(among: str | Sequence[Format | str] | None) -> Among:
    if among is None or among in (VLLM, LLAMA_CPP):
        return among if isinstance(among, str) else None
    if isinstance(among, str) or not among:
        raise ValueError(f"among is {VLLM!r}, {LLAMA_CPP!r} or a list of formats, not {among!r}")
    return tuple(filter(None, map(_storable, among)))


def _with_activations(format: Format | str | None, block_size: int | None, activations: str) -> str:
    if activations != "fp8":
        raise ValueError(f"activations can be 'fp8', not {activations!r}; int8 rounds its own")
    if format not in ("fp8", Format("fp8")) or block_size is not None:
        raise ValueError("fp8 activations go with the format fp8, which then has a scale per row")
    return "fp8_w8a8"


def _storable(format: Format | str | None) -> Format | None:
    if format is not None:
        layout_for(format := as_format(format))  # raises if there is none
    return format
