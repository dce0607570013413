"""Linear layers' arithmetic with int8 activations: LLM.int8, SwitchBack and fully int8 training.

Each is an `Int8Recipe`, which says which of a layer's three matmuls run in int8 and how they scale.
"""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from kbit._torch import any_autocast, is_sharded
from kbit.formats.presets import INT8_MAX
from kbit.formats.tensor import TensorSpec, int8_spec
from kbit.kernels import dispatch
from kbit.kernels.dispatch import dense_dtype
from kbit.kernels.interface import LlmInt8Kernel, Scaling
from kbit.ops.codec import dequantize_parts
from kbit.ops.int8 import MAX_TERMS, quantize_rows, scaled_matmul
from kbit.ops.matmul import check_operands, linear_on_parts
from kbit.ops.modes import autocast, is_lazy, is_observed, needs_gradient
from kbit.ops.planning import recall_guarded, remember_guarded

Granularity = Literal["tensor", "vector", "minmax"]


class Int8Recipe(NamedTuple):
    """The forward matmul is always int8. A vector runs along the axis that a matmul sums over."""

    activations: Granularity = "vector"
    """For a matmul's left operand: the input, or the output's gradient."""
    weights: Granularity = "vector"
    """For its right operand, which is never `"minmax"`."""
    int8_input_grad: bool = False
    int8_weight_grad: bool = False
    keep_int8_input: bool = False
    """Save the input's codes for the backward pass, and not the input."""
    threshold: float = 0.0


class Operand(NamedTuple):
    """A matrix as `codes * scales / 127 + centres`, with a scale and a centre per row."""

    codes: Tensor
    scales: Tensor
    outliers: Tensor | None = None
    centres: Tensor | None = None


def quantize_operand(x: Tensor, granularity: Granularity, threshold: float = 0.0) -> Operand:
    if granularity == "vector" or not x.numel():
        return Operand(*quantize_rows(x, None, threshold))
    x = x.detach()
    if granularity == "tensor":
        largest = torch.linalg.vector_norm(x, torch.inf).float()
        return Operand(*quantize_rows(x, largest.expand(x.shape[0])))
    least, most = x.aminmax(dim=1)
    centres = least.float() / 2 + most.float() / 2
    return Operand(*quantize_rows(x - centres[:, None]), centres)


def dequantize_operand(operand: Operand, dtype: torch.dtype) -> Tensor:
    parts, spec = [operand.codes, operand.scales], int8_spec(operand.codes.shape)
    if operand.centres is None:
        return dequantize_parts(parts, *spec, dtype)
    return (operand.codes * (operand.scales / INT8_MAX)[:, None] + operand.centres[:, None]).to(
        dtype
    )


def _multiply(x: Tensor, a: Operand, b: Operand, bias: Tensor | None = None) -> Tensor:
    """`x @ b.T + bias`, where `a` is `x` quantized."""
    if a.centres is None:
        floats = None if a.outliers is None else x
        return scaled_matmul(
            a.codes, b.codes, Scaling(x.dtype, a.scales, b.scales, bias, floats, a.outliers)
        )
    bias = None if bias is None else bias.float()
    y = scaled_matmul(
        a.codes, b.codes, Scaling(torch.float32, a.scales, b.scales, bias, None, None)
    )
    y = torch.addcmul(y, a.centres[:, None], b.codes.sum(1) * (b.scales / INT8_MAX))
    return y if y.dtype == x.dtype else y.to(x.dtype)  # see `_like` in the reference's rounding


def _int8_product(left: Tensor, right: Tensor, recipe: Int8Recipe) -> Tensor:
    """`left @ right`, with both quantized for it."""
    return _multiply(
        left,
        quantize_operand(left, recipe.activations),
        quantize_operand(right.t(), recipe.weights),
    )


