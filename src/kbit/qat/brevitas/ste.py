"""Straight-through estimators: each has an op's value, and hands the gradient to `x` unchanged."""

import torch
from torch import Tensor

from kbit.qat.brevitas.functions import (
    binary_sign,
    dpu_round,
    round_to_zero,
    tensor_clamp,
    ternary_sign,
)


def _through(x: Tensor, value: Tensor) -> Tensor:
    """`value`, with the gradient of `x`.

    Arithmetic would lose infinities and the sign of zero, and an autograd Function would not
    survive `vmap` or tracing. So a copy of `x` is overwritten behind autograd's back.
    """
    if not x.is_floating_point():
        return value
    result = x.expand_as(value).clone()
    result.detach().copy_(value.detach())
    return result


def round_ste(x: Tensor) -> Tensor:
    """Round `x` to the nearest whole number, ties to even, with a straight-through gradient."""
    return _through(x, x.round())


def ceil_ste(x: Tensor) -> Tensor:
    """Round `x` up, with a straight-through gradient."""
    return _through(x, x.ceil())


def floor_ste(x: Tensor) -> Tensor:
    """Round `x` down, with a straight-through gradient."""
    return _through(x, x.floor())


def round_to_zero_ste(x: Tensor) -> Tensor:
    """`round_to_zero` with a straight-through gradient."""
    return _through(x, round_to_zero(x))


def dpu_round_ste(x: Tensor) -> Tensor:
    """`dpu_round` with a straight-through gradient."""
    return _through(x, dpu_round(x))


def binary_sign_ste(x: Tensor) -> Tensor:
    """`binary_sign` with a straight-through gradient."""
    return _through(x, binary_sign(x))


def ternary_sign_ste(x: Tensor) -> Tensor:
    """Return the sign of `x` as -1, 0 or 1, with a straight-through gradient. A NaN gives 0."""
    return _through(x, ternary_sign(x))


def tensor_clamp_ste(x: Tensor, min_val: Tensor, max_val: Tensor) -> Tensor:
    """`tensor_clamp` with a straight-through gradient. The bounds get none."""
    return _through(x, tensor_clamp(x, min_val, max_val))


def tensor_clamp_ste_(x: Tensor, min_val: Tensor, max_val: Tensor) -> Tensor:
    """`tensor_clamp_ste` in place. It overwrites `x`, even a parameter."""
    x.detach().copy_(tensor_clamp(x, min_val, max_val).detach())
    return x


def scalar_clamp_ste(x: Tensor, min_val: float, max_val: float) -> Tensor:
    """`tensor_clamp_ste` with numbers as bounds. If they cross, the upper one wins."""
    return _through(x, torch.clamp(x, min_val, max_val))


def scalar_clamp_min_ste(x: Tensor, min_val: float) -> Tensor:
    """`scalar_clamp_ste` with a lower bound only."""
    return _through(x, x.clamp_min(min_val))


def abs_binary_sign_grad(x: Tensor) -> Tensor:
    """Return the magnitude of `x`, with a gradient of 1 and not 0 at zero."""
    return _through(x * binary_sign(x), x.abs())


# Brevitas offers each under a second name.
round_ste_impl = round_ste
ceil_ste_impl = ceil_ste
floor_ste_impl = floor_ste
round_to_zero_ste_impl = round_to_zero_ste
dpu_round_ste_impl = dpu_round_ste
binary_sign_ste_impl = binary_sign_ste
ternary_sign_ste_impl = ternary_sign_ste
tensor_clamp_ste_impl = tensor_clamp_ste
tensor_clamp_ste_impl_ = tensor_clamp_ste_
scalar_clamp_ste_impl = scalar_clamp_ste
scalar_clamp_min_ste_impl = scalar_clamp_min_ste
abs_binary_sign_grad_impl = abs_binary_sign_grad
