"""The table of formats, and `Format`, which names a row and chooses its options."""

from dataclasses import dataclass
from typing import NamedTuple

from kbit.formats import codebooks
from kbit.formats.codebooks import Codebook

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
SCALES_PER_OUTER = 256  # nested scales are themselves quantized, in blocks of this size


class _Row(NamedTuple):
    bits: int
    codebook: Codebook
    block_size: int


FORMATS = {
    "nf4": _Row(bits=4, codebook=codebooks.NF4, block_size=64),
    "fp4": _Row(bits=4, codebook=codebooks.FP4, block_size=64),
}


@dataclass(frozen=True, init=False)
class Format:
    """How a tensor is stored: `value = codebook[code] * scale[block]`.

    Args:
        name: `"nf4"` or `"fp4"`.
        block_size: Consecutive values that share a scale, a power of two from 32 to 4096.
            The default is the format's own, 64.
        nested: Store each scale in 8 bits and not in 32.

    >>> Format("nf4").bits_per_weight
    4.5
    """

    name: str
    block_size: int
    nested: bool

    def __init__(self, name: str, block_size: int | None = None, nested: bool = False) -> None:
        if not isinstance(name, str) or name not in FORMATS:
            raise ValueError(f"unknown format {name!r}; choose from {', '.join(FORMATS)}")
        if block_size is None:
            block_size = FORMATS[name].block_size
        if not isinstance(block_size, int) or block_size not in BLOCK_SIZES:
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
    def codebook(self) -> Codebook:
        """The value of each code, before scaling."""
        return FORMATS[self.name].codebook

    @property
    def bits_per_weight(self) -> float:
        """Storage for one value of a large tensor, scales included."""
        scale_bits = 8 + 32 / SCALES_PER_OUTER if self.nested else 32
        return self.bits + scale_bits / self.block_size

    def __str__(self) -> str:
        return f"{self.name}, blocks of {self.block_size}{', nested' if self.nested else ''}"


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
