"""Check a parameter, its gradient and its state when they change, and not in every step.

With a LoRA model's many small tensors, the Python around the kernel is most of a step. So the
usual step reads one property of all tensors at a time, in loops that run in C.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kbit._torch import is_zero_tensor
from kbit.kernels.update_args import Row
from kbit.layouts.moments import HISTORY_KEY, Entry
from kbit.ops import update
from kbit.ops.planning import guard
from kbit.optim.state.storage import Policy, Storage

_ABSENT = torch.empty(0, dtype=torch.uint8, device="cpu")
_dtype, _size = map(operator.attrgetter, ("dtype", "nbytes"))
_step, _history = map(operator.itemgetter, ("step", HISTORY_KEY))
_call = getattr(operator, "call", lambda function, argument: function(argument))  # from 3.11 on
_Reader = Callable[[Entry], Sequence[Tensor]]


class Members(NamedTuple):
    """Parameters that have gradients, with their places in the optimizer and their state."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    positions: Sequence[int]
    entries: Sequence[Entry]


class _Facts:
    """What is known of a roster's parameters.

    It holds no tensor, so that users may move, replace or free them.
    """

    def __init__(self, each: Sequence[tuple[str, Policy, _Reader, Row | None]]) -> None:
        # Parameters of one kind can share a launch.
        self.kinds, self.policies, self.readers, self.rows = zip(*each, strict=True)
        self.of_one_kind = len({*self.kinds}) == 1

    def roster(self, members: Members) -> "Roster":
        params, grads, positions, entries = members
        states = [*map(_call, self.readers, entries)]
        histories = [*map(_history, entries)] if self.policies[0].history else ()
        work = update.Work(params, grads, states, self.rows, positions, histories)
        return Roster(work, entries, [*map(_step, entries)], self)


class Roster(NamedTuple):
    """Checked parameters with the same settings."""

    work: update.Work
    entries: Sequence[Entry]
    steps: list[int]
    """How many each has taken."""
    facts: _Facts

    def advance(self) -> Iterator[tuple[Policy, update.Work, int]]:
        """Count a step, and give the work for each launch with its step's number."""
        work, entries, steps, facts = self
        for entry, step in zip(entries, steps, strict=True):
            entry["step"] = step + 1
        launches: dict[tuple[str, int], Any] = defaultdict(list)
        if facts.of_one_kind and steps.count(steps[0]) == len(steps):
            launches[facts.kinds[0], steps[0]] = range(len(steps))
        else:
            for index, key in enumerate(zip(facts.kinds, steps, strict=True)):
                launches[key].append(index)
        for (_, step), indices in launches.items():
            yield facts.policies[indices[0]], work.select(indices), step + 1


class _Guard:
    """Tells quickly that a whole roster is as it was. It too holds no tensor."""

    def __init__(self, roster: Roster, policy: Policy) -> None:
        self.facts, self.policy = roster.facts, policy
        self._check = guard([*roster.work.params, *roster.work.grads])
        self._rest = self._unguarded(roster)

    @staticmethod
    def _unguarded(roster: Roster) -> tuple[Any, ...]:
        work = roster.work
        held = [*chain.from_iterable(work.states), *work.histories]
        addresses = [*map(Tensor.data_ptr, chain(work.params, held))]
        return {*map(type, roster.steps)}, [*map(_size, held)], addresses

    def holds(self, roster: Roster) -> bool:
        params, grads, *_ = roster.work
        return self._rest == self._unguarded(roster) and bool(self._check(*params, *grads))


class Checker:
    def __init__(self) -> None:
        self.storage = Storage()
        self._signatures: dict[int, tuple[Any, ...]] = {}
        self._facts: dict[int, tuple[str, Policy, _Reader, Row | None]] = {}
        self._last: dict[int, _Guard] = {}  # these two go by a roster's first position
        self._previous: dict[int, list[int]] = {}

    def recall(self, members: Members, policy: Policy) -> Roster | None:
        """What `roster` would give, if nothing has changed since the last step."""
        last = self._last.get(members.positions[0])
        if not last or last.policy != policy or len(members.params) != len(last.facts.rows):
            return None
        try:
            roster = last.facts.roster(members)
            return roster if last.holds(roster) else None
        except (KeyError, AttributeError, TypeError, RuntimeError):  # state is missing, or odd
            return None

    def roster(self, members: Members, policy: Policy) -> Roster:
        """State is created or converted where it needs to be."""
        params, grads, positions, entries = members
        try:
            signatures = _signatures(members, policy)
        except (AttributeError, TypeError, RuntimeError):  # the full check says what is wrong
            signatures = [()] * len(params)
        ids = [*map(id, params)]
        if signatures != (before := [*map(self._signatures.get, ids)]):
            for index, (old, new) in enumerate(zip(before, signatures, strict=True)):
                if old != new:
                    self._check(params[index], grads[index], entries[index], policy)
            signatures = _signatures(members, policy)
            self._signatures.update(zip(ids, signatures, strict=True))
        facts = _Facts([*map(self._facts.__getitem__, ids)])
        roster = facts.roster(members)
        for outdated in self._last.keys() & positions:
            del self._last[outdated]
        if ids == self._previous.get(positions[0]):  # so it is likely to recur
            self._last[positions[0]] = _Guard(roster, policy)
        self._previous[positions[0]] = ids
        return roster

    def _check(self, param: Tensor, grad: Tensor, entry: Entry, policy: Policy) -> None:
        self._signatures.pop(id(param), None)
        update.check_operands(param, grad)
        policy = policy.applied_to(param)
        self.storage.conform(param, entry, policy)
        read = _reader(*policy.keys)
        kind = f"{param.device} {param.dtype} {grad.dtype} {policy.coded}"
        self._facts[id(param)] = kind, policy, read, update.row_for(param, grad, read(entry))


@functools.cache
def _reader(*keys: str) -> _Reader:
    return operator.itemgetter(*keys) if len(keys) > 1 else lambda entry: [entry[k] for k in keys]


def _signatures(members: Members, policy: Policy) -> list[tuple[Any, ...]]:
    """For each parameter, all that its `_Facts` depend on."""
    params, grads, _, entries = members
    parts = range(2 if policy.coded_from < torch.inf else 1)
    keys = [slot.keys[part] for part in parts for slot in policy.slots]
    keys += [HISTORY_KEY] * policy.history
    state = [[*map(dict.get, entries, repeat(key), repeat(_ABSENT))] for key in keys]
    signatures = zip(
        repeat(policy),
        [type(entry.get("step")) for entry in entries],
        *(map(read, params) for read in (_dtype, _size, Tensor.is_contiguous, Tensor.data_ptr)),
        *(map(read, grads) for read in (_dtype, _size, Tensor.is_contiguous, Tensor.get_device)),
        *(map(read, grads) for read in (type, is_zero_tensor, Tensor.is_neg)),
        *(map(read, each) for each in state for read in (_size, Tensor.data_ptr)),
        strict=False,
    )
    return [*signatures]
