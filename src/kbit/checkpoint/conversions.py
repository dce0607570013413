"""Where transformers' loader puts a stored tensor, by the renamings and conversions that it has."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, dot_natural_key, rename_source_key


class Loader:
    """For the `stored` tensors, and a model with `keys`. By default, by all of its conversions."""

    def __init__(
        self,
        model: Any,
        keys: Iterable[str],
        stored: Iterable[str],
        conversions: Sequence[Any] | None = None,
    ) -> None:
        rules: Any = get_model_conversion_mapping(model) if conversions is None else conversions
        self._renamings = [each for each in rules if isinstance(each, WeightRenaming)]
        self.converters = [each for each in rules if not isinstance(each, WeightRenaming)]
        self._model, self._keys = model, dict.fromkeys(keys, True)
        # A packed stack of experts has the key of a layer, and a float one that of a parameter.
        self._keys |= {key.removesuffix(".weight"): True for key in self._keys}
        # Some renamings apply only once they have seen another key.
        for key in stored if any(hasattr(each, "_active") for each in self._renamings) else ():
            self.after_renamings(key)

    def after_renamings(self, key: str) -> str:
        """The key as the converters get it."""
        name: str = rename_source_key(key, self._renamings, [])[0]
        return name

    def renamed(self, key: str) -> str | None:
        """The model's key, if no converter is needed to get there."""
        return self._follow(key, [])[0]

    def place(self, key: str) -> tuple[str | None, bool]:
        """The model's key, or None if it has none, and whether the values are rearranged."""
        name, pattern = self._follow(key, self.converters)
        return name, pattern is not None

    def conversion(self, key: str) -> tuple[Any, Any, str | None]:
        """The model's key, the converter that leads there, and its pattern that matches."""
        name, pattern = self._follow(key, self.converters)
        matching = (each for each in self.converters if pattern in each.source_patterns)
        return name, next(matching, None), pattern

    def convert(self, sources: Mapping[str, Tensor]) -> Tensor:
        """The one tensor that a converter makes of these."""
        name, converter, _ = self.conversion(next(iter(sources)))
        converter = copy.deepcopy(converter)
        for key in sorted(sources, key=dot_natural_key):
            converter.add_tensor(name, key, self.conversion(key)[2], sources[key])
        (result,) = converter.convert(name, model=self._model, config=self._model.config).values()
        tensor: Tensor = result[0] if isinstance(result, list) else result
        return tensor

    def _follow(self, key: str, converters: list[Any]) -> tuple[str | None, str | None]:
        for rules in (self._renamings, converters), ([], []):
            name, pattern = rename_source_key(
                key, *rules, self._model.base_model_prefix, self._keys
            )
            if name in self._keys:
                return name, pattern
        return None, None
