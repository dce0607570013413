"""Quantize activations to E4M3, with a scale per token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kbit.kernels import gpu
from kbit.kernels.triton.codec import magnitude_bits, over_absmax
from kbit.kernels.triton.launcher import launch, tile_for
from kbit.kernels.triton.overlap import await_previous_kernel, overlap_options

_TOP = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
# Triton's own conversion rounds twice on some GPUs, by way of float16.
_CVT = tl.constexpr(
    "{.reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1;"
    "cvt.rn.satfinite.e4m3x2.f32 b, $4, $3; mov.b32 $0, {a, b};}"
)


@triton.jit
def _rounded(scaled: tl.tensor, scale: tl.tensor, AS_CODES: tl.constexpr) -> tl.tensor:
    """Without FP8 instructions."""
    size, sign = tl.abs(scaled), scaled.to(tl.int32, bitcast=True) >> 31
    # A sum with this power of two has the last place of E4M3, and so rounds to even as that does.
    exponent = tl.minimum(tl.maximum(magnitude_bits(scaled) >> 23, 127 - 6), 127 + 8)
    power = (exponent + 20 << 23).to(tl.float32, bitcast=True)
    total = size + power
    if AS_CODES:
        code = (total.to(tl.int32, bitcast=True) & 31) + (exponent - (127 - 6) << 3)
        result = tl.where(size == size, code | sign & 128, 127)
    else:
        result = (total - power) * tl.where(sign != 0, -scale, scale)
    return result


@triton.jit
def _store_rounded(
    out: tl.tensor, inside: tl.tensor, x: tl.tensor, scale: tl.tensor, HAS_FP8: tl.constexpr
) -> None:
    """As codes if `out` has bytes."""
    scaled = over_absmax(x, scale)
    if HAS_FP8 and out.dtype.element_ty == tl.uint8:
        result = tl.inline_asm_elementwise(_CVT, "=r,f,f,f,f", [scaled], tl.uint8, True, pack=4)
    else:
        result = _rounded(scaled, scale, out.dtype.element_ty == tl.uint8)
    tl.store(out, result.to(out.dtype.element_ty), inside)


@triton.jit
def fp8_rows_kernel(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    HAS_FP8: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program per row. It keeps the last tile, and finds any others again in the cache."""
    await_previous_kernel(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    x, out = x + row * WIDTH, out + row * WIDTH
    LAST: tl.constexpr = (WIDTH - 1) // TILE * TILE
    k, last = tl.arange(0, TILE), LAST + tl.arange(0, TILE)
    kept = tl.load(x + last, last < WIDTH, other=0).to(tl.float32)
    largest = magnitude_bits(kept)
    for start in range(0, LAST, TILE):
        largest = tl.maximum(largest, magnitude_bits(tl.load(x + start + k).to(tl.float32)))
    scale = tl.div_rn(tl.max(largest).to(tl.float32, bitcast=True), _TOP)
    scale = tl.where(scale < _TINY, _TINY, scale)
    if scales is not None:
        tl.store(scales + row, scale)
    _store_rounded(out + last, last < WIDTH, kept, scale, HAS_FP8)
    for start in range(0, LAST, TILE):
        values = tl.load(x + start + k).to(tl.float32)
        _store_rounded(out + start + k, k < TILE, values, scale, HAS_FP8)


def fill_with_fp8(x: Tensor, out: Tensor, scales: Tensor | None = None) -> None:
    """`out` gets the rounded values; or if it is uint8 their codes, which go with `scales`."""
    width = x.shape[-1]
    tile = min(4096, max(128, tile_for(width)))
    options = {"WIDTH": width, "TILE": tile, "num_warps": 8, **overlap_options(x.device)}
    options["HAS_FP8"] = gpu.architecture(x.device) >= 89
    launch(fp8_rows_kernel, (x.numel() // width,), (x, out, scales), **options)


def rounded_to_fp8(x: Tensor) -> Tensor:
    fill_with_fp8(x, out := x.new_empty(x.shape))
    return out
