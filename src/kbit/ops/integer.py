"""Convolutions and matmuls in integers on a CPU, for 8-bit weights and inputs on a trained grid.

Inputs and outputs are floats. The products are summed exactly, in int32.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kbit._torch import CPU_FEATURES, any_autocast, onednn_int8_convolution
from kbit.formats import QuantizedTensor
from kbit.formats.grid import Grid
from kbit.formats.presets import INT8_MAX
from kbit.formats.tensor import TensorSpec, block_scales, int8_codes
from kbit.kernels import backends, dispatch
from kbit.kernels.interface import Scaling
from kbit.ops.modes import is_observed, needs_gradient

# With less, a matmul's time is that of reading the weight, or of Python: floats are then as fast.
_FEWEST_ROWS, _FEWEST_PRODUCTS = 32, 2**26
_ROUNDER = 1.5 * 2**23  # a float32 sum with it is rounded, and has the integer in its low byte
_MOST_TERMS = 2**16  # whose sum int32 holds


def runs_in_integers(x: Tensor, bias: Tensor | None, spec: TensorSpec, grid: Grid) -> bool:
    return (
        spec.format_name == "sint8"
        and x.is_cpu
        and x.dtype == torch.float32
        and not (is_observed(x, bias) or needs_gradient(x, bias) or any_autocast())
        and spec.block_size == math.prod(spec.shape[1:]) <= _MOST_TERMS
        and grid.kind == "integers"
        and grid.highest - grid.lowest < 256
        and x.numel() > 0
        and backends.forced() != "reference"
    )


def is_large(x: Tensor, outputs: int, inputs: int) -> bool:
    """Whether a matmul gains from integers."""
    return x.numel() >= _FEWEST_ROWS * inputs and x.numel() * outputs >= _FEWEST_PRODUCTS


def _as_bytes(x: Tensor, grid: Grid, zero_point: int) -> Tensor | None:
    """The levels plus `zero_point`, modulo 256; or None if there is a NaN, which no byte holds."""
    scaled = (x / grid.scale).clamp_(grid.lowest, grid.highest)
    if math.isnan(scaled.sum()):
        return None
    codes = scaled.add_(_ROUNDER).view(torch.int32).to(torch.uint8)
    return codes.add_(zero_point % 256) if zero_point else codes


def integer_linear(
    x: Tensor, grid: Grid, weight: QuantizedTensor, bias: Tensor | None
) -> Tensor | None:
    """By kbit's matmul of signed bytes. What centres the levels is taken off with the bias."""
    shift = min(INT8_MAX - int(grid.highest), 0) + max(-128 - int(grid.lowest), 0)
    if (rows := _as_bytes(x.reshape(-1, x.shape[-1]), grid, shift)) is None:
        return None
    codes, scales = int8_codes(weight), block_scales(weight)
    if shift:
        sums = dispatch.int8_matmul(torch.ones_like(codes[:1]), codes, None)[0]
        excess = sums * scales * (shift * grid.scale)
        bias = -excess if bias is None else bias - excess
    ranges = x.new_full((len(rows),), grid.scale * INT8_MAX), scales * INT8_MAX
    scaling = Scaling(x.dtype, *ranges, bias, None, None)
    return dispatch.int8_matmul(rows.view(torch.int8), codes, scaling).view(*x.shape[:-1], -1)


def has_integer_convolution() -> bool:
    return bool(CPU_FEATURES.get("avx2") and torch.backends.mkldnn.is_available())


def fits(conv: Any, x: Tensor) -> bool:
    """Whether `x` is a batch that it can convolve. oneDNN does not check that."""
    if x.dim() != len(conv.stride) + 2 or x.shape[1] != conv.in_channels:
        return False
    sides = conv._reversed_padding_repeated_twice[::-1]
    axes = zip(x.shape[2:], sides[::2], sides[1::2], conv.kernel_size, conv.dilation, strict=True)
    return all(size + before + after > (taps - 1) * gap for size, before, after, taps, gap in axes)


@functools.cache
def _sums_in_32_bits() -> bool:
    """Without VNNI, oneDNN saturates each pair of products at 16 bits. It can be told to do so."""
    if not (CPU_FEATURES.get("avx512_vnni") or CPU_FEATURES.get("avx_vnni")):
        return False
    x, weight = (torch.full((16, 16, 1, 1), n, device="cpu") for n in (255, INT8_MAX))
    scales, grid = torch.ones(16, dtype=torch.float32, device="cpu"), Grid(0, 255)
    trial = _Kernel(weight.to(torch.int8), scales, grid, ([1, 1], [0, 0], [1, 1], 1), x.shape)
    return bool((trial(x.to(torch.uint8), None) == 16 * 255 * INT8_MAX).all())


class _Kernel:
    def __init__(
        self, codes: Tensor, scales: Tensor, grid: Grid, settings: Any, shape: Sequence[int]
    ) -> None:
        arrange, self._run = onednn_int8_convolution()
        self._input, self._settings = (grid.scale, -int(grid.lowest)), settings
        arranged = arrange(codes, scales, *self._input, *settings, shape)
        self._weight = arranged, scales, torch.zeros_like(scales, dtype=torch.int64)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        output = 1.0, 0, torch.float32, "none", list[float](), ""
        y: Tensor = self._run(x, *self._input, *self._weight, bias, *self._settings, *output)
        return y


class IntegerConvolution:
    """By oneDNN, which needs a copy of the codes in its own order."""

    def __init__(self, conv: Any, weight: QuantizedTensor, grid: Grid, shape: Sequence[int]):
        self._grid, self._padding = grid, None
        padding = conv.padding
        if conv.padding_mode != "zeros" or isinstance(padding, str):
            mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
            self._padding = conv._reversed_padding_repeated_twice, mode
            padding, shape = [0] * len(conv.stride), None  # type: ignore[assignment]
        parts = [codes := int8_codes(weight)]
        largest = max(-int(codes.min()), int(codes.max())) * (grid.highest - grid.lowest)
        if 2 * largest >= 2**15 and not _sums_in_32_bits():
            parts = [half := codes >> 1, codes - half]
        settings = conv.stride, padding, conv.dilation, conv.groups
        self._kernels = [_Kernel(p, block_scales(weight), grid, settings, shape) for p in parts]

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        padded = F.pad(x, *self._padding) if self._padding else x
        if (codes := _as_bytes(padded, self._grid, -int(self._grid.lowest))) is None:
            return None
        batch, channels, *sizes = codes.shape
        if codes.is_contiguous():
            codes = _transposed(codes.flatten(2)).view(batch, *sizes, channels).movedim(-1, 1)
        y = self._kernels[0](codes, bias)
        for kernel in self._kernels[1:]:
            y += kernel(codes, None)
        # oneDNN gives channels last, of which the caller's `view` may not be possible.
        if x.dim() > 3 and not x.is_contiguous() and x.movedim(1, -1).is_contiguous():
            return y
        return _transposed(y.movedim(1, -1).flatten(1, -2)).view(y.shape)


def _transposed(matrices: Tensor) -> Tensor:
    """`matrices.mT.contiguous()`, by an operator that is vectorised and up to ten times as fast."""
    batch, height, width = matrices.shape
    pixels = matrices.contiguous().view(batch, 1, 1, -1).movedim(-1, 1)
    return F.channel_shuffle(pixels, height).view(batch, width, height)
