"""The table of formats, and `Format`, which names a row and chooses its options."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from kbit.formats import codebooks, grid
from kbit.formats.codebooks import Codebook
from kbit.formats.grid import Grid

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
SCALES_PER_OUTER = 256  # nested scales are themselves quantized, in blocks of this size
INT8_MAX = 127


class _Row(NamedTuple):
    bits: int
    codebook: Callable[[], Codebook] | None  # None: a code is a signed byte
    block_size: int | None  # None: one scale per row
    in_checkpoints: bool = True
    grid: Grid | None = None  # set for those that training produces
    zeros: bool = False
    scale_table: str | None = None  # scales are always 8-bit floats of this kind


def _integers(bits: int, zeros: bool) -> _Row:
    levels = grid.integers(bits)
    table = tuple(float(levels.lowest + code) for code in range(2**bits))
    codebook = None if bits == 8 else lambda: table
    return _Row(bits, codebook, 128 if bits == 2 else 64, grid=levels, zeros=zeros)


FORMATS = {
    "nf4": _Row(bits=4, codebook=lambda: codebooks.NF4, block_size=64),
    "fp4": _Row(bits=4, codebook=lambda: codebooks.FP4, block_size=64),
    "int8": _Row(bits=8, codebook=None, block_size=None),
    "dynamic8": _Row(bits=8, codebook=codebooks.dynamic, block_size=4096, in_checkpoints=False),
    "binary": _Row(bits=1, codebook=lambda: (-1.0, 1.0), block_size=128, grid=grid.SIGNS),
    "ternary": _integers(2, zeros=False)._replace(grid=grid.TERNARY),  # int2 without its -2
    **{f"int{bits}": _integers(bits, zeros=False) for bits in (2, 3, 4)},
    "sint8": _integers(8, zeros=False),
    **{f"affine{bits}": _integers(bits, zeros=True) for bits in (2, 3, 4, 8)},
    "normal4": _Row(bits=4, codebook=lambda: codebooks.NF4, block_size=64, grid=grid.NORMAL),
    "nf3": _Row(bits=3, codebook=lambda: codebooks.NF3, block_size=64),
    "mxfp4": _Row(bits=4, codebook=lambda: codebooks.E2M1, block_size=32, scale_table="e8m0"),
    "nvfp4": _Row(bits=4, codebook=lambda: codebooks.E2M1, block_size=16, scale_table="e4m3"),
    "fp8": _Row(bits=8, codebook=codebooks.e4m3, block_size=128),
    **{f"custom{bits}": _Row(bits, codebook=tuple, block_size=64) for bits in (1, 2, 3, 4, 8)},
}
_OF_BITSANDBYTES = ("nf4", "fp4", "int8", "dynamic8")
FOUR_BIT_NAMES = ("nf4", "fp4")  # of bitsandbytes


@dataclass(frozen=True, init=False)
class Format:
    """How a tensor is stored: `value = codebook[code] * scale[block]`.

    Args:
        name: `"nf4"`, `"fp4"` or `"int8"`, as in bitsandbytes; `"int2"` to `"int4"`, `"ternary"`,
            `"binary"` or another of kbit's own; or for tensors but not layers, `"dynamic8"`.
        block_size: Consecutive values that share a scale: any number in kbit's own formats, and
            else a power of two from 32 to 4096. int8 has one scale per row, and None here.
        nested: Store each scale in 8 bits and not in 32. MXFP4 and NVFP4 always do.
        codebook: With the name `"custom"`, from 2 to 256 values of your own.

    >>> Format("nf4").bits_per_weight
    4.5
    """

    name: str
    block_size: int | None
    nested: bool
    _table: Codebook = field(repr=False)

    def __init__(
        self,
        name: str,
        block_size: int | None = None,
        nested: bool = False,
        *,
        codebook: Sequence[float] | None = None,
    ) -> None:
        table: Codebook = ()
        if codebook is not None:
            name, table = _custom(name, codebook)
        if not isinstance(name, str) or name not in FORMATS:
            known = ", ".join(known for known in FORMATS if not known.startswith("custom"))
            raise ValueError(f"unknown format {name!r}; choose from {known}, or give a codebook")
        if not isinstance(nested, bool):
            raise TypeError(f"nested must be True or False, not {nested!r}")
        row = FORMATS[name]
        if row.block_size is None and (block_size is not None or nested):
            raise ValueError(f"{name} has one plain scale per row: no block size, and no nesting")
        if nested and (row.zeros or row.codebook is None):
            raise ValueError(f"{name} has no nested scales")
        if block_size is None:
            block_size = row.block_size
        elif row.scale_table:
            if type(block_size) is not int or block_size != row.block_size:
                raise ValueError(f"{name} has blocks of {row.block_size}, not {block_size!r}")
        elif name not in _OF_BITSANDBYTES and not nested:
            if type(block_size) is not int or not 0 < block_size < 2**62:
                raise ValueError(f"block size must be a positive whole number, not {block_size!r}")
        elif not isinstance(block_size, int) or block_size not in BLOCK_SIZES:
            raise ValueError(
                f"block size must be a power of two from 32 to 4096, not {block_size!r}"
            )
        nested = nested or row.scale_table is not None
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "block_size", block_size)
        object.__setattr__(self, "nested", nested)
        object.__setattr__(self, "_table", table)

    @property
    def bits(self) -> int:
        """Width of one code."""
        return FORMATS[self.name].bits

    @property
    def codebook(self) -> Codebook | None:
        """The value of each code, before scaling. Signed bytes have none."""
        make = FORMATS[self.name].codebook
        return self._table or (make() if make else None)

    @property
    def bits_per_weight(self) -> float:
        """Storage for one value of a large tensor, scales included."""
        scale_bits = 8 + 32 / SCALES_PER_OUTER if self.nested else 32 + 32 * has_zeros(self)
        return self.bits + (scale_bits / self.block_size if self.block_size else 0)

    def __str__(self) -> str:
        if self.block_size is None:
            return self.name
        is_optional = self.nested and not FORMATS[self.name].scale_table
        return f"{self.name}, blocks of {self.block_size}{', nested' * is_optional}"


def _custom(name: str, codebook: Sequence[float]) -> tuple[str, Codebook]:
    """The narrowest row that holds it, and the table with its last value repeated to fill that."""
    values = torch.as_tensor(codebook, dtype=torch.float32, device="cpu")
    table = tuple(values.tolist()) if values.dim() == 1 else ()
    if len(set(table)) < 2 or len(table) > 256 or not all(map(math.isfinite, table)):
        raise ValueError("a codebook is a list of 2 to 256 finite values, not all the same")
    if not 2**-6 <= max(map(abs, table)) <= 2**15:  # GPUs hold it in float16
        raise ValueError("a codebook's largest magnitude must be from 1/64 to 32768; rescale it")
    bits = next(bits for bits in (1, 2, 3, 4, 8) if len(table) <= 2**bits)
    if name not in ("custom", f"custom{bits}"):
        raise ValueError(f"a codebook goes with the name 'custom', not {name!r}")
    return f"custom{bits}", table + table[-1:] * (2**bits - len(table))


def with_plain_scales(format: Format) -> str:
    """The name of a format with the same codes, in which any float32 scales can be given."""
    return f"custom{format.bits}" if FORMATS[format.name].scale_table else format.name


def is_own(format: Format) -> bool:
    """Whether it is one that bitsandbytes does not have."""
    return format.name not in _OF_BITSANDBYTES


def grid_of(format: Format) -> Grid | None:
    return FORMATS[format.name].grid


def has_zeros(format: Format) -> bool:
    return FORMATS[format.name].zeros


def unit_of(format: Format) -> float:
    """What a signed byte is multiplied by, after its scale."""
    return 1 / INT8_MAX if format.block_size is None else 1.0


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
    if block_size is None and nested is None:
        return base
    return Format(
        base.name,
        base.block_size if block_size is None else block_size,
        base.nested if nested is None else nested,
        codebook=base._table or None,
    )
