"""What PyTorch's modes ask of a call: autocast, tracing and autograd."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kbit._torch import (
    has_dispatch_mode,
    has_function_mode,
    has_transform,
    in_forward_mode,
    is_tracing,
    is_zero_tensor,
)

_PLAIN = Tensor, torch.nn.Parameter


def autocast(x: Tensor) -> Tensor:
    """Autocast does not reach custom operators, so apply the rule that it has for `linear`."""
    kind = x.device.type
    eligible = x.is_floating_point() and x.dtype != torch.float64 and kind != "meta"
    is_on = eligible and torch.is_autocast_enabled(kind)
    return cast(x, torch.get_autocast_dtype(kind)) if is_on else x


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)` takes microseconds even if there is nothing to do."""
    return x if x.dtype is dtype else x.to(dtype)


def is_lazy(x: Tensor) -> bool:
    """Whether its values are not what its memory holds. Autograd makes zeros that have none."""
    return is_zero_tensor(x) or x.is_neg()


def readable(x: Tensor) -> Tensor:
    """`x` as a kernel can read it from its address."""
    return x.new_empty(x.shape).copy_(x) if is_lazy(x) else x.contiguous()


def is_observed(x: Tensor, bias: Tensor | None = None) -> bool:
    """Whether a tracer, mode or transform must see this call, which rules out the shortcut."""
    return bool(
        is_compiling()
        or type(x) not in _PLAIN
        or (bias is not None and type(bias) not in _PLAIN)
        or x.is_meta
        or is_lazy(x)
        or has_dispatch_mode()
        or has_function_mode()
        or has_transform()
        or is_tracing()
    )


def needs_gradient(x: Tensor, other: Tensor | None) -> bool:
    tracked = x.requires_grad or (other is not None and other.requires_grad)
    # Forward mode has no formula here. In the Function it raises, where a kernel would lose it.
    return (tracked and torch.is_grad_enabled()) or in_forward_mode()