class _Int8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        master: Tensor | None,
        bias: Tensor | None,
        recipe: Int8Recipe,
        *operands: Any,
    ) -> Tensor:
        inputs, weight = Operand(*operands[:4]), Operand(*operands[4:])
        kept: tuple[Tensor | None, ...] = ()
        if master is not None and master.requires_grad:
            kept = inputs if recipe.keep_int8_input else (x,)
        ctx.recipe = recipe
        ctx.save_for_backward(
            *((master, None) if recipe.int8_input_grad and master is not None else weight[:2]),
            *kept,
        )
        return _multiply(x, inputs, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        recipe, (weight, scales, *kept) = ctx.recipe, ctx.saved_tensors
        grad_x = grad_weight = grad_bias = None
        dtype = dense_dtype(grad)
        if ctx.needs_input_grad[0]:
            if scales is not None:
                weight = dequantize_operand(Operand(weight, scales), dtype)
            if recipe.int8_input_grad:
                grad_x = _int8_product(grad, weight, recipe)
            else:
                grad_x = (grad.to(dtype) @ weight).to(grad.dtype)
        if ctx.needs_input_grad[1]:
            x = dequantize_operand(Operand(*kept), dtype) if recipe.keep_int8_input else kept[0]
            if recipe.int8_weight_grad:
                grad_weight = _int8_product(grad.t(), x, recipe)
            else:
                grad_weight = grad.t().to(dtype) @ x.to(dtype)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum(0)
        return grad_x, grad_weight, grad_bias, *[None] * 9


def int8_linear(
    x: Tensor, master: Tensor | None, weight: Operand, bias: Tensor | None, recipe: Int8Recipe
) -> tuple[Tensor, Tensor | None]:
    """`x @ weight.T + bias`, and the outlier columns. `master` gets the weight's gradient."""
    x, (height, width) = autocast(x), weight.codes.shape
    bias = None if bias is None else bias.to(x.dtype)
    check_operands(x, (height, width), weight.codes.device, bias)
    rows = x.reshape(math.prod(x.shape[:-1]), width)
    inputs = quantize_operand(rows, recipe.activations, recipe.threshold)
    if torch.compiler.is_compiling() or needs_gradient(x, master) or needs_gradient(x, bias):
        y: Tensor = _Int8Linear.apply(rows, master, bias, recipe, *inputs, *weight)  # type: ignore[no-untyped-call]
    else:
        y = _multiply(rows, inputs, weight, bias)
    return y.view(*x.shape[:-1], height), inputs.outliers


def has_few_rows(x: Tensor, width: int) -> bool:
    """Whether a frozen layer keeps its activations in float, which is faster and more exact.

    On a GPU that lasts longer, since the Python around LLM.int8's kernels outlasts them.
    """
    return x.numel() <= (512 if x.is_cuda else 64) * width


def frozen_int8_linear(
    x: Tensor, spec: TensorSpec, parts: list[Tensor], bias: Tensor | None, threshold: float
) -> tuple[Tensor, Tensor | None]:
    """LLM.int8 on a stored weight. With few rows there is no decomposition, and so no columns."""
    if has_few_rows(x, spec.shape[-1]) or is_sharded(parts[0]):  # that path refuses shards
        return linear_on_parts(x, spec, parts, bias), None
    codes, scales = parts
    if codes.dtype != torch.int8 or codes.shape != spec.shape:
        codes = codes.view(torch.int8).view(spec.shape)
    scales = scales.view(torch.float32) if scales.dtype == torch.int32 else scales
    if is_observed(x, bias) or any_autocast() or needs_gradient(x, bias):
        return int8_linear(x, None, Operand(codes, scales), bias, Int8Recipe(threshold=threshold))
    tensors = (x, codes, scales) if bias is None else (x, codes, scales, bias)
    key = spec, threshold, x.numel(), bias is None
    kernel: LlmInt8Kernel | None = recall_guarded(key, tensors)
    if kernel:
        return kernel(x, codes, scales, bias)
    result = int8_linear(x, None, Operand(codes, scales), bias, Int8Recipe(threshold=threshold))
    as_they_are = all(t.is_contiguous() and not is_lazy(t) for t in tensors)
    if as_they_are and (bias is None or bias.dtype == x.dtype) and 0 < x.shape[-1] <= MAX_TERMS:
        remember_guarded(key, tensors, dispatch.plan_llm_int8(x, len(codes), threshold))
    return result
