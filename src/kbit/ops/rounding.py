"""Fake quantization as one autograd node."""

from typing import Any

import torch
from torch import Tensor

from kbit.formats.grid import Grid
from kbit.formats.tensor import check_float_type
from kbit.kernels import dispatch
from kbit.kernels.interface import Rounding
from kbit.kernels.reference import rounding as reference
from kbit.ops.modes import is_observed, needs_gradient


def with_gain(how: Rounding, gain: Tensor | None, bounds: Tensor | None = None) -> Rounding:
    """`how`, with its scales times `exp(gain)` and its grid between `bounds`."""
    grid, block_size, scales, zeros = how
    if gain is not None and scales is not None:
        scales = scales * (gain if gain.dtype == torch.float32 else gain.float()).exp()
    return Rounding(_between(grid, bounds), block_size, scales, zeros)


def _between(grid: Grid, bounds: Any) -> Grid:
    """The reference takes tensors as a grid's ends, and reads neither."""
    return grid if bounds is None else Grid(bounds[0], bounds[1])


def _backend(x: Tensor, bounds: Tensor | None) -> Any:
    return dispatch if bounds is None and not is_observed(x) else reference


class _FakeQuantize(torch.autograd.Function):
    """It takes few arguments, since each costs time in both passes."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor | None, bounds: Tensor | None, rest: tuple[Any, ...]
    ) -> Tensor:
        x, (start, mask) = x.contiguous(), rest
        backend, how = _backend(x, bounds), with_gain(start, gain, bounds)
        ctx.save_for_backward(x, bounds, how.scales, how.zeros)
        ctx.options = start.grid, how.block_size, mask, None if backend is reference else backend
        y: Tensor = backend.fake_quantize(x, how)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (grid, block_size, mask, backend), needs = ctx.options, ctx.needs_input_grad
        if not (mask or needs[1] or needs[2]):
            return grad, None, None, None
        saved = ctx.saved_tensors  # a hook may hand them back with other strides
        x, bounds = saved[0].contiguous(), saved[1]
        scales, zeros = (t if t is None else t.contiguous() for t in saved[2:])
        how = Rounding(_between(grid, bounds), block_size, scales, zeros)
        if backend is None or torch.is_grad_enabled() or is_observed(grad):
            backend = reference  # only it can be differentiated again
        grad_x, sums = backend.fake_quantize_backward(grad.contiguous(), x, how, mask)
        grad_bounds = reference.bounds_gradient(grad, x, how) if needs[2] else None
        return grad_x, sums if needs[1] else None, grad_bounds, None


def _is_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def fake_quantize(
    x: Tensor,
    how: Rounding,
    gain: Tensor | None = None,
    bounds: Tensor | None = None,
    mask: bool = True,
) -> Tensor:
    """`x` rounded by `with_gain(how, gain, bounds)`, with straight-through gradients.

    Those of `gain` and `bounds` are as in Esser et al., "Learned Step Size Quantization", 2020.
    With `mask`, a value that was clipped gets no gradient.
    """
    check_float_type(x.dtype)
    if not x.numel():
        return x.clone()
    device = x.device
    if how.scales is not None and how.scales.device != device:
        raise ValueError(f"the values are on {device}, but their scales are on {how.scales.device}")
    if gain is not None and gain.device != device:
        raise ValueError(f"the values are on {device}, but their gain is on {gain.device}")
    if x.dim() > 3 and how.block_size == x.numel() and _is_channels_last(x):
        return fake_quantize(x.movedim(1, -1), how, gain, bounds, mask).movedim(-1, 1)
    y: Tensor
    if needs_gradient(x, gain):
        y = _FakeQuantize.apply(x, gain, bounds, (how, mask))  # type: ignore[no-untyped-call]
    else:
        y = _backend(x, bounds).fake_quantize(x.contiguous(), with_gain(how, gain, bounds))
    return y


def on_grid(x: Tensor, grid: Grid | None) -> Tensor:
    """`x` rounded under the grid's own scale, if there is one."""
    return x if grid is None else fake_quantize(x, Rounding(grid, x.numel()))


def in_fp8(x: Tensor) -> Tensor:
    """`x` rounded to E4M3 with a scale for each row. The gradient passes straight through."""
    check_float_type(x.dtype)
    if not x.numel():
        return x
    rounded = (reference.rounded_to_fp8 if is_observed(x) else dispatch.rounded_to_fp8)(x.detach())
    return rounded + (x - x.detach()) if needs_gradient(x, None) else rounded
