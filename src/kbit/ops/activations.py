"""The switch that lets 4-bit matmuls on a CPU round their inputs to int8."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from kbit.formats.activations import Activations

_switch = ContextVar("kbit.int8_activations", default=False)
is_on = _switch.get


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
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False, not {enabled!r}")
    token = _switch.set(enabled)
    try:
        yield
    finally:
        _switch.reset(token)


def in_force(own: Activations) -> Activations:
    """A layer's own, unless the switch asks for more."""
    return own._replace(int8="group") if is_on() and not own.int8 else own
