"""`GlobalOptimManager`: settings for single parameters, which any optimizer then follows."""

import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from torch import Size, Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary


class _Placed(NamedTuple):
    config: dict[str, Any]
    shapes: list[Size]
    """Of the whole group, so that an optimizer of other parameters is left alone."""
    original: "weakref.ref[Tensor]"


class GlobalOptimManager:
    """Overrides optimizer settings for single parameters, such as 32-bit state for embeddings.

    There is one manager, from `get_instance`, and all of kbit's optimizers follow it. Overrides are
    looked up in each step, so they may be set after an optimizer is built. They go by a parameter's
    or module's identity, and do not keep it alive.

    Examples:
        >>> import kbit, torch
        >>> table = torch.nn.Embedding(100, 64)
        >>> manager = kbit.optim.GlobalOptimManager.get_instance()
        >>> manager.override_config(table.weight, "optim_bits", 32)
        >>> optimizer = kbit.optim.Adam8bit(table.parameters())
        >>> table(torch.tensor([3])).sum().backward()
        >>> optimizer.step()
        >>> optimizer.state[table.weight]["state1"].dtype
        torch.float32
    """

    _instance: ClassVar["GlobalOptimManager"]

    def __init__(self) -> None:
        if hasattr(GlobalOptimManager, "_instance"):
            raise RuntimeError("there is one manager; call GlobalOptimManager.get_instance()")
        self.initialize()

    @classmethod
    def get_instance(cls) -> "GlobalOptimManager":
        """Return the one manager. Calling the class itself raises a `RuntimeError`."""
        return cls._instance

    def initialize(self) -> None:
        """Forget all overrides."""
        self._by_param = WeakIdKeyDictionary()
        self._by_module = WeakIdKeyDictionary()
        self._by_place: dict[tuple[int, int], _Placed] = {}

    @property
    def pid2config(self) -> Mapping[int, dict[str, Any]]:
        """The overrides from `override_config`, by the parameter's `id`. Read-only."""
        return MappingProxyType({id(param): config for param, config in self._by_param.items()})

    @property
    def index2config(self) -> Mapping[tuple[int, int], dict[str, Any]]:
        """The overrides from `register_parameters`, by group and index in it. Read-only."""
        return MappingProxyType({place: each.config for place, each in self._by_place.items()})

    @property
    def module_weight_config_triple(self) -> Sequence[tuple[nn.Module, str, dict[str, Any]]]:
        """The arguments that `register_module_override` was given. Read-only."""
        modules = self._by_module.items()
        return tuple((module, *each) for module, configs in modules for each in configs.items())

    @property
    def uses_config_override(self) -> bool:
        """Whether any override from `override_config` is in force."""
        return bool(self._by_param or self._by_place)

    def register_parameters(self, params: Iterable[Tensor] | Iterable[dict[str, Any]]) -> None:
        """Let the present overrides pass to tensors that replace these, as after `p = p.cuda()`.

        Call it after `override_config` and before the replacement. An override then applies to the
        tensor at the same index, in any parameter group with the same shapes.

        Args:
            params: The parameters or groups, in the order in which the optimizer will get them.
        """
        if not self._by_param:
            return
        given: list[Any] = list(params)
        groups = given if given and isinstance(given[0], dict) else [{"params": given}]
        for gindex, group in enumerate(groups):
            if isinstance(group["params"], Iterator):  # the optimizer has yet to read it
                group["params"] = list(group["params"])
            listed = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
            members = [each[1] if isinstance(each, tuple) else each for each in listed]  # if named
            shapes = _shapes(members)
            for pindex, param in enumerate(members):
                if (config := self._by_param.get(param)) is not None:
                    self._by_place[gindex, pindex] = _Placed(config, shapes, weakref.ref(param))

    def override_config(
        self,
        parameters: Tensor | Iterable[Tensor],
        key: str | None = None,
        value: Any = None,
        key_value_dict: Mapping[str, Any] | None = None,
    ) -> None:
        """Override settings for some parameters.

        Args:
            parameters: One parameter, or several.
            key: The name of a setting, such as `"optim_bits"` or `"lr"`.
            value: Its value.
            key_value_dict: Several settings, in place of `key` and `value`.

        Raises:
            ValueError: Both or neither of `key` and `key_value_dict` are given.
            TypeError: `parameters` holds something other than tensors.
        """
        if (key is None) == (key_value_dict is None):
            raise ValueError("give either a key and a value, or key_value_dict")
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if not all(isinstance(param, Tensor) for param in params):
            raise TypeError("parameters must be a tensor or an iterable of tensors")
        for param in params:
            self._by_param.setdefault(param, {}).update(
                key_value_dict or {} if key is None else {key: value}
            )

    def register_module_override(
        self, module: nn.Module, param_name: str, config: Mapping[str, Any]
    ) -> None:
        """Override settings for a module's parameter, even if that is replaced later.

        Args:
            module: The module that has the parameter.
            param_name: The parameter's name in it, such as `"weight"`.
            config: The settings, such as `{"optim_bits": 32}`.

        Raises:
            ValueError: The module has no such parameter.
        """
        if not isinstance(getattr(module, param_name, None), Tensor):
            raise ValueError(f"{type(module).__name__} has no parameter {param_name!r}")
        self._by_module.setdefault(module, {}).setdefault(param_name, {}).update(config)


GlobalOptimManager._instance = GlobalOptimManager()


def _shapes(params: Iterable[Tensor]) -> list[Size]:
    return [param.shape for param in params]


def _inherited(groups: Sequence[Mapping[str, Any]]) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    """The overrides of registered parameters that are not in `groups`, with their successors."""
    if not (places := GlobalOptimManager.get_instance()._by_place):
        return
    present = {id(param) for group in groups for param in group["params"]}
    shapes = functools.cache(lambda gindex: _shapes(groups[gindex]["params"]))
    for (gindex, pindex), placed in places.items():
        is_replaced = gindex < len(groups) and id(placed.original()) not in present
        if is_replaced and shapes(gindex) == placed.shapes:
            yield groups[gindex]["params"][pindex], placed.config


def current_overrides(groups: Sequence[Mapping[str, Any]]) -> dict[int, dict[str, Any]]:
    """By the id of the parameter. One that names it wins over its module's and its place's."""
    manager = GlobalOptimManager.get_instance()
    triples = manager.module_weight_config_triple
    pairs = [(getattr(module, name, None), config) for module, name, config in triples]
    found: dict[int, dict[str, Any]] = {}
    for param, config in (*_inherited(groups), *pairs, *manager._by_param.items()):
        found.setdefault(id(param), {}).update(config)
    return found


def by_override(
    params: Sequence[Tensor], overrides: Mapping[int, dict[str, Any]]
) -> Iterable[tuple[dict[str, Any], Sequence[int]]]:
    """The indices of `params`, split among the overrides that they have, or the empty one."""
    if not overrides or overrides.keys().isdisjoint(map(id, params)):
        return [({}, range(len(params)))]
    split: dict[tuple[Any, ...], tuple[dict[str, Any], list[int]]] = {}
    for index, param in enumerate(params):
        config = overrides.get(id(param))
        key = (*config, *map(id, config.values())) if config else ()
        if key not in split:
            split[key] = config or {}, []
        split[key][1].append(index)
    return split.values()
