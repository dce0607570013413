"""The keys of a parameter's entry in `optimizer.state`, as bitsandbytes has them.

An entry has `step`, and for each moment `state<n>` in the parameter's shape. If that is uint8,
`absmax<n>` has a scale for every 256 values and `qmap<n>` the table.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kbit.formats.blocks import ceil_div
from kbit.formats.moments import MOMENT_BLOCK, scale_count
from kbit.layouts.untrusted import CheckpointError

Entry = dict[str, Any]
HISTORY_KEY = "gnorm_vec"
_OLD_BLOCK = 2048  # of bitsandbytes before 0.44


class Slot(NamedTuple):
    """A moment that an optimizer keeps, or several that are stacked under one key."""

    number: int
    torch_name: str | None
    """Its key in the state of the `torch.optim` twin."""
    divisor: bool = False
    when: str | None = None
    """The setting that turns it on."""
    stacked: int = 0
    initial: str | None = None
    """The setting that it starts at, if not at zero."""

    @property
    def keys(self) -> tuple[str, str, str]:
        return f"state{self.number}", f"absmax{self.number}", f"qmap{self.number}"

    def shapes(self, param: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of its values, and of its scales."""
        rows = (self.stacked,) if self.stacked else ()
        return (*rows, *param.shape), (*rows, scale_count(param))


def checked(entry: Entry, key: str, *shapes: tuple[int, ...], codes: bool = False) -> Tensor:
    tensor = entry.get(key)
    if type(tensor) is not Tensor or tensor.layout != torch.strided:
        raise CheckpointError(f"{key} {'is no plain tensor' if key in entry else 'is missing'}")
    if tensor.shape not in shapes:
        raise CheckpointError(f"{key} has shape {tuple(tensor.shape)}, not {shapes[0]}")
    if not (tensor.is_floating_point() or (codes and tensor.dtype == torch.uint8)):
        raise CheckpointError(f"{key} cannot be {tensor.dtype}")
    return tensor.detach() if tensor.requires_grad else tensor


def stored(
    param: Tensor, entry: Entry, slot: Slot, loading: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A slot's checked values, its scales for blocks of 256 however they were stored, its table."""
    (values_key, scales_key, table_key), (shape, scales_shape) = slot.keys, slot.shapes(param)
    values = checked(entry, values_key, shape, codes=True)
    if values.dtype != torch.uint8:
        if scales_key in entry:
            raise CheckpointError(f"{values_key} has scales, but was cast to {values.dtype}")
        return values, None, None
    *rows, blocks = scales_shape
    old_shape = (*rows, ceil_div(param.numel(), _OLD_BLOCK))
    scales = checked(entry, scales_key, scales_shape, old_shape if loading else scales_shape)
    if scales.shape != scales_shape:
        scales = scales.repeat_interleave(_OLD_BLOCK // MOMENT_BLOCK, -1)[..., :blocks]
    return values, scales, checked(entry, table_key, (256,))
