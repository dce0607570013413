"""What all optimizers share: a step that batches parameters, and loading that checks first."""

import abc
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from kbit import _alias
from kbit._torch import any_sharded, disable_dynamo, is_sharded, local
from kbit.distributed import resharding
from kbit.kernels.update_args import Rule
from kbit.layouts.moments import Entry, Slot
from kbit.layouts.untrusted import CheckpointError
from kbit.ops import rules, update
from kbit.ops.clipping import HISTORY
from kbit.optim import settings
from kbit.optim.overrides import by_override, current_overrides
from kbit.optim.settings import Options, Settings
from kbit.optim.state import loading, sharded
from kbit.optim.state.checking import Checker, Members, Roster
from kbit.optim.state.storage import Policy

_Overrides = dict[int, dict[str, Any]]
_grad = operator.attrgetter("grad")


def _select(indices: Sequence[int], *columns: Sequence[Any]) -> Iterable[Sequence[Any]]:
    whole = len(indices) == len(columns[0])
    return columns if whole else [[column[i] for i in indices] for column in columns]


class _Named(abc.ABCMeta):
    def __repr__(cls) -> str:
        """transformers' Trainer looks for this word before it gives embeddings 32-bit state."""
        plain = super().__repr__()
        return f"{plain[:-1]} as {_alias.NAME}>" if _alias.is_active() else plain


