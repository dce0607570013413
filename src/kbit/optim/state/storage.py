"""A parameter's entry in `optimizer.state`: create it, check it, convert it and place it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kbit.formats.blocks import CHUNK
from kbit.formats.moments import MOMENT_BLOCK, MomentCode, dynamic_code, moment_levels
from kbit.kernels.reference.update import decode_moment, encode_moment
from kbit.layouts.moments import HISTORY_KEY, Entry, Slot, checked, stored
from kbit.layouts.untrusted import CheckpointError
from kbit.ops.clipping import HISTORY
from kbit.optim.state.paging import Pager, pager_for

_PAGED_KEYS = ("absmax1", "absmax2", "absmax3", "state1", "state2", "state3")


class Policy(NamedTuple):
    """What the settings ask of an entry."""

    slots: tuple[Slot, ...]
    coded_from: float
    """The size from which state is 8-bit."""
    paged: bool
    history: bool
    initial: float
    coded: bool = False

    def applied_to(self, param: Tensor) -> "Policy":
        return self._replace(coded=bool(self.slots) and param.numel() >= self.coded_from)

    @property
    def keys(self) -> list[str]:
        """Of the state, in the order that kernels take it."""
        return [slot.keys[part] for part in range(1 + self.coded) for slot in self.slots]

    @property
    def codes(self) -> tuple[MomentCode, ...]:
        slots = self.slots if self.coded else ()
        return tuple(dynamic_code(slot.divisor) for slot in slots for _ in range(slot.stacked or 1))


class Storage:
    """One optimizer's keeper of entries. It holds on to none, so users may move or replace them."""

    def __init__(self) -> None:
        self._tables: dict[tuple[bool, torch.device], Tensor] = {}
        self._pagers: dict[torch.device, Pager] = {}
        self._surveyed: set[torch.device] = set()
        self._stepping = False

    def begin(self, stepping: bool) -> None:
        """Call it before each round of `settle` and `conform`."""
        self._stepping, self._surveyed = stepping, set()

    def finish(self) -> None:
        """Wait for kernels that use host memory, so that the host may read or free it."""
        for device in self._surveyed:
            self._pagers[device].wait()

    def settle(self, param: Tensor, entry: Entry) -> None:
        """Move paged state to or from the GPU, as the room there has changed."""
        if not param.is_cuda:
            return
        pager = self._pager(param.device)
        for key in _PAGED_KEYS:
            if isinstance(entry.get(key), Tensor):
                entry[key] = pager.settle(entry[key])

    def conform(self, param: Tensor, entry: Entry, policy: Policy, loading: bool = False) -> None:
        """Make `entry` fit. If it cannot, it is unchanged. When `loading`, all is copied."""
        new: Entry = {"step": step_of(entry)}
        for slot in policy.slots:
            if slot.keys[0] in entry:
                new |= self._convert(param, entry, slot, policy, loading)
            elif new["step"] and not slot.when:
                raise CheckpointError(f"{slot.keys[0]} is missing")
            else:
                new |= self._create(param, slot, policy)
        if HISTORY_KEY in entry:
            history = checked(entry, HISTORY_KEY, (HISTORY,))
            new[HISTORY_KEY] = history.to(param.device, torch.float32, copy=loading)
        elif policy.history:  # nothing is clipped until real norms have replaced these
            new[HISTORY_KEY] = param.new_full((HISTORY,), torch.inf, dtype=torch.float32)
        for slot in policy.slots:
            for key in slot.keys[1:]:
                entry.pop(key, None)
        entry |= new

    def _pager(self, device: torch.device) -> Pager:
        if device not in self._surveyed:
            self._surveyed.add(device)
            self._pagers[device] = pager_for(device)
            self._pagers[device].survey(self._stepping)
        return self._pagers[device]

    def _empty(self, param: Tensor, slot: Slot, policy: Policy) -> Entry:
        def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            if policy.paged and param.is_cuda:
                return self._pager(param.device).empty(shape, dtype)
            return torch.empty(shape, dtype=dtype, device=param.device)

        shape, scales_shape = slot.shapes(param)
        if not policy.coded:
            return {slot.keys[0]: allocate(shape, torch.float32)}
        parts = allocate(shape, torch.uint8), allocate(scales_shape, torch.float32)
        return dict(zip(slot.keys, (*parts, self._table(slot, param.device)), strict=True))

    def _table(self, slot: Slot, device: torch.device) -> Tensor:
        if (key := (slot.divisor, device)) not in self._tables:
            self._tables[key] = moment_levels(dynamic_code(slot.divisor), device).codebook.clone()
        return self._tables[key]

    def _create(self, param: Tensor, slot: Slot, policy: Policy) -> Entry:
        new = self._empty(param, slot, policy)
        if policy.coded:
            new[slot.keys[0]].fill_(dynamic_code(slot.divisor).table.index(bool(policy.initial)))
        new[slot.keys[policy.coded]].fill_(policy.initial)
        return new

    def _convert(
        self, param: Tensor, entry: Entry, slot: Slot, policy: Policy, loading: bool
    ) -> Entry:
        values, scales, table = stored(param, entry, slot, loading)
        code, kept = dynamic_code(slot.divisor), [values] if scales is None else [values, scales]
        if table is None or not policy.coded:
            same_code = table is None and not policy.coded
        else:
            own = table is self._tables.get((slot.divisor, param.device)) and not loading
            same_code = own or tuple(table.tolist()) == code.table
        if same_code and not loading and all(_usable(part, param, policy) for part in kept):
            tables = [self._table(slot, param.device)] if policy.coded else []
            return dict(zip(slot.keys, kept + tables, strict=False))

        new = self._empty(param, slot, policy)
        targets = [new[key] for key in slot.keys[: 1 + policy.coded]]
        if same_code:
            for target, part in zip(targets, kept, strict=True):
                target.copy_(part)
        elif param.numel():
            _recode(targets, code, kept, table, slot.stacked or 1, param.device)
        return new


def step_of(entry: Entry) -> int:
    step = entry.get("step", 0)
    if isinstance(step, Tensor) and step.numel() == 1:
        step = step.item()
    if not isinstance(step, int | float) or not 0 <= step < 2**63 or step % 1:
        raise CheckpointError(f"step must be a count, not {step!r}")
    return int(step)


def _usable(tensor: Tensor, param: Tensor, policy: Policy) -> bool:
    in_reach = tensor.device == param.device or (
        policy.paged and param.is_cuda and tensor.is_pinned()
    )
    return in_reach and tensor.is_contiguous() and tensor.dtype in (torch.uint8, torch.float32)


def _recode(
    targets: Sequence[Tensor],
    code: MomentCode,
    sources: Sequence[Tensor],
    table: Tensor | None,
    rows: int,
    device: torch.device,
) -> None:
    """Fill values and any scales from others that have another width or table."""
    targets, sources = ([t.reshape(rows, -1) for t in parts] for parts in (targets, sources))
    for row in range(rows):
        for start in range(0, targets[0].shape[1], CHUNK):
            values = row, slice(start, start + CHUNK)
            blocks = row, slice(start // MOMENT_BLOCK, (start + CHUNK) // MOMENT_BLOCK)
            chunk = sources[0][values].to(device)
            if table is not None:
                chunk = decode_moment(chunk, sources[1][blocks].to(device), table.to(device))
            if len(targets) == 2:
                chunk, targets[1][blocks] = encode_moment(chunk.float(), code)
            targets[0][values] = chunk
