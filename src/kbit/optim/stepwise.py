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
    """The methods that all of kbit's optimizers have, for subclasses written as for bitsandbytes.

    If a subclass overrides `get_config`, `init_state` or `update_step`, then `step` takes one
    parameter at a time, which is slower.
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
        """Whether state is paged, unless a group or an override says otherwise."""
        return bool(self.defaults["is_paged"])

    @_Lazy
    def mng(self) -> GlobalOptimManager:
        """The manager of per-parameter overrides."""
        return GlobalOptimManager.get_instance()

    @_Lazy
    def name2qmap(self) -> dict[str, Tensor]:
        """The codebooks of 8-bit state: the signed `"dynamic"` and the unsigned `"udynamic"`."""
        tables = {"dynamic": dynamic_code(False).table, "udynamic": dynamic_code(True).table}
        return {name: torch.tensor(table, dtype=torch.float32) for name, table in tables.items()}

    def fill_qmap(self) -> None:
        """Make `name2qmap` afresh."""
        vars(self).pop("name2qmap", None)

    def get_config(self, gindex: int, pindex: int, group: Settings) -> dict[str, Any]:
        """Look up one parameter's settings.

        Args:
            gindex: The index of its group in `param_groups`.
            pindex: Its index in that group.
            group: The group itself.

        Returns:
            The group's settings, with the parameter's overrides applied.
        """
        self._follow_args()
        override = self._overrides().get(id(self.param_groups[gindex]["params"][pindex]), {})
        config = {**_ARGS, **group, **override}
        config.pop("params", None)
        return config

    def get_state_buffer(self, p: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return zeros of `dtype`, in the shape and on the device of the parameter `p`."""
        return torch.zeros_like(p, dtype=dtype, memory_format=torch.contiguous_format)

    def init_state(self, group: Settings, p: Tensor, gindex: int, pindex: int) -> None:
        """Give the parameter `p` its initial state. Other arguments are as in `get_config`."""
        with self._one(group, p, gindex, pindex) as (_, policy, _):
            fresh: dict[str, Any] = {}
            self._checker.storage.conform(local(p), fresh, policy.applied_to(p))
            for key in (key for slot in self._slots for key in slot.keys):
                self.state[p].pop(key, None)
            self.state[p] |= fresh

    def update_step(self, group: Settings, p: Tensor, gindex: int, pindex: int) -> None:
        """Update the parameter `p` by its gradient. Other arguments are as in `get_config`."""
        with self._one(group, p, gindex, pindex) as (config, policy, position):
            for roster in self._rosters(config, policy, [p], [p.grad], [position]):
                self._advance(config, roster)

    def check_overrides(self) -> None:
        """Do nothing, since overrides are looked up in each step."""

    def to_gpu(self) -> None:
        """Do nothing, since a step moves state to its parameter's device."""

    def prefetch_state(self, p: Tensor) -> None:
        """Do nothing, since kernels read the paged state of `p` where it is."""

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
