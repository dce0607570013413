"""`GlobalOptimManager`: settings for single parameters, which any optimizer then follows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary


class GlobalOptimManager:
    """Overrides are looked up in each step, so they may be set after an optimizer is built.

    They go by a parameter's or module's identity, and do not keep it alive.
    """

    _instance: ClassVar["GlobalOptimManager"]

    def __init__(self) -> None:
        if hasattr(GlobalOptimManager, "_instance"):
            raise RuntimeError("there is one manager; call GlobalOptimManager.get_instance()")
        self.initialize()

    @classmethod
    def get_instance(cls) -> "GlobalOptimManager":
        return cls._instance

    def initialize(self) -> None:
        """Forget all overrides."""
        self._by_param = WeakIdKeyDictionary()
        self._by_module = WeakIdKeyDictionary()

    def register_parameters(self, params: Iterable[Tensor] | Iterable[dict[str, Any]]) -> None:
        """Needless, since a parameter keeps its overrides when its model moves to a device."""

    def override_config(
        self,
        parameters: Tensor | Iterable[Tensor],
        key: str | None = None,
        value: Any = None,
        key_value_dict: Mapping[str, Any] | None = None,
    ) -> None:
        """Override one setting, such as `"optim_bits"`, or those in `key_value_dict`."""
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
        """Override settings for whichever parameter `module` has under `param_name`."""
        if not isinstance(getattr(module, param_name, None), Tensor):
            raise ValueError(f"{type(module).__name__} has no parameter {param_name!r}")
        self._by_module.setdefault(module, {}).setdefault(param_name, {}).update(config)


GlobalOptimManager._instance = GlobalOptimManager()


def current_overrides() -> dict[int, dict[str, Any]]:
    """By the id of the parameter. One that names the parameter wins over its module's."""
    manager = GlobalOptimManager.get_instance()
    pairs = [
        (getattr(module, name, None), config)
        for module, configs in manager._by_module.items()
        for name, config in configs.items()
    ]
    found: dict[int, dict[str, Any]] = {}
    for param, config in (*pairs, *manager._by_param.items()):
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
