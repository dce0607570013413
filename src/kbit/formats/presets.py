"""The formats that have names, each as the parts that it is made of."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kbit.formats import codebooks, grid
from kbit.formats.activations import Dynamic
from kbit.formats.codebooks import Codebook
from kbit.formats.grid import Grid
from kbit.formats.scales import (
    BFLOAT16,
    E4M3,
    E8M0,
    FLOAT16,
    FLOAT32,
    NO_OFFSET,
    OFFSET16,
    OFFSET32,
    TILE,
    TILED,
    ZERO_POINT,
    Offset,
    PackedScales,
    Scales,
)

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
INT8_MAX = 127
SUPER_BLOCK = 256  # values of a K-quant that share an outer scale
ACT_ORDER = "-actorder"
SCALE_SUFFIXES = {"-fp16": FLOAT16, "-bf16": BFLOAT16}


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
    extreme: float | None = None
    """The level at which `rtn` puts a block's largest magnitude, by a scale of either sign."""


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
    ordered: bool = False
    """Whether columns are stored in another order, which the part `columns` gives."""


def _integers(bits: int, levels: Grid | None = None, offset: Offset = NO_OFFSET) -> Preset:
    table = tuple(map(float, range(-(2 ** (bits - 1)), 2 ** (bits - 1)))) if bits < 8 else None
    codes = Codes(bits, table, levels or grid.integers(bits))
    return Preset(codes, 128 if bits == 2 else 64, offset=offset)


def _unsigned(bits: int) -> Codes:
    return Codes(bits, tuple(map(float, range(2**bits))))


def _with_whole_zero_points(bits: int) -> Preset:
    zeros = PackedScales(torch.uint8, name="zeros", bits=bits, lowest=-(2 ** (bits - 1)))
    return _integers(bits, offset=Offset(zeros, is_zero_point=True))


def _signed_by_extreme(bits: int) -> Codes:
    if bits == 8:  # llama.cpp's kernels take a code's magnitude, which -128 has not
        return Codes(8, None, extreme=-INT8_MAX)
    return _integers(bits).codes._replace(grid=None, extreme=-(2 ** (bits - 1)))


def _k_quant(codes: Codes, size: int, bits: int) -> Preset:
    """Unsigned codes have unsigned scales, and offsets of the same kind that are subtracted."""
    lowest, count = -(2 ** (bits - 1)) if codes.extreme else 0, SUPER_BLOCK // size
    scales, zeros = (
        PackedScales(torch.uint8, bool(lowest), name, bits, lowest, count)
        for name in ("scales", "zeros")
    )
    return Preset(codes, size, (size,), scales, NO_OFFSET if lowest else Offset(zeros, sign=-1))


_NON_LINEAR = Codes(4, codebooks.IQ4, extreme=codebooks.IQ4[0])
GGUF_PRESETS = {
    **{f"q{bits}_0": Preset(_signed_by_extreme(bits), 32, (32,), FLOAT16) for bits in (4, 5, 8)},
    **{f"q{bits}_1": Preset(_unsigned(bits), 32, (32,), FLOAT16, OFFSET16) for bits in (4, 5)},
    "iq4_nl": Preset(_NON_LINEAR, 32, (32,), FLOAT16),
    "iq4_xs": _k_quant(_NON_LINEAR, 32, 6),
    "q2_k": _k_quant(_unsigned(2), 16, 4),
    "q3_k": _k_quant(_signed_by_extreme(3), 16, 6),
    "q4_k": _k_quant(_unsigned(4), 32, 6),
    "q5_k": _k_quant(_unsigned(5), 32, 6),
    "q6_k": _k_quant(_signed_by_extreme(6), 16, 8),
}
_WIDTHS = 2, 3, 4, 5, 6, 8

PRESETS = {
    "nf4": Preset(Codes(4, codebooks.NF4, absmax=True), 64, BLOCK_SIZES),
    "fp4": Preset(Codes(4, codebooks.FP4, absmax=True), 64, BLOCK_SIZES),
    "int8": Preset(Codes(8, None, unit=1 / INT8_MAX, absmax=True), None, (), activations="token"),
    "dynamic8": Preset(Codes(8, codebooks.dynamic(), absmax=True), 4096, BLOCK_SIZES),
    "binary": Preset(Codes(1, (-1.0, 1.0), grid.SIGNS), 128),
    "ternary": _integers(2, grid.TERNARY),
    **{f"int{bits}": _integers(bits) for bits in _WIDTHS[:-1]},
    "sint8": _integers(8),
    **{f"affine{bits}": _integers(bits, offset=ZERO_POINT) for bits in _WIDTHS},
    **{f"uint{bits}": _with_whole_zero_points(bits) for bits in _WIDTHS},
    **{f"offset{bits}": Preset(_unsigned(bits), 32, offset=OFFSET32) for bits in (2, 4, 5)},
    "normal4": Preset(Codes(4, codebooks.NF4, grid.NORMAL), 64),
    "nf3": Preset(Codes(3, codebooks.NF3), 64),
    "mxfp4": Preset(Codes(4, codebooks.E2M1), 32, (32,), E8M0),
    "nvfp4": Preset(Codes(4, codebooks.E2M1), 16, (16,), E4M3),
    "fp8": Preset(Codes(8, codebooks.FINITE_E4M3), 128),
    "fp8_tiles": Preset(Codes(8, codebooks.FINITE_E4M3), TILE, (TILE,), TILED),
    "fp8_w8a8": Preset(Codes(8, codebooks.FINITE_E4M3), 128, activations="fp8"),
    **GGUF_PRESETS,
    **{f"custom{bits}": Preset(Codes(bits, ()), 64) for bits in (1, 2, 3, 4, 8)},
}


def preset_of(name: str) -> Preset | None:
    """A row of the table, with what its suffixes change: first the scales, then the order."""
    if name in PRESETS:
        return PRESETS[name]
    if name.endswith(ACT_ORDER):
        inner = preset_of(name.removesuffix(ACT_ORDER))
        takes_order = inner and _takes_suffixes(inner) and not inner.ordered
        return inner._replace(ordered=True) if inner and takes_order else None
    inner, scales = PRESETS.get(name[:-5]), SCALE_SUFFIXES.get(name[-5:])
    return inner._replace(scales=scales) if inner and scales and _takes_suffixes(inner) else None


def _takes_suffixes(preset: Preset) -> bool:
    """Those of other libraries are as they are, and a custom one is known by its name alone."""
    return preset.block_sizes is None and preset.codes.table != ()
