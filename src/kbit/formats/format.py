"""The table of formats, and `Format`, which names a row and chooses its options."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kbit.formats import codebooks
from kbit.formats.codebooks import Codebook

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
SCALES_PER_OUTER = 256  # nested scales are themselves quantized, in blocks of this size
INT8_MAX = 127


class _Row(NamedTuple):
    bits: int
    codebook: Callable[[], Codebook] | None  # None: a code is a signed integer, over INT8_MAX
    block_size: int | None  # None: one scale per row
    in_checkpoints: bool = True


FORMATS = {
    "nf4": _Row(bits=4, codebook=lambda: codebooks.NF4, block_size=64),
    "fp4": _Row(bits=4, codebook=lambda: codebooks.FP4, block_size=64),
    "int8": _Row(bits=8, codebook=None, block_size=None),
    "dynamic8": _Row(bits=8, codebook=codebooks.dynamic, block_size=4096, in_checkpoints=False),
}
FOUR_BIT_NAMES = tuple(name for name, row in FORMATS.items() if row.bits == 4)


@dataclass(frozen=True, init=False)
class Format:
    """How a tensor is stored: `value = codebook[code] * scale[block]`.

    Args:
        name: `"nf4"`, `"fp4"`, `"int8"`, or for tensors but not layers, `"dynamic8"`.
        block_size: Consecutive values that share a scale, a power of two from 32 to 4096.
            The default is the format's own. int8 has one scale per row, and None here.
        nested: Store each scale in 8 bits and not in 32.

    >>> Format("nf4").bits_per_weight
    4.5
    """

    name: str
    block_size: int | None
    nested: bool

    def __init__(self, name: str, block_size: int | None = None, nested: bool = False) -> None:
        if not isinstance(name, str) or name not in FORMATS:
            raise ValueError(f"unknown format {name!r}; choose from {', '.join(FORMATS)}")
        if FORMATS[name].block_size is None and (block_size is not None or nested):
            raise ValueError(f"{name} has one plain scale per row: no block size, and no nesting")
        if block_size is None:
            block_size = FORMATS[name].block_size
        elif not isinstance(block_size, int) or block_size not in BLOCK_SIZES:
            raise ValueError(
                f"block size must be a power of two from 32 to 4096, not {block_size!r}"
            )
        if not isinstance(nested, bool):
            raise TypeError(f"nested must be True or False, not {nested!r}")
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "block_size", block_size)
        object.__setattr__(self, "nested", nested)

    @property
    def bits(self) -> int:
        """Width of one code."""
        return FORMATS[self.name].bits

    @property
    def codebook(self) -> Codebook | None:
        """The value of each code, before scaling. int8 has none: its values are `code / 127`."""
        make = FORMATS[self.name].codebook
        return make() if make else None

    @property
    def bits_per_weight(self) -> float:
        """Storage for one value of a large tensor, scales included."""
        scale_bits = 8 + 32 / SCALES_PER_OUTER if self.nested else 32
        return self.bits + (scale_bits / self.block_size if self.block_size else 0)

    def __str__(self) -> str:
        if self.block_size is None:
            return self.name
        return f"{self.name}, blocks of {self.block_size}{', nested' if self.nested else ''}"


def check_for_layers(format: Format) -> None:
    if not FORMATS[format.name].in_checkpoints:
        raise ValueError(f"{format.name} has no checkpoint layout, so layers cannot use it")


def four_bit_format(name: str, block_size: int | None = None, nested: bool = False) -> Format:
    if name not in FOUR_BIT_NAMES:
        raise ValueError(f"unknown 4-bit format {name!r}; choose from {', '.join(FOUR_BIT_NAMES)}")
    return Format(name, block_size, nested)


def as_format(
    format: Format | str, block_size: int | None = None, nested: bool | None = None
) -> Format:
    """The format that a call's `format`, `block_size` and `nested` arguments describe."""
    base = format if isinstance(format, Format) else Format(format)
    return Format(
        base.name,
        base.block_size if block_size is None else block_size,
        base.nested if nested is None else nested,
    )
