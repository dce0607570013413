"""A parameter's entry in `optimizer.state`: create it, check it, convert it and place it.

An entry has `step`, and for each moment `state<n>` in the parameter's shape. If that is uint8,
`absmax<n>` has a scale for every 256 values and `qmap<n>` the table.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kbit.formats.moments import MOMENT_BLOCK, MomentCode, dynamic_code, moment_encoder
from kbit.formats.packing import ceil_div
from kbit.formats.serialization import CheckpointError
from kbit.kernels.reference.codec import CHUNK
from kbit.kernels.reference.update import decode_moment, encode_moment
from kbit.ops.clipping import HISTORY
from kbit.ops.update import scale_count
from kbit.optim.paging import Pager, pager_for

Entry = dict[str, Any]
HISTORY_KEY = "gnorm_vec"

_PAGED_KEYS = ("absmax1", "absmax2", "absmax3", "state1", "state2", "state3")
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


class Layout(NamedTuple):
    """What an entry is to hold."""

    slots: tuple[Slot, ...]
    coded: bool
    paged: bool
    history: bool
    initial: float

    @property
    def keys(self) -> list[str]:
        """Of the state, in the order that kernels take it."""
        return [slot.keys[part] for part in range(1 + self.coded) for slot in self.slots]

    @property
    def codes(self) -> tuple[MomentCode, ...]:
        slots = self.slots if self.coded else ()
        return tuple(dynamic_code(slot.divisor) for slot in slots for _ in range(slot.stacked or 1))


class Policy(NamedTuple):
    """The settings that decide a parameter's `Layout`."""

    slots: tuple[Slot, ...]
    coded_from: float
    """The size from which state is 8-bit."""
    paged: bool
    history: bool
    initial: float

    def layout(self, param: Tensor) -> Layout:
        coded = bool(self.slots) and param.numel() >= self.coded_from
        return Layout(self.slots, coded, self.paged, self.history, self.initial)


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

    def conform(self, param: Tensor, entry: Entry, layout: Layout, loading: bool = False) -> None:
        """Make `entry` fit. If it cannot, it is unchanged. When `loading`, all is copied."""
        new: Entry = {"step": step_of(entry)}
        for slot in layout.slots:
            if slot.keys[0] in entry:
                new |= self._convert(param, entry, slot, layout, loading)
            elif new["step"] and not slot.when:
                raise CheckpointError(f"{slot.keys[0]} is missing")
            else:
                new |= self._create(param, slot, layout)
        if HISTORY_KEY in entry:
            history = checked(entry, HISTORY_KEY, (HISTORY,))
            new[HISTORY_KEY] = history.to(param.device, torch.float32, copy=loading)
        elif layout.history:  # nothing is clipped until real norms have replaced these
            new[HISTORY_KEY] = param.new_full((HISTORY,), torch.inf, dtype=torch.float32)
        for slot in layout.slots:
            for key in slot.keys[1:]:
                entry.pop(key, None)
        entry |= new

    def _pager(self, device: torch.device) -> Pager:
        if device not in self._surveyed:
            self._surveyed.add(device)
            self._pagers[device] = pager_for(device)
            self._pagers[device].survey(self._stepping)
        return self._pagers[device]

    def _empty(self, param: Tensor, slot: Slot, layout: Layout) -> Entry:
        def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            if layout.paged and param.is_cuda:
                return self._pager(param.device).empty(shape, dtype)
            return torch.empty(shape, dtype=dtype, device=param.device)

        shape, scales_shape = slot.shapes(param)
        if not layout.coded:
            return {slot.keys[0]: allocate(shape, torch.float32)}
        parts = allocate(shape, torch.uint8), allocate(scales_shape, torch.float32)
        return dict(zip(slot.keys, (*parts, self._table(slot, param.device)), strict=True))

    def _table(self, slot: Slot, device: torch.device) -> Tensor:
        if (key := (slot.divisor, device)) not in self._tables:
            self._tables[key] = moment_encoder(dynamic_code(slot.divisor), device).codebook.clone()
        return self._tables[key]

    def _create(self, param: Tensor, slot: Slot, layout: Layout) -> Entry:
        new = self._empty(param, slot, layout)
        if layout.coded:
            new[slot.keys[0]].fill_(dynamic_code(slot.divisor).table.index(bool(layout.initial)))
        new[slot.keys[layout.coded]].fill_(layout.initial)
        return new

    def _convert(
        self, param: Tensor, entry: Entry, slot: Slot, layout: Layout, loading: bool
    ) -> Entry:
        values, scales, table = stored(param, entry, slot, loading)
        code, kept = dynamic_code(slot.divisor), [values] if scales is None else [values, scales]
        if table is None or not layout.coded:
            same_code = table is None and not layout.coded
        else:
            own = table is self._tables.get((slot.divisor, param.device)) and not loading
            same_code = own or tuple(table.tolist()) == code.table
        if same_code and not loading and all(_usable(part, param, layout) for part in kept):
            tables = [self._table(slot, param.device)] if layout.coded else []
            return dict(zip(slot.keys, kept + tables, strict=False))

        new = self._empty(param, slot, layout)
        targets = [new[key] for key in slot.keys[: 1 + layout.coded]]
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


def _usable(tensor: Tensor, param: Tensor, layout: Layout) -> bool:
    in_reach = tensor.device == param.device or (
        layout.paged and param.is_cuda and tensor.is_pinned()
    )
    return in_reach and tensor.is_contiguous() and tensor.dtype in (torch.uint8, torch.float32)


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
