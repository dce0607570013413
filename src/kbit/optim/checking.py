"""Check a parameter, its gradient and its state when they change, and not in every step.

With a LoRA model's many small tensors, the Python around the kernel is most of a step. So the
usual step reads one property of all tensors at a time, in loops that run in C.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kbit.kernels.updates import Row
from kbit.ops import update
from kbit.optim.storage import HISTORY_KEY, Entry, Layout, Policy, Storage

_ABSENT = torch.empty(0, dtype=torch.uint8, device="cpu")
_dtype, _size, _kind, _row = map(operator.attrgetter, ("dtype", "nbytes", "kind", "row"))
_Columns = list[list[Any]]


class _Facts(NamedTuple):
    """It holds no tensor, so that users may move, replace or free them."""

    kind: str
    """Parameters of one kind can share a launch."""
    layout: Layout
    row: Row | None


class Roster(NamedTuple):
    """Checked parameters with the same settings. All but `state` have an item for each."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    positions: Sequence[int]
    entries: Sequence[Entry]
    facts: Sequence[_Facts]
    state: dict[str, list[Tensor]]

    def advance(self) -> Iterator[tuple[Layout, update.Work, int]]:
        """Count a step, and give the work for each launch with its step's number."""
        steps = [entry["step"] + 1 for entry in self.entries]
        for entry, step in zip(self.entries, steps, strict=True):
            entry["step"] = step
        kinds, rows = ([*map(read, self.facts)] for read in (_kind, _row))
        launches: dict[tuple[str, int], Any] = defaultdict(list)
        if len({*kinds}) == len({*steps}) == 1:
            launches[kinds[0], steps[0]] = range(len(steps))
        else:
            for index, key in enumerate(zip(kinds, steps, strict=True)):
                launches[key].append(index)
        for (_, step), indices in launches.items():
            layout = self.facts[indices[0]].layout
            parts = [self.state[key] for key in layout.keys]
            states = [*zip(*parts, strict=True)] if parts else [()] * len(rows)
            histories = self.state.get(HISTORY_KEY, ())
            work = update.Work(self.params, self.grads, states, rows, self.positions, histories)
            yield layout, work.select(indices), step


class Checker:
    def __init__(self) -> None:
        self.storage = Storage()
        self._signatures: dict[int, tuple[Any, ...]] = {}
        self._facts: dict[int, _Facts] = {}
        self._last: dict[int, tuple[Policy, _Columns, list[_Facts]]] = {}  # by first position

    def roster(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        positions: Sequence[int],
        entries: Sequence[Entry],
        policy: Policy,
    ) -> Roster:
        """State is created or converted where it needs to be."""
        try:
            state, columns = _survey(params, grads, entries, policy)
        except (AttributeError, TypeError, RuntimeError):  # the full check says what is wrong
            state, columns = {}, [[None] * len(params)]
        last = self._last.get(positions[0])
        if last is None or last[:2] != (policy, columns):
            for index, signature in enumerate(zip(repeat(policy), *columns)):
                if signature != self._signatures.get(id(params[index])):
                    self._check(params[index], grads[index], entries[index], policy)
            state, columns = _survey(params, grads, entries, policy)
            self._signatures.update(zip(columns[0], zip(repeat(policy), *columns), strict=True))
            last = policy, columns, [*map(self._facts.__getitem__, columns[0])]
            for outdated in self._last.keys() & positions:
                del self._last[outdated]
            self._last[positions[0]] = last
        return Roster(params, grads, positions, entries, last[2], state)

    def _check(self, param: Tensor, grad: Tensor, entry: Entry, policy: Policy) -> None:
        self._signatures.pop(id(param), None)
        update.check_operands(param, grad)
        layout = policy.layout(param)
        self.storage.conform(param, entry, layout)
        row = update.row_for(param, grad, [entry[key] for key in layout.keys])
        kind = f"{param.device} {param.dtype} {grad.dtype} {layout.coded}"
        self._facts[id(param)] = _Facts(kind, layout, row)


def _survey(
    params: Sequence[Tensor], grads: Sequence[Tensor], entries: Sequence[Entry], policy: Policy
) -> tuple[dict[str, list[Tensor]], _Columns]:
    """The state by key, and all that `_Facts` depend on, with the parameters' ids first."""
    parts = range(2 if policy.coded_from < torch.inf else 1)
    keys = [slot.keys[part] for part in parts for slot in policy.slots]
    state = {
        key: [entry.get(key, _ABSENT) for entry in entries]
        for key in keys + [HISTORY_KEY] * policy.history
    }
    columns: tuple[Iterable[Any], ...] = (
        map(id, params),
        [type(entry.get("step")) for entry in entries],
        *(map(read, params) for read in (_dtype, _size, Tensor.is_contiguous, Tensor.data_ptr)),
        *(map(read, grads) for read in (_dtype, _size, Tensor.is_contiguous, Tensor.get_device)),
        *(map(read, grads) for read in (type, Tensor._is_zerotensor, Tensor.is_neg)),
        *(map(read, each) for each in state.values() for read in (_size, Tensor.data_ptr)),
    )
    return state, [*map(list, columns)]
