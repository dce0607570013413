"""Check and plan a call once, and afterwards only look it up by its sizes, dtypes and devices.

With few rows, the Python around a kernel can easily take longer than the kernel.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from kbit._torch import TensorGuards
from kbit.kernels import backends
from kbit.ops.modes import is_lazy

_Kernel = TypeVar("_Kernel")
_MAX_PLANS = 4096
_MAX_VARIANTS = 32  # of calls with one key: other shapes or dtypes, tracked or not

describe = operator.attrgetter("dtype", "nbytes", "device")
"""All that a plan depends on in one of a weight's parts."""


def remember(key: Hashable, kernel: _Kernel) -> _Kernel:
    if len(backends.plans) >= _MAX_PLANS:
        backends.plans.clear()
    backends.plans[key] = kernel
    return kernel


def recall_guarded(key: Hashable, tensors: Sequence[Tensor]) -> Any:
    """The kernel that was planned for such tensors, or None. A key must tell their number."""
    for holds, kernel in backends.plans.get(key, ()):
        if holds(*tensors):
            return kernel
    return None


def remember_guarded(key: Hashable, tensors: Sequence[Tensor], kernel: Any) -> None:
    remember(key, [(guard(tensors), kernel), *backends.plans.get(key, ())][:_MAX_VARIANTS])


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test that as many other tensors have these types, dtypes, devices, sizes and strides.

    It may be stricter than that, as about `requires_grad`. It holds no tensor.
    """
    if TensorGuards is None:
        expected = [*map(_signature, tensors)]
        return lambda *others: [*map(_signature, others)] == expected
    sizes, strides = [[*tensor.shape] for tensor in tensors], [*map(_strides, tensors)]
    guards = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    check: Callable[..., bool] = guards.check
    return check


def _strides(tensor: Tensor) -> list[int | None]:
    """Those that matter."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride if size > 1 else None for size, stride in pairs]


def _signature(tensor: Tensor) -> tuple[object, ...]:
    strides = _strides(tensor) if tensor.layout == torch.strided else None
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, strides, is_lazy(tensor)


def contiguous(parts: Sequence[Tensor]) -> Sequence[Tensor]:
    return parts if all(map(Tensor.is_contiguous, parts)) else [p.contiguous() for p in parts]
