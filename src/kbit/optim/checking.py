"""Check a parameter, its gradient and its state when they change, and not in every step.

With a LoRA model's many small tensors, the Python around the kernel is most of a step.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from kbit.kernels.updates import Row
from kbit.ops import update
from kbit.optim.storage import HISTORY_KEY, Entry, Layout, Policy, Storage

_address, _size = Tensor.data_ptr, operator.attrgetter("nbytes")


class Checked(NamedTuple):
    """It holds no tensor, so that users may move, replace or free them."""

    signature: tuple[Any, ...]
    keys: Sequence[str]
    layout: Layout
    kind: str
    """Parameters of one kind can share a launch."""
    row: Row | None


class Checker:
    def __init__(self) -> None:
        self.storage = Storage()
        self._known: dict[int, Checked] = {}

    def open(
        self, param: Tensor, grad: Tensor, entry: Entry, policy: Policy
    ) -> tuple[Checked, list[Tensor]]:
        """What is known of `param`, and its state, which is created or converted if need be."""
        if policy.paged and param.is_cuda:
            self.storage.settle(param, entry)
        try:
            known = self._known[id(param)]
            state = [*map(entry.__getitem__, known.keys)]
            if known.signature == _signature(param, grad, entry, state, policy):
                return known, state
        except (KeyError, TypeError, RuntimeError):
            pass  # the full check says what is wrong
        update.check_operands(param, grad)
        layout = policy.layout(param)
        self.storage.conform(param, entry, layout)
        keys = [slot.keys[part] for part in range(1 + layout.coded) for slot in layout.slots]
        state = [entry[key] for key in keys]
        kind = f"{param.device} {param.dtype} {grad.dtype} {layout.coded}"
        signature = _signature(param, grad, entry, state, policy)
        known = Checked(signature, keys, layout, kind, update.row_for(param, grad, state))
        self._known[id(param)] = known
        return known, state


def _signature(
    param: Tensor, grad: Tensor, entry: Entry, state: Sequence[Tensor], policy: Policy
) -> tuple[Any, ...]:
    return (
        policy,
        param.data_ptr(),
        param.dtype,
        param.shape,
        param.is_contiguous(),
        type(grad),
        grad.dtype,
        grad.nbytes,
        grad.is_contiguous(),
        grad.get_device(),
        type(entry["step"]),
        policy.history and entry[HISTORY_KEY].device,
        *map(_address, state),
        *map(_size, state),
    )
