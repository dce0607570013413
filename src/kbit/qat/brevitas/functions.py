"""Signs, roundings, clamps and integer ranges, with their true gradients."""

import torch
from torch import Tensor


def identity(x: Tensor) -> Tensor:
    """Return `x` itself."""
    return x


def binary_sign(x: Tensor) -> Tensor:
    """Return 1 where `x` is 0 or more, and otherwise -1, also for a NaN. It has no gradient."""
    return (x >= 0).to(x.dtype if x.dtype.is_signed else torch.int8) * 2 - 1


def ternary_sign(x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def round_to_zero(x: Tensor) -> Tensor:
    """Round `x` toward zero. Both zeros give 0.0."""
    return x.masked_fill(x == 0, 0).trunc()


def dpu_round(x: Tensor) -> Tensor:
    """Round `x` to the nearest whole number: a negative tie up, and a positive one to even."""
    return torch.where(x - x.trunc() == -0.5, x.ceil(), x.round())


def tensor_clamp(x: Tensor, min_val: Tensor, max_val: Tensor) -> Tensor:
    """Clamp a tensor between bounds that may be learned. A bound that is crossed gets the gradient.

    Args:
        x: The values.
        min_val: The lower bound, which wins if the bounds cross.
        max_val: The upper bound.

    Returns:
        The clamped values.
    """
    if x.is_floating_point():
        min_val, max_val = min_val.to(x.dtype), max_val.to(x.dtype)
    capped = torch.where(x > max_val, max_val, x)
    return torch.where(capped < min_val, min_val, capped)


def tensor_clamp_(x: Tensor, min_val: Tensor, max_val: Tensor) -> Tensor:
    """`tensor_clamp` in place. It raises a `RuntimeError` if `x` needs a gradient."""
    if x.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("tensor_clamp_ has no gradient; use tensor_clamp or tensor_clamp_ste_")
    return x.copy_(tensor_clamp(x, min_val, max_val))


def max_int(signed: bool, narrow_range: bool, bit_width: Tensor) -> Tensor:
    """Compute the highest level of an integer format.

    Args:
        signed: Whether there are negative levels.
        narrow_range: Give up one level: the lowest if signed, and otherwise the highest.
        bit_width: The number of bits.

    Returns:
        The level, such as 127 for 8 signed bits.
    """
    highest: Tensor = 2 ** (bit_width - 1) - 1 if signed else 2**bit_width - 1 - int(narrow_range)
    return highest


def min_int(signed: bool, narrow_range: bool, bit_width: Tensor) -> Tensor:
    """Compute the lowest level of an integer format, from the arguments of `max_int`."""
    lowest: Tensor = int(narrow_range) - 2 ** (bit_width - 1) if signed else 0 * bit_width
    return lowest
