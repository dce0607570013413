"""The switch that lets 4-bit matmuls on a CPU round their inputs to int8."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.grid import Grid
from kbit.kernels import dispatch
from kbit.kernels.interface import KERNEL_TYPES, LinearKernel, has_whole_runs

_switch = ContextVar("kbit.int8_activations", default=False)
is_on = _switch.get
# Plans read the switch only once it has been used, so that until then it costs a call nothing.
_was_used = False


@contextlib.contextmanager
def int8_activations(enabled: bool = True) -> Iterator[None]:
    """Within the block and in this thread, multiply 4-bit weights on a CPU in int8.

    That is faster, and adds an error of about 1% to each product: the input is rounded, with a
    scale for every 32 values, and so is the codebook. Gradients ignore the rounding. Other devices
    and formats are not affected, and `which_backend` says whether a call is.

    >>> import kbit, torch
    >>> x, weight = torch.ones(1, 64), kbit.quantize_tensor(torch.ones(8, 64), "nf4")
    >>> with kbit.int8_activations():
    ...     kbit.linear(x, weight).shape
    torch.Size([1, 8])
    """
    global _was_used
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False, not {enabled!r}")
    if enabled and not _was_used:
        _was_used = True
        dispatch.plans.clear()
    token = _switch.set(enabled)
    try:
        yield
    finally:
        _switch.reset(token)


def plan(x: Tensor, weight: QuantizedTensor) -> dispatch.Plan | None:
    """How the matmul runs when the switch is on, if that makes a difference."""
    if not (x.is_cpu and x.dtype in KERNEL_TYPES and x.numel() and weight.numel()):
        return None
    if weight.format.bits != 4 or weight.zeros is not None or not has_whole_runs(weight):
        return None
    name, backend = dispatch.pick("plan_int8_activations", x.device, 4)
    kernel = backend.plan_int8_activations(x, weight)
    return dispatch.Plan(name, name != "reference", kernel) if kernel else None


def with_switch(
    exact: LinearKernel, x: Tensor, weight: QuantizedTensor, grid: Grid | None
) -> LinearKernel:
    """A kernel that is `exact` while the switch is off. Any `grid` rounds `x` first."""
    found = plan(x, weight) if _was_used else None
    if found is None:
        return exact
    in_int8 = dispatch.after_rounding(found.kernel, x, grid) if grid else found.kernel

    def kernel(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        return (in_int8 if is_on() else exact)(x, parts, bias)

    return kernel
