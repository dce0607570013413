"""The interface on which programs for bitsandbytes build their own optimizers."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

from kbit._torch import local
from kbit.formats.moments import dynamic_code
from kbit.optim.base import Optimizer
from kbit.optim.overrides import GlobalOptimManager
from kbit.optim.settings import Settings
from kbit.optim.state.storage import Policy

_Value = TypeVar("_Value")
_ARGS = {"max_unorm": 0.0, "skip_zeros": False}  # where an optimizer has no such settings


class _Lazy(functools.cached_property[_Value]):
    """An attribute made on first use. Without `__set__`, `inspect` takes it for a method."""

    def __set__(self, instance: object, value: _Value) -> None:
        vars(instance)[str(self.attrname)] = value


class MockArgs(SimpleNamespace):
    """Settings as attributes, for an optimizer's `args`."""

    def __init__(self, initial_data: Mapping[str, Any] | None = None) -> None:
        super().__init__(**initial_data or {})


class Stepwise(Optimizer):
    """Its parameters can also be stepped one at a time, and are if a subclass asks for that.

    It asks by overriding `get_config`, `init_state` or `update_step`. Their `gindex` and `pindex`
    are the index of a group, and of the parameter in it.
    """

    optimizer_name: str
    """What bitsandbytes calls the rule."""
    initialized = False
    """For a subclass's own `step`."""

    @_Lazy
    def args(self) -> Any:
        """The `args` that were given, or else the defaults in that form. Steps follow changes."""
        names = "optim_bits", "min_8bit_size", *_ARGS
        return MockArgs({name: self.defaults.get(name, _ARGS.get(name)) for name in names})

    @_Lazy
    def is_paged(self) -> bool:
        return bool(self.defaults["is_paged"])

    @_Lazy
    def mng(self) -> GlobalOptimManager:
        return GlobalOptimManager.get_instance()

    @_Lazy
    def name2qmap(self) -> dict[str, Tensor]:
        """The signed and the unsigned table of 8-bit state."""
        tables = {"dynamic": dynamic_code(False).table, "udynamic": dynamic_code(True).table}
        return {name: torch.tensor(table, dtype=torch.float32) for name, table in tables.items()}

    def fill_qmap(self) -> None:
        """Make `name2qmap` afresh."""
        vars(self).pop("name2qmap", None)

    def get_config(self, gindex: int, pindex: int, group: Settings) -> dict[str, Any]:
        """One parameter's settings, with its overrides."""
        self._follow_args()
        override = self._overrides().get(id(self.param_groups[gindex]["params"][pindex]), {})
        config = {**_ARGS, **group, **override}
        config.pop("params", None)
        return config

    def get_state_buffer(self, p: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros_like(p, dtype=dtype, memory_format=torch.contiguous_format)

    def init_state(self, group: Settings, p: Tensor, gindex: int, pindex: int) -> None:
        """Give a parameter the state of before its first step."""
        with self._one(group, p, gindex, pindex) as (_, policy, _):
            fresh: dict[str, Any] = {}
            self._checker.storage.conform(local(p), fresh, policy.applied_to(p))
            for key in (key for slot in self._slots for key in slot.keys):
                self.state[p].pop(key, None)
            self.state[p] |= fresh

    def update_step(self, group: Settings, p: Tensor, gindex: int, pindex: int) -> None:
        """Update one parameter by its gradient."""
        with self._one(group, p, gindex, pindex) as (config, policy, position):
            for roster in self._rosters(config, policy, [p], [p.grad], [position]):
                self._advance(config, roster)

    def check_overrides(self) -> None:
        """Needless: overrides are looked up in each step."""

    def to_gpu(self) -> None:
        """Needless: a step moves state to its parameter's device."""

    def prefetch_state(self, p: Tensor) -> None:
        """Needless: kernels read paged state where it is."""

    @contextmanager
    def _one(
        self, group: Settings, p: Tensor, gindex: int, pindex: int
    ) -> Iterator[tuple[Settings, Policy, int]]:
        config, policy = self._plan(self.get_config(gindex, pindex, group), {})
        position = pindex + sum(len(each["params"]) for each in self.param_groups[:gindex])
        self._checker.storage.begin(stepping=True)
        with torch.no_grad():
            yield config, policy, position
        self._checker.storage.finish()

    def _step(self) -> None:
        hooks = "get_config", "init_state", "update_step"
        if all(getattr(type(self), name) is getattr(Stepwise, name) for name in hooks):
            super()._step()
            return
        for gindex, group in enumerate(self.param_groups):
            for pindex, p in enumerate(group["params"]):
                if p.grad is not None:
                    if not self.state[p]:
                        self.init_state(group, p, gindex, pindex)
                    self.update_step(group, p, gindex, pindex)
