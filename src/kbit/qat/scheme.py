"""`Scheme`: how a weight or an activation is quantized in training."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch

from kbit.formats import Format, grid
from kbit.formats.grid import Grid
from kbit.formats.presets import BLOCK_SIZES, SCALE_SUFFIXES

# Checkpoints hold a position in this table, so it only ever grows at its end.
GRIDS = {
    "binary": grid.SIGNS,
    "ternary": grid.TERNARY,
    **{f"int{bits}": grid.integers(bits) for bits in range(2, 9)},
    "nf4": grid.NORMAL,
}
_PLAIN = [*GRIDS]
_GGUF = {"q4_0": grid.integers(4), "q5_0": grid.integers(5), "q8_0": Grid(-127, 127)}
GRIDS |= {name + suffix: GRIDS[name] for suffix in ("-fp16", "-bf16") for name in _PLAIN[:-1]}
GRIDS |= _GGUF


@dataclass(frozen=True)
class Scheme:
    """How a weight or an activation is quantized in training.

    Wherever a scheme is expected, a format's name stands for its defaults.

    Args:
        format: `"binary"`, `"ternary"` or `"int2"` to `"int8"`. For weights also `"nf4"`, or GGUF's
            `"q4_0"`, `"q5_0"` or `"q8_0"`. The suffix `"-fp16"` or `"-bf16"` on one of the first
            group trains a weight with the 16-bit scales that other runtimes store.
        granularity: `"channel"` for per-channel scales, `"tensor"` for per-tensor, or a group size.
            Weights default to per-channel. Activations are always per-tensor.
        zero_point: Asymmetric quantization: shift the integers to fit values that are not centred
            on zero.
        scale: `"learned"` starts at the least squared error and is trained (LSQ). `"statistics"`
            follows the values and adds no parameter.
        learn_bits: Train the bit width too, between 2 and 8; see `size_penalty`.
        signed: Whether activations have negative levels. By default they do if calibration finds a
            value below 0.

    Raises:
        ValueError: The format is unknown, or the options do not go together.

    Examples:
        >>> from kbit.qat import Scheme
        >>> print(Scheme("int4", granularity=128, zero_point=True))
        int4 (blocks of 128, zero point)
    """

    format: str
    _: KW_ONLY
    granularity: Literal["tensor", "channel"] | int | None = None
    zero_point: bool = False
    scale: Literal["learned", "statistics"] = "learned"
    learn_bits: bool = False
    signed: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.format, str) or self.format not in GRIDS:
            known = f"{', '.join([*_PLAIN, *_GGUF])}, or one like int4-fp16"
            raise ValueError(f"unknown format {self.format!r}; choose from {known}")
        is_block = type(self.granularity) is int and self.granularity > 0
        if not is_block and self.granularity not in (None, "tensor", "channel"):
            raise ValueError(
                f"granularity is 'tensor', 'channel' or a block size, not {self.granularity!r}"
            )
        if (own := gguf_format(self)) and self.granularity not in (None, own.block_size):
            raise ValueError(f"{own.name} has blocks of {own.block_size}, not {self.granularity!r}")
        if self.scale not in ("learned", "statistics"):
            raise ValueError(f"scale is 'learned' or 'statistics', not {self.scale!r}")
        for name in ("zero_point", "learn_bits", "signed"):
            value = getattr(self, name)
            if not isinstance(value, bool) and (name, value) != ("signed", None):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if (self.zero_point or self.learn_bits) and not self.format.startswith("int"):
            raise ValueError(f"{self.format} has neither a zero point nor a learned width")
        if self.learn_bits and (self.zero_point or self.scale != "learned"):
            raise ValueError("a learned width needs a learned scale, and no zero point")
        if self.zero_point and self.signed is not None:
            raise ValueError("a zero point makes `signed` meaningless; give one of them")

    def __str__(self) -> str:
        unit = self.granularity
        details = {
            f"per {unit}" if isinstance(unit, str) else f"blocks of {unit}": unit,
            "zero point": self.zero_point,
            "scales from statistics": self.scale == "statistics",
            "learned width": self.learn_bits,
            "signed" if self.signed else "unsigned": self.signed is not None,
        }
        chosen = ", ".join(detail for detail, applies in details.items() if applies)
        return f"{self.format} ({chosen})" if chosen else self.format


def for_weights(scheme: Scheme | str) -> Scheme:
    scheme = scheme if isinstance(scheme, Scheme) else Scheme(scheme)
    if scheme.signed is False:
        raise ValueError("weights are signed; for a range off centre, use zero_point=True")
    return scheme


def for_activations(scheme: Scheme | str) -> Scheme:
    scheme = scheme if isinstance(scheme, Scheme) else Scheme(scheme)
    if scheme.format not in _PLAIN[:-1]:
        raise ValueError(
            f"{scheme.format} is for weights; activations are binary, ternary or int2 to int8"
        )
    if scheme.granularity not in (None, "tensor"):
        raise ValueError(f"an activation has one scale, so it cannot be {scheme}")
    return scheme


def bits_of(levels: Grid) -> int:
    if levels.kind == "integers":
        return int(levels.highest - levels.lowest).bit_length()
    return 1 if levels.kind == "signs" else 4


def gguf_format(scheme: Scheme) -> Format | None:
    return Format(scheme.format) if scheme.format in _GGUF else None


def packed_format(scheme: Scheme, bits: int, block_size: int) -> Format:
    """The narrowest format that holds the scheme's levels. 5 to 7 bits take a byte."""
    if own := gguf_format(scheme):
        return own
    if scheme.format == "nf4":
        return Format("nf4" if block_size in BLOCK_SIZES else "normal4", block_size)
    if not scheme.format.startswith("int"):
        return Format(scheme.format, block_size)
    suffix = next((suffix for suffix in SCALE_SUFFIXES if scheme.format.endswith(suffix)), "")
    if scheme.zero_point:  # other runtimes store zero points as narrow integers
        kind = "uint" if suffix else "affine"
        return Format(f"{kind}{bits if bits <= 4 else 8}{suffix}", block_size)
    return Format((f"int{bits}" if bits <= 4 else "sint8") + suffix, block_size)


def scale_dtype(scheme: Scheme) -> torch.dtype:
    return packed_format(scheme, 4, 32)._parts.scales.dtype
