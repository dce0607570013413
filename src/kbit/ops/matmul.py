"""The matmul with a quantized weight, and its gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kbit._torch import any_autocast
from kbit.formats import QuantizedTensor
from kbit.formats.activations import WEIGHT_ONLY, Activations
from kbit.formats.tensor import TensorSpec, assemble, check_float_type, parts_of, spec_of
from kbit.kernels import dispatch
from kbit.kernels.interface import LinearKernel
from kbit.ops.activations import in_force, is_on
from kbit.ops.codec import dequantize_directly, dequantize_parts
from kbit.ops.modes import autocast, cast, is_lazy, is_observed, needs_gradient, readable
from kbit.ops.planning import contiguous, recall_guarded, remember_guarded
from kbit.ops.registry import compose, implement
from kbit.ops.rounding import in_fp8, on_grid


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
    """Compute `x @ weight.T + bias` with a quantized weight, as `F.linear` does with a plain one.

    It is weight-only, follows autocast, and gives gradients to `x` and `bias`.

    Args:
        x: The input, of shape `(..., in_features)`.
        weight: A quantized matrix of shape `(out_features, in_features)`.
        bias: A vector of shape `(out_features,)`.

    Returns:
        The output, of shape `(..., out_features)` and in the dtype of `x`.

    Raises:
        TypeError: `weight` is not a `QuantizedTensor`, or `x` is not floating-point.
        ValueError: The shapes or the devices do not match.

    Examples:
        >>> import kbit, torch
        >>> weight = kbit.quantize_tensor(torch.randn(8, 64), "nf4")
        >>> kbit.linear(torch.randn(3, 64), weight).shape
        torch.Size([3, 8])
    """
    if not isinstance(weight, QuantizedTensor):
        raise TypeError(f"expected a QuantizedTensor as weight, not {type(weight).__name__}")
    return linear_on_parts(x, spec_of(weight), parts_of(weight), bias)


def which_backend(x: Tensor, weight: QuantizedTensor) -> Route:
    """Say which kernels would compute a call of `linear` with the same arguments.

    Returns:
        A route, which prints as a short description. Its `backend` is the backend's name. Its
            `fused` is False if the weight is dequantized first, for PyTorch's own matmul. Its
            `int8_activations` says whether `kbit.int8_activations` takes effect.

    Raises:
        ValueError: The shapes or the devices do not match.
    """
    x = autocast(x)
    check_operands(x, weight.shape, weight.device, None)
    plan = dispatch.plan_linear(x, weight, in_force(WEIGHT_ONLY))
    return (_Int8Route if plan.int8_activations else Route)(plan.backend, plan.fused)


def linear_on_parts(
    x: Tensor,
    spec: TensorSpec,
    parts: list[Tensor],
    bias: Tensor | None,
    activations: Activations = WEIGHT_ONLY,
) -> Tensor:
    """`linear` for layers, which hold a weight as the parts that `assemble` takes."""
    casts, observed = any_autocast(), is_observed(x, bias)
    tracked = not observed and needs_gradient(x, bias)
    is_fp8 = activations.int8 == "fp8"
    if is_fp8 and (observed or activations.grid or (casts and autocast(x) is not x)):
        x, activations = in_fp8(x), activations._replace(int8=None)
    if activations.grid and (casts or observed or tracked):
        x, activations = on_grid(x, activations.grid), WEIGHT_ONLY
    if casts:
        x = autocast(x)
    if bias is not None and bias.dtype != x.dtype:
        check_float_type(x.dtype)
        bias = bias.to(x.dtype)
    if observed:
        y: Tensor = torch.ops.kbit.linear(x, parts, bias, *spec)
    elif tracked:
        run = _run_in_fp8 if activations.int8 == "fp8" else _run
        y = _with_gradient(x, bias, spec, run, *parts)
    else:
        y = _run(x, spec, parts, bias, activations)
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
    spec: TensorSpec,
    parts: Sequence[Tensor],
    bias: Tensor | None,
    activations: Activations = WEIGHT_ONLY,
) -> Tensor:
    tensors = (x, *parts) if bias is None else (x, *parts, bias)
    key = spec, activations, is_on(), x.numel(), x.get_device(), len(parts), bias is None
    kernel: LinearKernel | None = recall_guarded(key, tensors)
    if kernel is None:
        if not all(map(Tensor.is_contiguous, tensors)) or (bias is not None and is_lazy(bias)):
            bias = None if bias is None else readable(bias)
            return _run(x.contiguous(), spec, contiguous(parts), bias, activations)
        weight = assemble(spec, parts, torch.float32)
        check_operands(x, weight.shape, weight.device, bias)
        kernel = dispatch.plan_linear(x, weight, in_force(activations)).kernel
        remember_guarded(key, tensors, kernel)
    return kernel(x, parts, bias)


_run_in_fp8 = functools.partial(_run, activations=Activations(int8="fp8"))


def _run_operator(
    x: Tensor, spec: TensorSpec, parts: Sequence[Tensor], bias: Tensor | None
) -> Tensor:
    return _forward(x, parts, bias, *spec)


def input_gradient(grad: Tensor, spec: TensorSpec | None, parts: Sequence[Tensor]) -> Tensor:
    """`grad @ weight`. Without a spec, the one part is a float weight."""
    dtype = dispatch.dense_dtype(grad)
    decode = dequantize_parts if is_observed(grad) else dequantize_directly
    weight = decode(parts, *spec, dtype) if spec else cast(parts[0], dtype)
    return cast(cast(grad, dtype) @ weight, grad.dtype)


class _Linear(torch.autograd.Function):
    """Keeps only the packed weight for the backward pass: not `x`, and no dense copy."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, spec: TensorSpec, run: Any, *parts: Tensor
    ) -> Tensor:
        ctx.spec = spec
        ctx.save_for_backward(*parts)
        y: Tensor = run(x, spec, parts, bias)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts, grad_x, grad_bias = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            grad_x = input_gradient(grad, ctx.spec, parts)
        if ctx.needs_input_grad[1]:
            grad_bias = grad.sum_to_size(grad.shape[-1])
        return grad_x, grad_bias, None, None, *(None for _ in parts)


_with_gradient: Callable[..., Tensor] = _Linear.apply


def _linear(x: Tensor, parts: list[Tensor], bias: Tensor | None, *spec: Any) -> Tensor:
    return _with_gradient(x, bias, TensorSpec(*spec), _run_operator, *parts)


def _linear_forward(x: Tensor, parts: list[Tensor], bias: Tensor | None, *spec: Any) -> Tensor:
    format_name, block_size, nested, shape = spec
    return _run(x, TensorSpec(format_name, block_size, nested, tuple(shape)), parts, bias)


def _linear_forward_for_tracing(
    x: Tensor, parts: list[Tensor], bias: Tensor | None, *spec: Any
) -> Tensor:
    shape = TensorSpec(*spec).shape
    check_operands(x, shape, parts[0].device, bias)
    return x.new_empty((*x.shape[:-1], shape[0]))


compose("linear", _linear)
_forward = implement("linear_forward", _linear_forward, _linear_forward_for_tracing)
