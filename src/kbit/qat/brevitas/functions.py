"""Signs, roundings, clamps and integer ranges, with their true gradients."""

import torch
from torch import Tensor


def identity(x: Tensor) -> Tensor:
    return x


def binary_sign(x: Tensor) -> Tensor:
    """1 where `x >= 0`, and otherwise -1, also for a NaN. The result has no gradient."""
    return (x >= 0).to(x.dtype if x.dtype.is_signed else torch.int8) * 2 - 1


def ternary_sign(x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def round_to_zero(x: Tensor) -> Tensor:
    """Drop the fraction. Both zeros give 0.0."""
    return x.masked_fill(x == 0, 0).trunc()


def dpu_round(x: Tensor) -> Tensor:
    """Round to the nearest whole number: a negative tie up, and a positive one to even."""
    return torch.where(x - x.trunc() == -0.5, x.ceil(), x.round())


def tensor_clamp(x: Tensor, min_val: Tensor, max_val: Tensor) -> Tensor:
    """Apply the upper bound and then the lower. A bound that is crossed takes the gradient."""
    if x.is_floating_point():
        min_val, max_val = min_val.to(x.dtype), max_val.to(x.dtype)
    capped = torch.where(x > max_val, max_val, x)
    return torch.where(capped < min_val, min_val, capped)


def tensor_clamp_(x: Tensor, min_val: Tensor, max_val: Tensor) -> Tensor:
    """`tensor_clamp` in place, for a tensor that needs no gradient."""
    if x.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("tensor_clamp_ has no gradient; use tensor_clamp or tensor_clamp_ste_")
    return x.copy_(tensor_clamp(x, min_val, max_val))


def max_int(signed: bool, narrow_range: bool, bit_width: Tensor) -> Tensor:
    """The highest level. A narrow range without a sign gives up its last one."""
    highest: Tensor = 2 ** (bit_width - 1) - 1 if signed else 2**bit_width - 1 - int(narrow_range)
    return highest


def min_int(signed: bool, narrow_range: bool, bit_width: Tensor) -> Tensor:
    """The lowest level. A narrow range with a sign is symmetric."""
    lowest: Tensor = int(narrow_range) - 2 ** (bit_width - 1) if signed else 0 * bit_width
    return lowest
