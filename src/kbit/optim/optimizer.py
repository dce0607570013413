"""The base classes of bitsandbytes' optimizers, for programs that test for them or extend them."""

import ast
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from torch.optim.optimizer import ParamsT

from kbit._torch import tree_map_only
from kbit.kernels.update_args import Rule
from kbit.layouts.moments import Entry
from kbit.optim.adam import Adam
from kbit.optim.ademamix import AdEMAMix
from kbit.optim.base import Optimizer
from kbit.optim.lamb import LAMB
from kbit.optim.lion import Lion
from kbit.optim.muon import Muon8bit
from kbit.optim.overrides import GlobalOptimManager
from kbit.optim.rmsprop import Adagrad, RMSprop
from kbit.optim.settings import DEFAULTS, Options, Settings
from kbit.optim.sgd import LARS, SGD
from kbit.optim.state import loading
from kbit.optim.state.storage import Policy
from kbit.optim.stepwise import MockArgs, Stepwise

__all__ = ["GlobalOptimManager", "MockArgs", "Optimizer1State", "Optimizer2State", "Optimizer8bit"]


class Optimizer8bit(Stepwise):
    """For a rule of your own: define `init_state` and `update_step`. State loads as it was saved.

    All of kbit's optimizers count as instances.
    """

    _slots = ()

    def __init__(
        self, params: ParamsT, defaults: Settings, optim_bits: int = 32, is_paged: bool = False
    ) -> None:
        options = {"optim_bits": optim_bits, "is_paged": is_paged}
        options |= {name: defaults[name] for name in defaults.keys() & DEFAULTS.keys()}
        super().__init__({**defaults, "params": params, "options": options})

    def _check(self, group: Settings) -> None:
        """Only the subclass knows what its settings mean."""

    def _plan(self, group: Settings, override: Settings) -> tuple[Settings, Policy]:
        raise NotImplementedError(f"{type(self).__name__} must define init_state and update_step")

    def _import(self, saved: dict[str, Any]) -> tuple[list[Any], dict[Any, Entry], set[Tensor]]:
        pairs = loading.paired_groups(self.param_groups, saved)
        entries, state = loading.entries_by_index(saved["state"]), {}
        for own, other in pairs:
            for param, index in zip(own["params"], other["params"], strict=True):
                if entry := entries.pop(index, None):
                    state[param] = _copied(loading.unwrapped(entry), param)
        return [{**own, **other} for own, other in pairs], state | entries, set()


def _copied(entry: Entry, param: Tensor) -> Entry:
    copy: Entry = tree_map_only(Tensor, lambda tensor: tensor.to(param.device, copy=True), entry)
    return copy


class _Family(NamedTuple):
    kind: Any
    fixed: Settings
    """Its settings that a named rule lacks."""


_ADAM = {"amsgrad": False, "bias_correction": True, "adam_w_mode": True}
_SGD = {"dampening": 0, "nesterov": False}


class _ByName(Stepwise):
    """It borrows the moments and the rule of the family that has its `optimizer_name`."""

    _families: ClassVar[dict[str, _Family]]

    def _set_up(self, arguments: dict[str, Any]) -> None:
        """`arguments` are the `locals()` of the constructor."""
        self._borrow(arguments.pop("optimizer_name"))
        if isinstance(arguments["betas"], str):
            arguments["betas"] = ast.literal_eval(arguments["betas"])
        shared = [*arguments.keys() & Options.__annotations__.keys()]
        options = {name: arguments.pop(name) for name in shared}
        Optimizer.__init__(self, arguments | {"options": options})

    def _borrow(self, name: str) -> None:
        if name not in self._families:
            raise ValueError(f"unknown optimizer {name!r}; choose from {', '.join(self._families)}")
        kind = self._families[name].kind
        traits = {trait: getattr(kind, trait) for trait in ("_slots", "_decoupled")}
        vars(self).update(traits, optimizer_name=name, _beta_count=max(2, kind._beta_count))

    def _plan(self, group: Settings, override: Settings) -> tuple[Settings, Policy]:
        kind, fixed = self._families[self.optimizer_name]
        first = {kind._first_beta: {**group, **override}["betas"][0]} if kind._first_beta else {}
        return super()._plan({**group, **fixed, **first}, override)

    def _rule(self, group: Settings, step: int) -> Rule:
        rule: Rule = self._families[self.optimizer_name].kind._rule(self, group, step)
        return rule

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"optimizer_name": self.optimizer_name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._borrow(self.optimizer_name)


class Optimizer2State(_ByName):
    """The rule `"adam"`, `"lamb"` or `"ademamix"`. Their families count as instances."""

    _families: ClassVar = {
        "adam": _Family(LAMB, _ADAM),  # which is Adam with a `max_unorm`
        "lamb": _Family(LAMB, _ADAM),
        "ademamix": _Family(AdEMAMix, {}),
    }

    def __init__(
        self,
        optimizer_name: str,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Sequence[float] | str = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        max_unorm: float = 0.0,
        skip_zeros: bool = False,
        is_paged: bool = False,
        alpha: float = 0.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
    ) -> None:
        self._set_up(dict(locals()))


class Optimizer1State(_ByName):
    """The rule `"momentum"`, `"lars"`, `"rmsprop"`, `"adagrad"` or `"lion"`.

    `betas[0]` is the momentum, or RMSprop's `alpha`. Their families count as instances.
    """

    _families: ClassVar = {
        "momentum": _Family(SGD, _SGD),
        "lars": _Family(LARS, _SGD),
        "rmsprop": _Family(RMSprop, {"momentum": 0, "centered": False}),
        "adagrad": _Family(Adagrad, {"lr_decay": 0, "initial_accumulator_value": 0}),
        "lion": _Family(Lion, {}),
    }

    def __init__(
        self,
        optimizer_name: str,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Sequence[float] | str = (0.9, 0.0),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        max_unorm: float = 0.0,
        skip_zeros: bool = False,
        is_paged: bool = False,
    ) -> None:
        self._set_up(dict(locals()))


# They share all that programs use of these bases, but not their constructors.
_KINDS: dict[Any, Sequence[type]] = {
    Optimizer2State: (Adam, LAMB, AdEMAMix),
    Optimizer1State: (SGD, LARS, RMSprop, Adagrad, Lion, Muon8bit),
}
for _base, _kinds in _KINDS.items():
    Optimizer8bit.register(_base)
    for _kind in _kinds:
        _base.register(_kind)
