"""Check a parameter, its gradient and its state when they change, and not in every step.

With a LoRA model's many small tensors, the Python around the kernel is most of a step. So the
usual step reads one property of all tensors at a time, in loops that run in C.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kbit.kernels.updates import Row
from kbit.ops import update
from kbit.ops.planning import guard
from kbit.optim.storage import HISTORY_KEY, Entry, Layout, Policy, Storage

_ABSENT = torch.empty(0, dtype=torch.uint8, device="cpu")
_dtype, _size, _kind, _row = map(operator.attrgetter, ("dtype", "nbytes", "kind", "row"))
_State = dict[str, list[Tensor]]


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
    wholes: Sequence[Tensor] = ()
    """The `DTensor`s, if the parameters are their shards."""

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
            work = update.Work(
                self.params, self.grads, states, rows, self.positions, histories, self.wholes
            )
            yield layout, work.select(indices), step


class _Guard:
    """Tells quickly that a whole roster is as it was. It too holds no tensor."""

    def __init__(self, roster: Roster, policy: Policy) -> None:
        params, grads, _, entries, self.facts, state, _ = roster
        self._check = guard([*params, *grads])
        self._rest = self._unguarded(params, entries, state, policy)

    @staticmethod
    def _unguarded(
        params: Sequence[Tensor], entries: Sequence[Entry], state: _State, policy: Policy
    ) -> tuple[Any, ...]:
        steps = {*map(type, map(dict.get, entries, repeat("step")))}
        held = [*chain(*state.values())]
        return policy, steps, [*map(id, held)], [*map(Tensor.data_ptr, chain(params, held))]

    def holds(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        entries: Sequence[Entry],
        state: _State,
        policy: Policy,
    ) -> bool:
        try:
            same = self._rest == self._unguarded(params, entries, state, policy)
        except (TypeError, RuntimeError):  # not a tensor with memory
            return False
        return same and bool(self._check(*params, *grads))


class Checker:
    def __init__(self) -> None:
        self.storage = Storage()
        self._signatures: dict[int, tuple[Any, ...]] = {}
        self._facts: dict[int, _Facts] = {}
        self._last: dict[int, _Guard] = {}  # these two go by a roster's first position
        self._previous: dict[int, list[int]] = {}

    def recall(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        positions: Sequence[int],
        entries: Sequence[Entry],
        policy: Policy,
    ) -> Roster | None:
        """What `roster` would give, if nothing has changed since the last step."""
        if not (last := self._last.get(positions[0])):
            return None
        state = _state_by_key(entries, policy)
        same = last.holds(params, grads, entries, state, policy)
        return Roster(params, grads, positions, entries, last.facts, state) if same else None

    def roster(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        positions: Sequence[int],
        entries: Sequence[Entry],
        policy: Policy,
    ) -> Roster:
        """State is created or converted where it needs to be."""
        state = _state_by_key(entries, policy)
        try:
            signatures = _signatures(params, grads, entries, state, policy)
        except (AttributeError, TypeError, RuntimeError):  # the full check says what is wrong
            signatures = [()] * len(params)
        ids = [*map(id, params)]
        if signatures != (before := [*map(self._signatures.get, ids)]):
            for index, (old, new) in enumerate(zip(before, signatures, strict=True)):
                if old != new:
                    self._check(params[index], grads[index], entries[index], policy)
            state = _state_by_key(entries, policy)
            signatures = _signatures(params, grads, entries, state, policy)
            self._signatures.update(zip(ids, signatures, strict=True))
        roster = Roster(
            params, grads, positions, entries, [*map(self._facts.__getitem__, ids)], state
        )
        for outdated in self._last.keys() & positions:
            del self._last[outdated]
        if ids == self._previous.get(positions[0]):  # so it is likely to recur
            self._last[positions[0]] = _Guard(roster, policy)
        self._previous[positions[0]] = ids
        return roster

    def _check(self, param: Tensor, grad: Tensor, entry: Entry, policy: Policy) -> None:
        self._signatures.pop(id(param), None)
        update.check_operands(param, grad)
        layout = policy.layout(param)
        self.storage.conform(param, entry, layout)
        row = update.row_for(param, grad, [entry[key] for key in layout.keys])
        kind = f"{param.device} {param.dtype} {grad.dtype} {layout.coded}"
        self._facts[id(param)] = _Facts(kind, layout, row)


def _state_by_key(entries: Sequence[Entry], policy: Policy) -> _State:
    parts = range(2 if policy.coded_from < torch.inf else 1)
    keys = [slot.keys[part] for part in parts for slot in policy.slots]
    return {
        key: [*map(dict.get, entries, repeat(key), repeat(_ABSENT))]
        for key in keys + [HISTORY_KEY] * policy.history
    }


def _signatures(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    entries: Sequence[Entry],
    state: _State,
    policy: Policy,
) -> list[tuple[Any, ...]]:
    """For each parameter, all that its `_Facts` depend on."""
    signatures = zip(
        repeat(policy),
        [type(entry.get("step")) for entry in entries],
        *(map(read, params) for read in (_dtype, _size, Tensor.is_contiguous, Tensor.data_ptr)),
        *(map(read, grads) for read in (_dtype, _size, Tensor.is_contiguous, Tensor.get_device)),
        *(map(read, grads) for read in (type, Tensor._is_zerotensor, Tensor.is_neg)),
        *(map(read, each) for each in state.values() for read in (_size, Tensor.data_ptr)),
        strict=False,
    )
    return [*signatures]
