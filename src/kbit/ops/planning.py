"""Check and plan a call once, and afterwards only look it up by its sizes, dtypes and devices.

With few rows, the Python around a kernel can easily take longer than the kernel.
"""

import operator
from collections.abc import Hashable, Sequence
from typing import TypeVar

from torch import Tensor

from kbit.kernels import dispatch

_Kernel = TypeVar("_Kernel")
_MAX_PLANS = 4096

describe = operator.attrgetter("dtype", "nbytes", "device")
"""All that a plan depends on in one of a weight's parts."""


def remember(key: Hashable, kernel: _Kernel) -> _Kernel:
    if len(dispatch.plans) >= _MAX_PLANS:
        dispatch.plans.clear()
    dispatch.plans[key] = kernel
    return kernel


def contiguous(parts: Sequence[Tensor]) -> Sequence[Tensor]:
    return parts if all(map(Tensor.is_contiguous, parts)) else [p.contiguous() for p in parts]
