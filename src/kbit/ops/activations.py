"""The switch that lets 4-bit matmuls on a CPU round their inputs to int8."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from kbit.formats.activations import Activations

_switch = ContextVar("kbit.int8_activations", default=False)
is_on = _switch.get


@contextlib.contextmanager
def int8_activations(enabled: bool = True) -> Iterator[None]:
    """Within a `with` block, multiply 4-bit weights on a CPU by int8 activations (W4A8).

    That is faster for batches and prompts, and adds an error of up to about 1% to each product: the
    input is rounded, with a scale for every 32 values (16 in NVFP4), and so is the codebook.
    Gradients ignore the rounding. Other threads, devices and formats are not affected, and
    `which_backend` says whether a call is.

    Args:
        enabled: False turns it off within an outer block that turned it on.

    Raises:
        TypeError: `enabled` is not a bool.

    Examples:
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
