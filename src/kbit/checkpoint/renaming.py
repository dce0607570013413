"""transformers renames, splits and merges tensors as it loads. A packed one can only be renamed."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from kbit.checkpoint.reader import Checkpoint
from kbit.layouts import quantized_keys, state_keys
from kbit.layouts.untrusted import CheckpointError
from kbit.tree import experts
from kbit.tree.memory import memory_key
from kbit.tree.running import temporarily

STATE_KEY_ENDINGS = r"weight\.[\w.]+$|\.(SCB|weight_format)$"


class StackRenaming(WeightRenaming):
    """From the key of a packed stack of experts to the float parameter's."""


def _prime(renamings: list[Any], stored: Iterable[str]) -> None:
    """Some renamings apply only once they have seen another key."""
    for key in stored if any(hasattr(each, "_active") for each in renamings) else ():
        rename_source_key(key, renamings, [])


def find_parameters(
    model: Any, checkpoint: Checkpoint, conversions: Sequence[Any]
) -> tuple[dict[str, str], list[Any]]:
    """The parameter that each packed weight stands for, and the conversions that get it there."""
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    state, stacks, names, shortened = model.state_dict(), experts.all_stacks(model), {}, []
    converters = [each for each in conversions if each not in renamings]
    unused = set()
    _prime(renamings, [*checkpoint.dense, *checkpoint.packed])
    for key in checkpoint.packed:
        stack = key.removesuffix(".weight")  # a stack of experts is stored as if it were a layer
        for stored, rules in itertools.product((key, stack), (renamings, [])):
            name = rename_source_key(stored, rules, [], model.base_model_prefix, state)[0]
            if name in (state if stored == key else stacks):
                names[key] = name
                shortened += [StackRenaming(f"^{key}$", stack)] * (stored != key)
                break
        renamed = names.get(key) or rename_source_key(key, renamings, [])[0]
        touching = {each for each in converters if each.rename_source_key(renamed)[1]}
        if touching and key not in names:
            raise CheckpointError(f"{key} is quantized, but the model has it split or merged")
        unused |= touching
    return names, shortened + [each for each in conversions if each not in unused]


class Loader:
    """Where transformers' loader puts each of the `stored` tensors, in a model with `keys`."""

    def __init__(self, model: Any, keys: Iterable[str], stored: Iterable[str]) -> None:
        conversions: list[Any] = get_model_conversion_mapping(model)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if not isinstance(each, WeightRenaming)]
        _prime(self._renamings, stored)
        self._prefix, self._keys = model.base_model_prefix, dict.fromkeys(keys, True)
        # A packed stack of experts has the key of a layer, and a float one that of a parameter.
        self._keys |= {key.removesuffix(".weight"): True for key in self._keys}

    def place(self, key: str) -> tuple[str | None, bool]:
        """The model's key, or None if it has none, and whether the values are rearranged."""
        for rules in (self._renamings, self._converters), ([], []):
            name, pattern = rename_source_key(key, *rules, self._prefix, self._keys)
            if name in self._keys:
                return name, pattern is not None
        return None, False


def as_published(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict under the names that the model was published with, as far as they can hold it.

    A packed weight that was published in parts, or as a part, keeps the model's own name.
    """
    if model.config.model_type != type(model.config).model_type:  # it is saved as another type
        return dict(state)
    keys = quantized_keys(state)
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        conversions = [each for each in conversions if type(each).__name__ != "PrefixChange"]
    usable = [each for each in conversions if not _rearranges(each, keys)]
    packed = {name for key in keys for name in (key, *state_keys(state, key))}
    tokens = {key: torch.empty(0) for key in keys}  # by which to find each under its new name
    with temporarily(model, _weight_conversions=usable):
        dense = {key: value for key, value in state.items() if key not in packed}
        renamed: dict[str, Tensor] = revert_weight_conversion(model, dense | tokens)
    new_keys = {id(value): key for key, value in renamed.items()}
    loader = Loader(model, state, renamed)
    for key, token in tokens.items():
        del renamed[new_keys[id(token)]]
        renamed |= _entries_at(new_keys[id(token)], state, key, loader)
    # Not all of transformers' conversions can be undone.
    return renamed if all(loader.place(key)[0] for key in renamed) else dict(state)


def like_source(model: Any, source: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The entries that `model` was loaded from, with its packed weights for their float ones."""
    state = model.state_dict()
    keys, loader = set(quantized_keys(state)), Loader(model, state, source)
    placed: set[object] = set()
    entries, rearranged = {}, {}
    for key, tensor in source.items():
        name, is_rearranged = loader.place(key)
        own = next((each for each in (name, f"{name}.weight") if each in keys), None)
        if is_rearranged:
            rearranged[key] = tensor
        elif own is None:
            entries[key] = tensor
            placed.add(name)
        elif memory_key(state[own]) not in placed:  # a tied weight is stored once
            entries |= _entries_at(key if own == name else f"{key}.weight", state, own, loader)
            placed |= {own, *state_keys(state, own), memory_key(state[own])}
    if rearranged:
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        left = [key for key in state if key not in placed]
        left = [key for key in left if any(_rearranges(each, [key]) for each in conversions)]
        left += [name for key in keys.intersection(left) for name in state_keys(state, key)]
        for key, tensor in as_published(model, {key: state[key] for key in left}).items():
            is_float = key in rearranged and tensor.is_floating_point()
            entries[key] = rearranged[key] if is_float else tensor
    return entries


def _rearranges(conversion: Any, keys: Iterable[str]) -> bool:
    """Whether the conversion splits, merges or transposes any of a model's own `keys`."""
    if isinstance(conversion, WeightRenaming):
        return False
    names = (name for key in keys for name in (key, key.removesuffix(".weight")))
    reverse = conversion.reverse_transform()
    return any(reverse.rename_source_key(name)[1] for name in names)


def _entries_at(
    new: str, state: Mapping[str, Tensor], key: str, loader: Loader
) -> dict[str, Tensor]:
    """The entries of the packed weight at `key`, moved to `new` if the loader brings all back."""
    before, after = key.removesuffix("weight"), new.removesuffix("weight")
    moves = {name: after + name.removeprefix(before) for name in (key, *state_keys(state, key))}
    comes_back = all(loader.place(moved) == (name, False) for name, moved in moves.items())
    return {moved if comes_back else name: state[name] for name, moved in moves.items()}
