"""Run single steps on tensors with any number of rows, into new tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kbit._torch import in_forward_mode, quick_apply
from kbit.kernels.dispatch import run_step
from kbit.kernels.interface import KERNEL_TYPES
from kbit.kernels.steps import AddNorm, Gate, GateGradient, Norm, NormGradient, Step
from kbit.ops.modes import is_observed, needs_gradient, readable

Curve = tuple[float, float]


def suits(x: Tensor, other: Tensor) -> bool:
    """Whether a kernel can take rows of the two together."""
    if is_observed(x, other) or in_forward_mode() or not x.numel():
        return False
    alike = (x.dtype, x.device, x.shape[-1]) == (other.dtype, other.device, other.shape[-1])
    return alike and x.dtype in KERNEL_TYPES and x.stride(-1) == other.stride(-1) == 1


def as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


def refuse_second_order() -> None:
    """For a backward pass that autograd cannot see into."""
    if torch.is_grad_enabled():
        raise RuntimeError("create_graph=True needs kbit.optimize(model, enabled=False)")


def _result(x: Tensor, step: Callable[[Tensor], Step]) -> Tensor:
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    run_step(step(as_rows(out)))
    return out


def gated(x: Tensor, up: Tensor, curve: Curve) -> Tensor:
    """It has no gradient."""
    return _result(x, lambda out: Gate(as_rows(x), as_rows(up), curve, out))


def gated_backward(x: Tensor, up: Tensor, curve: Curve, grad: Tensor) -> tuple[Tensor, ...]:
    """The result again, and the two gradients. The first takes the place of `grad`."""
    up_grad, out = torch.empty_like(grad), torch.empty_like(grad)
    run_step(GateGradient(as_rows(x), as_rows(up), curve, grad, grad, up_grad, out))
    return out, grad, up_grad


def normed(x: Tensor, norm: Norm) -> Tensor:
    """It has a gradient for `x` alone."""
    x = x.contiguous()
    return _with_gradient(x, norm) if needs_gradient(x, None) else _normed(x, norm)


def _normed(x: Tensor, norm: Norm) -> Tensor:
    return _result(x, lambda out: AddNorm(as_rows(x), norm, out))


def normed_backward(x: Tensor, norm: Norm, grad: Tensor) -> Tensor:
    return _result(x, lambda out: NormGradient(x, norm, grad, out))


class _Norm(torch.autograd.Function):
    """Keeps only its input, where the module's own code keeps a float32 copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm) -> Tensor:
        ctx.norm, ctx.shape = norm, x.shape
        ctx.save_for_backward(x)
        return _normed(x, norm)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_second_order()
        x, grad = (as_rows(readable(each)) for each in (*ctx.saved_tensors, grad))
        return normed_backward(x, ctx.norm, grad).view(ctx.shape), None


_with_gradient: Callable[..., Tensor] = quick_apply(_Norm)
