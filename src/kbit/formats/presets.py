"""The formats that have names, each as the parts that it is made of."""

from collections.abc import Sequence
from typing import NamedTuple

from kbit.formats import codebooks, grid
from kbit.formats.activations import Dynamic
from kbit.formats.codebooks import Codebook
from kbit.formats.grid import Grid
from kbit.formats.scales import E4M3, E8M0, FLOAT32, NO_OFFSET, ZERO_POINT, Offset, Scales

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
INT8_MAX = 127


class Codes(NamedTuple):
    """The levels that codes stand for."""

    bits: int
    table: Codebook | None
    """None if a code is a signed byte, and empty if the user gives it."""
    grid: Grid | None = None
    """The levels as quantization-aware training rounds to them, if it can."""
    unit: float = 1.0
    """A last factor, after the scale."""
    absmax: bool = False
    """They are rounded to as in bitsandbytes, bit for bit, by the `quantize` kernels."""


class Preset(NamedTuple):
    codes: Codes
    block_size: int | None
    """The default. None gives each row a scale."""
    block_sizes: Sequence[int] | None = None
    """Those that are allowed, if not all are."""
    scales: Scales = FLOAT32
    offset: Offset = NO_OFFSET
    activations: Dynamic | None = None
    """How a linear layer quantizes its input."""


def _integers(bits: int, levels: Grid | None = None, offset: Offset = NO_OFFSET) -> Preset:
    table = tuple(map(float, range(-(2 ** (bits - 1)), 2 ** (bits - 1)))) if bits < 8 else None
    codes = Codes(bits, table, levels or grid.integers(bits))
    return Preset(codes, 128 if bits == 2 else 64, offset=offset)


PRESETS = {
    "nf4": Preset(Codes(4, codebooks.NF4, absmax=True), 64, BLOCK_SIZES),
    "fp4": Preset(Codes(4, codebooks.FP4, absmax=True), 64, BLOCK_SIZES),
    "int8": Preset(Codes(8, None, unit=1 / INT8_MAX, absmax=True), None, (), activations="token"),
    "dynamic8": Preset(Codes(8, codebooks.dynamic(), absmax=True), 4096, BLOCK_SIZES),
    "binary": Preset(Codes(1, (-1.0, 1.0), grid.SIGNS), 128),
    "ternary": _integers(2, grid.TERNARY),
    **{f"int{bits}": _integers(bits) for bits in (2, 3, 4)},
    "sint8": _integers(8),
    **{f"affine{bits}": _integers(bits, offset=ZERO_POINT) for bits in (2, 3, 4, 8)},
    "normal4": Preset(Codes(4, codebooks.NF4, grid.NORMAL), 64),
    "nf3": Preset(Codes(3, codebooks.NF3), 64),
    "mxfp4": Preset(Codes(4, codebooks.E2M1), 32, (32,), E8M0),
    "nvfp4": Preset(Codes(4, codebooks.E2M1), 16, (16,), E4M3),
    "fp8": Preset(Codes(8, codebooks.FINITE_E4M3), 128),
    **{f"custom{bits}": Preset(Codes(bits, ()), 64) for bits in (1, 2, 3, 4, 8)},
}