class Optimizer(torch.optim.Optimizer, metaclass=_Named):
    """A family gives its `_slots` and its `_rule`, and a preset its options as class keywords."""

    args: Any
    _slots: ClassVar[tuple[Slot, ...]]
    _presets: ClassVar[Options] = {}
    _beta_count: ClassVar[int] = 0
    _hallmark: ClassVar[str] = "betas"
    """A setting that tells the family's saved state from that of others with as many moments."""
    _first_beta: ClassVar[str | None] = None
    """The setting that bitsandbytes saves as `betas[0]`, in a family that has no betas."""
    _decoupled: ClassVar[bool | str] = False
    """Whether weight decay bypasses the gradient, or the setting that says so."""

    def __init_subclass__(cls, **presets: Unpack[Options]) -> None:
        cls._presets = cls._presets | presets

    def __init__(self, arguments: dict[str, Any]) -> None:
        """`arguments` are the `locals()` of a family's constructor, which only declares them."""
        own = {k: v for k, v in arguments.items() if k not in ("self", "__class__")}
        params, options = own.pop("params"), own.pop("options")
        self._checker = Checker()
        self._carried: dict[Tensor, dict[str, Any]] = {}  # the overrides of a copy's original
        self._kept_wide: set[Tensor] = set()  # 32-bit by an override in the run that was loaded
        super().__init__(params, settings.with_options(own, self._presets, options))
        if options.get("args") is not None:
            self.args = options["args"]

    @property
    def optim_bits(self) -> int:
        """The bit width of the state, unless a group or an override sets another."""
        return int(self.defaults["optim_bits"])

    def _rule(self, group: Settings, step: int) -> Rule:
        raise NotImplementedError

    def _check(self, group: Settings) -> None:
        settings.check(group, self.defaults, self._beta_count)

    def _check_params(self, params: Sequence[Tensor], group: Settings) -> None:
        if group["stochastic_rounding"] and any(param.dtype == torch.float16 for param in params):
            raise ValueError("stochastic_rounding is for bfloat16 parameters, not float16 ones")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        self._check(group)
        if group.get("lr", 0) < 0:
            raise ValueError(f"lr must not be negative, but is {group['lr']}")
        self._check_params(group["params"], group)
        self.param_groups.append(group)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Any]) -> Any: ...

    @disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have gradients. An error leaves all of them unchanged.

        Args:
            closure: A function that evaluates the model again and returns the loss.

        Returns:
            The closure's loss, or None without one.

        Raises:
            RuntimeError: A CUDA graph is being captured.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph cannot capture step(), which is counted on the CPU")
        with torch.no_grad():
            self._step()
        return loss

    def _step(self) -> None:
        for group, roster in self._prepare():
            self._advance(group, roster)
        self._checker.storage.finish()

    def _advance(self, group: Settings, roster: Roster) -> None:
        for policy, work, step in roster.advance():
            self._update(group, policy, work, step)

    def _follow_args(self) -> None:
        """A change in `args` reaches the groups that had the default."""
        if (args := vars(self).get("args")) is None:
            return
        for name, value in settings.from_args(args, self.defaults).items():
            if value != (old := self.defaults.get(name)):
                self.defaults[name] = value
                for group in self.param_groups:
                    if group.get(name, old) == old:
                        group[name] = value

    def _prepare(self) -> list[tuple[Settings, Roster]]:
        """Check everything and create state, before any parameter changes."""
        self._follow_args()
        rosters, overrides, start = [], self._overrides(), 0
        self._checker.storage.begin(stepping=True)
        for group in self.param_groups:
            everyone = group["params"]
            columns = everyone, [*map(_grad, everyone)], range(start, start + len(everyone))
            for override, indices in by_override(everyone, overrides):
                own, policy = self._plan(group, override)
                found = self._rosters(own, policy, *_select(indices, *columns))
                rosters += [(own, roster) for roster in found]
            start += len(everyone)
        return rosters

    def _rosters(
        self,
        group: Settings,
        policy: Policy,
        params: Sequence[Tensor],
        grads: Sequence[Any],
        positions: Sequence[int],
    ) -> Iterable[Roster]:
        for param in params if policy.paged else ():
            self._checker.storage.settle(param, self.state.get(param, {}))
        if any(map(operator.is_, grads, repeat(None))) or not all(map(Tensor.numel, params)):
            active = [i for i, grad in enumerate(grads) if grad is not None and params[i].numel()]
            params, grads, positions = _select(active, params, grads, positions)
        if not params:
            return ()
        self._check_params(params, group)
        members = Members(params, grads, positions, self._entries(params))
        if known := self._checker.recall(members, policy):
            return [known]
        if any_sharded(params):
            return sharded.rosters(self._checker, members, policy)
        return [self._checker.roster(members, policy)]

    def _entries(self, params: Sequence[Tensor]) -> list[Entry]:
        """A tensor's hash is a Python function, so avoid it where the state is in this order."""
        if len(params) == len(self.state) and all(map(operator.is_, params, self.state)):
            return [*self.state.values()]
        return [*map(self.state.__getitem__, params)]

    def _update(self, group: Settings, policy: Policy, work: update.Work, step: int) -> None:
        lr, how = self._modifiers(group)
        decay, sign = float(group["weight_decay"]), -1 if group["maximize"] else 1
        decoupled = group[self._decoupled] if isinstance(self._decoupled, str) else self._decoupled
        rule = rules.with_step_size(self._rule(group, step), lr, decay, decoupled, sign)
        update.step(rule, policy.codes, work, step, how)

    def _modifiers(self, group: Settings) -> tuple[float, update.Modifiers]:
        """The learning rate, unless reading it would synchronise, and all else beyond the rule."""
        lr = group["lr"]
        on_device = isinstance(lr, Tensor) and not lr.is_cpu
        return 1.0 if on_device else float(lr), update.Modifiers(
            lr if on_device else None,
            int(group["percentile_clipping"]),
            group["max_unorm"] if "max_unorm" in self.defaults else 0.0,
            group.get("trust_clip", True),
            group["block_wise"],
            group["stochastic_rounding"],
        )

    def _overrides(self, loaded: bool = True) -> _Overrides:
        found = current_overrides(self.param_groups)
        wide = [(param, {"optim_bits": 32}) for param in self._kept_wide if loaded]
        for param, config in (*self._carried.items(), *wide):
            found[id(param)] = config | found.get(id(param), {})
        return found

    def _plan(self, group: Settings, override: Settings) -> tuple[Settings, Policy]:
        """The checked settings, and what they ask of the state."""
        if override:
            if unknown := override.keys() - self.defaults.keys():
                raise ValueError(f"{type(self).__name__} has no {min(unknown)!r} to override")
            group = {**group, **override}
        self._check(group)
        slots = tuple(slot for slot in self._slots if not slot.when or group[slot.when])
        initial = next((group[slot.initial] for slot in slots if slot.initial), 0)
        coded_from = group["min_8bit_size"] if group["optim_bits"] == 8 else math.inf
        history = group["percentile_clipping"] < HISTORY
        return group, Policy(slots, coded_from, group["is_paged"], history, initial)

    @disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """The state of a `DTensor` comes as `DTensor`s, for `torch.distributed.checkpoint`."""

        def spread(_: Any, saved: dict[str, Any]) -> None:
            for own, other in zip(self.param_groups, saved["param_groups"], strict=True):
                for param, index in zip(own["params"], other["params"], strict=True):
                    if is_sharded(param) and (entry := saved["state"].get(index)):
                        saved["state"][index] = resharding.export_entry(param, entry, self._slots)

        with self.register_state_dict_post_hook(spread, prepend=True):
            return super().state_dict()

    @disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        """Load the state of a kbit, bitsandbytes or `torch.optim` optimizer of the same rule.

        Args:
            state_dict: The saved state. It is copied, and converted to this optimizer's bit width.
            move_to_device: Without effect: state always goes where a step needs it.

        Raises:
            CheckpointError: The state does not fit. The optimizer is then unchanged.
        """
        self._follow_args()
        loaded: list[Any] = []

        # The base method would cast codes and scales, so they go around it, inside users' hooks.
        def take_out(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups, *loaded[:] = self._import(saved)
            return {"state": {}, "param_groups": groups}

        def put_back(_: Any) -> None:
            state, self._kept_wide = loaded
            self.state.update(state)

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @torch.no_grad()
    def _import(self, saved: dict[str, Any]) -> tuple[list[Any], dict[Any, Entry], set[Tensor]]:
        pairs = loading.paired_groups(self.param_groups, saved)
        entries = loading.entries_by_index(saved["state"])
        overrides, any_coded = (
            self._overrides(loaded=False),
            any(map(loading.is_coded, entries.values())),
        )
        groups, state, kept_wide = [], {}, set()
        self._checker.storage.begin(stepping=False)
        for own, other in pairs:
            group = loading.import_group(
                own, other, self.defaults, self._hallmark, self._first_beta
            )
            groups.append(group)
            try:
                self._check(group)
            except ValueError as error:
                raise CheckpointError(f"a saved group does not fit: {error}") from None
            for param, index in zip(own["params"], other["params"], strict=True):
                found, override = entries.pop(index, {}), overrides.get(id(param), {})
                try:
                    loading.check_entry(param, found)
                    if not found:
                        continue
                    if loading.was_kept_wide(param, found, other, any_coded) and len(found) > 1:
                        loading.check_not_cast(found)
                        kept_wide.add(param)
                        override = {"optim_bits": 32} | override
                    state[param] = self._import_entry(param, found, self._plan(group, override)[1])
                except CheckpointError as error:
                    raise CheckpointError(
                        f"optimizer state of parameter {index}: {error}"
                    ) from None
        return groups, state | entries, kept_wide

    def _import_entry(self, param: Tensor, saved: Entry, policy: Policy) -> Entry:
        entry = loading.import_entry(param, saved, self._slots)
        entry = resharding.import_entry(param, entry, self._slots)
        held = tuple(slot for slot in self._slots if slot in policy.slots or slot.keys[0] in entry)
        self._checker.storage.conform(
            local(param), entry, policy._replace(slots=held).applied_to(param), loading=True
        )
        return entry

    def __getstate__(self) -> dict[str, Any]:
        # A copy has new parameters, which the overrides by identity would miss.
        self._follow_args()
        overrides = self._overrides()
        params = (param for group in self.param_groups for param in group["params"])
        carried = [(param, overrides[id(param)]) for param in params if id(param) in overrides]
        return super().__getstate__() | {"_carried": dict(carried)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_checker" not in vars(self):
            self._checker, self._kept_wide = Checker(), set()
