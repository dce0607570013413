"""The grouped matmul with a quantized stack of experts, and its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kbit._torch import any_autocast
from kbit.formats.tensor import TensorSpec, assemble, check_float_type
from kbit.kernels import dispatch
from kbit.kernels.interface import GroupedKernel, Grouping
from kbit.ops.activations import is_on
from kbit.ops.modes import autocast, is_observed, needs_gradient, readable
from kbit.ops.planning import contiguous, recall_guarded, remember_guarded
from kbit.ops.registry import compose, implement


def grouped_linear(
    x: Tensor, ids: Tensor, spec: TensorSpec, parts: list[Tensor], bias: Tensor | None, count: int
) -> Tensor:
    """`y[p] = x[p // k] @ weight[ids[p]].T + bias[ids[p]]`, where each row of `x` has `k` ids.

    The weight has the rows of `count` experts, one after the other. An id that names none of them
    gives zeros, which is how expert parallelism marks the experts of other devices.
    """
    if any_autocast():
        x = autocast(x)
    if bias is not None and bias.dtype != x.dtype:
        check_float_type(x.dtype)
        bias = bias.to(x.dtype)
    return _product(x, ids, spec, parts, bias, count, False)


def _product(x: Tensor, ids: Tensor, spec: TensorSpec, parts: Any, bias: Any, *how: Any) -> Tensor:
    """`how` is the count, and whether to multiply by each expert's matrix untransposed."""
    if is_observed(x, bias) or is_observed(ids):
        y: Tensor = torch.ops.kbit.grouped_linear(x, ids, [*parts], bias, *how, *spec)
        return y
    if needs_gradient(x, bias):
        return _with_gradient(x, bias, ids, spec, how, _run, *parts)
    return _run(x, ids, spec, parts, bias, *how)


def _checked_width(
    x: Tensor, ids: Tensor, shape: Sequence[int], codes: Tensor, bias: Any, count: int, back: bool
) -> int:
    """That of the result."""
    check_float_type(x.dtype)
    if len(shape) != 2 or count < 1 or shape[0] % count:
        raise ValueError(f"a weight of shape {tuple(shape)} is no stack of {count} experts")
    height = shape[0] // count
    taken, given = (height, shape[1]) if back else (shape[1], height)
    if x.dim() != 2 or x.shape[1] != taken:
        raise ValueError(f"the experts take rows of {taken}, but x has shape {tuple(x.shape)}")
    if ids.dtype != torch.int64:
        raise TypeError(f"the ids of experts must be int64, not {ids.dtype}")
    if ids.dim() != 1 or (ids.shape[0] % x.shape[0] if x.shape[0] else ids.shape[0]):
        raise ValueError(f"{len(x)} rows cannot share ids of shape {tuple(ids.shape)} evenly")
    if bias is not None and (bias.shape, bias.dtype) != ((count, given), x.dtype):
        raise ValueError(f"the bias must be {x.dtype}, and have shape {(count, given)}")
    for name, other in ("x", x), ("ids", ids), ("the bias", bias):
        if other is not None and other.device != codes.device:
            raise ValueError(f"{name} is on {other.device}, but the weight is on {codes.device}")
    return given


def _run(
    x: Tensor,
    ids: Tensor,
    spec: TensorSpec,
    parts: Sequence[Tensor],
    bias: Tensor | None,
    count: int,
    backward: bool,
) -> Tensor:
    tensors = (x, ids, *parts) if bias is None else (x, ids, *parts, bias)
    how = Grouping(count, ids.numel(), backward, is_on() and not backward)
    key = spec, how, x.numel(), x.get_device(), len(parts), bias is None
    planned: tuple[GroupedKernel, int] | None = recall_guarded(key, tensors)
    if planned is None:
        if not all(map(Tensor.is_contiguous, tensors)):
            bias = None if bias is None else readable(bias)
            given = x.contiguous(), ids.contiguous(), spec, contiguous(parts), bias
            return _run(*given, count, backward)
        weight = assemble(spec, parts, torch.float32)
        width = _checked_width(x, ids, weight.shape, weight.codes, bias, count, backward)
        planned = dispatch.plan_grouped(x, weight, how).kernel, width
        remember_guarded(key, tensors, planned)
    kernel, width = planned
    kernel(x, ids, parts, bias, out := x.new_empty(how.pairs, width))
    return out


def _run_operator(
    x: Tensor, ids: Tensor, spec: TensorSpec, parts: Any, bias: Tensor | None, *how: Any
) -> Tensor:
    return _forward(x, ids, parts, bias, *how, *spec)


class _Grouped(torch.autograd.Function):
    """Keeps the packed weight and the ids for the backward pass, which is the same product."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Any, ids: Tensor, spec: Any, how: Any, run: Any, *parts: Tensor
    ) -> Tensor:
        ctx.spec, ctx.how, ctx.rows = spec, how, x.shape[0]
        ctx.save_for_backward(ids, *parts)
        y: Tensor = run(x, ids, spec, parts, bias, *how)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ids, *parts), (count, backward), grad_x, grad_bias = ctx.saved_tensors, ctx.how, None, None
        if ctx.needs_input_grad[0]:
            grad_x = _product(grad, ids, ctx.spec, parts, None, count, not backward)
            if ids.shape[0] != ctx.rows:
                grad_x = grad_x.unflatten(0, (ctx.rows, ids.shape[0] // ctx.rows)).sum(1)
        if ctx.needs_input_grad[1]:
            is_own = ids == torch.arange(count, device=ids.device)[:, None]
            grad_bias = is_own.to(grad.dtype) @ grad
        return grad_x, grad_bias, *(None for _ in range(4 + len(parts)))


_with_gradient: Callable[..., Tensor] = _Grouped.apply


def _expansion(
    x: Tensor, ids: Tensor, parts: list[Tensor], bias: Any, count: int, backward: bool, *spec: Any
) -> Tensor:
    return _with_gradient(x, bias, ids, _as_spec(*spec), (count, backward), _run_operator, *parts)


def _kernel(
    x: Tensor, ids: Tensor, parts: list[Tensor], bias: Any, count: int, backward: bool, *spec: Any
) -> Tensor:
    return _run(x, ids, _as_spec(*spec), parts, bias, count, backward)


def _as_spec(name: str, block_size: int | None, nested: bool, shape: list[int]) -> TensorSpec:
    return TensorSpec(name, block_size, nested, tuple(shape))


def _for_tracing(
    x: Tensor, ids: Tensor, parts: list[Tensor], bias: Any, count: int, backward: bool, *spec: Any
) -> Tensor:
    width = _checked_width(x, ids, spec[-1], parts[0], bias, count, backward)
    return x.new_empty(ids.shape[0], width)


compose("grouped_linear", _expansion)
_forward = implement("grouped_linear_forward", _kernel, _for_tracing)
