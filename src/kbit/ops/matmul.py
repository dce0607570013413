"""The matmul with a quantized weight, and its gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.grid import Grid
from kbit.formats.tensor import Layout, assemble, check_float_type, layout_of, parts_of
from kbit.kernels import dispatch
from kbit.kernels.interface import LinearKernel, Rounding
from kbit.ops import activations
from kbit.ops.modes import autocast, is_lazy, is_observed, needs_gradient, readable
from kbit.ops.planning import contiguous, recall_guarded, remember_guarded
from kbit.ops.registry import compose, implement
from kbit.ops.rounding import fake_quantize


class Route(NamedTuple):
    """What `which_backend` returns."""

    backend: str
    fused: bool
    """False if the backend dequantizes the weight for PyTorch's dense matmul."""

    @property
    def int8_activations(self) -> bool:
        """Whether `kbit.int8_activations` takes effect."""
        return False

    def __str__(self) -> str:
        route = self.backend if self.fused else f"{self.backend} + dense matmul"
        return f"{route}, int8 activations" if self.int8_activations else route


class _Int8Route(Route):
    int8_activations = True


def linear(x: Tensor, weight: QuantizedTensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` in `x`'s dtype, with gradients for `x` and `bias`.

    `x` has shape `(..., in_features)` and `weight` `(out_features, in_features)`.
    """
    if not isinstance(weight, QuantizedTensor):
        raise TypeError(f"expected a QuantizedTensor as weight, not {type(weight).__name__}")
    return linear_on_parts(x, layout_of(weight), parts_of(weight), bias)


def which_backend(x: Tensor, weight: QuantizedTensor) -> Route:
    """Say what would serve `linear(x, weight)`."""
    x = autocast(x)
    check_operands(x, weight.shape, weight.device, None)
    if activations.is_on() and (plan := activations.plan(x, weight)):
        return _Int8Route(plan.backend, plan.fused)
    plan = dispatch.plan_linear(x, weight)
    return Route(plan.backend, plan.fused)


def linear_on_parts(
    x: Tensor, layout: Layout, parts: list[Tensor], bias: Tensor | None, grid: Grid | None = None
) -> Tensor:
    """`linear` for layers, which hold a weight as the parts that `assemble` takes.

    With a `grid`, `x` is first rounded to it.
    """
    casts, observed = torch._C._is_any_autocast_enabled(), is_observed(x, bias)
    tracked = not observed and needs_gradient(x, bias)
    if grid and (casts or observed or tracked):
        x, grid = fake_quantize(x, Rounding(grid, x.numel())), None
    if casts:
        x = autocast(x)
    if bias is not None and bias.dtype != x.dtype:
        check_float_type(x.dtype)
        bias = bias.to(x.dtype)
    if observed:
        y: Tensor = torch.ops.kbit.linear(x, parts, bias, *layout)
    elif tracked:
        y = _with_gradient(x, bias, layout, _run, *parts)
    else:
        y = _run(x, layout, parts, bias, grid)
    return y


def check_operands(
    x: Tensor, shape: Sequence[int], device: torch.device, bias: Tensor | None
) -> None:
    check_float_type(x.dtype)
    if len(shape) != 2:
        raise ValueError(f"the weight must have 2 dimensions, but has shape {tuple(shape)}")
    if x.dim() == 0 or x.shape[-1] != shape[1]:
        raise ValueError(f"the weight takes {shape[1]} features, but x has shape {tuple(x.shape)}")
    if x.device != device:
        raise ValueError(f"x is on {x.device}, but the weight is on {device}")
    if bias is not None and (bias.shape, bias.dtype, bias.device) != ((shape[0],), x.dtype, device):
        raise ValueError(
            f"the bias must have shape ({shape[0]},) and be {x.dtype} on {device}, "
            f"but has shape {tuple(bias.shape)} and is {bias.dtype} on {bias.device}"
        )


def _run(
    x: Tensor,
    layout: Layout,
    parts: Sequence[Tensor],
    bias: Tensor | None,
    grid: Grid | None = None,
) -> Tensor:
    tensors = (x, *parts) if bias is None else (x, *parts, bias)
    key = layout, grid, x.numel(), x.get_device(), len(parts), bias is None  # quick to hash
    kernel: LinearKernel | None = recall_guarded(key, tensors)
    if kernel is None:
        if not all(map(Tensor.is_contiguous, tensors)) or (bias is not None and is_lazy(bias)):
            bias = None if bias is None else readable(bias)
            return _run(x.contiguous(), layout, contiguous(parts), bias, grid)
        kernel = _plan(x, assemble(layout, parts, torch.float32), bias, grid)
        remember_guarded(key, tensors, kernel)
    return kernel(x, parts, bias)


def _plan(
    x: Tensor, weight: QuantizedTensor, bias: Tensor | None, grid: Grid | None
) -> LinearKernel:
    check_operands(x, weight.shape, weight.device, bias)
    rounds = dispatch.plan_rounded_linear(x, weight, grid) if grid else None
    return activations.with_switch(
        rounds or dispatch.plan_linear(x, weight).kernel, x, weight, grid
    )


def _run_operator(
    x: Tensor, layout: Layout, parts: Sequence[Tensor], bias: Tensor | None
) -> Tensor:
    y: Tensor = torch.ops.kbit.linear_forward(x, parts, bias, *layout)
    return y


class _Linear(torch.autograd.Function):
    """Keeps only the packed weight for the backward pass: not `x`, and no dense copy."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, layout: Layout, run: Any, *parts: Tensor
    ) -> Tensor:
        ctx.layout = layout
        ctx.save_for_backward(*parts)
        y: Tensor = run(x, layout, parts, bias)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts, grad_x, grad_bias = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            dtype = dispatch.dense_dtype(grad)
            weight = torch.ops.kbit.dequantize(parts, *ctx.layout, dtype)
            grad_x = (grad.to(dtype) @ weight).to(grad.dtype)
        if ctx.needs_input_grad[1]:
            grad_bias = grad.sum_to_size(grad.shape[-1])
        return grad_x, grad_bias, None, None, *(None for _ in parts)


_with_gradient: Callable[..., Tensor] = _Linear.apply


def _linear(x: Tensor, parts: list[Tensor], bias: Tensor | None, *layout: Any) -> Tensor:
    return _with_gradient(x, bias, Layout(*layout), _run_operator, *parts)


def _linear_forward(x: Tensor, parts: list[Tensor], bias: Tensor | None, *layout: Any) -> Tensor:
    format_name, block_size, nested, shape = layout
    return _run(x, Layout(format_name, block_size, nested, tuple(shape)), parts, bias)


def _linear_forward_for_tracing(
    x: Tensor, parts: list[Tensor], bias: Tensor | None, *layout: Any
) -> Tensor:
    shape = Layout(*layout).shape
    check_operands(x, shape, parts[0].device, bias)
    return x.new_empty((*x.shape[:-1], shape[0]))


compose("linear", _linear)
implement("linear_forward", _linear_forward, _linear_forward_for_tracing)
