"""Follow transformers as it renames, splits and merges tensors, with packed ones among them."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, revert_weight_conversion

from kbit.checkpoint.conversions import Loader
from kbit.checkpoint.reader import Checkpoint, PackedWeight, zero_biases
from kbit.checkpoint.stacks import Stacks, entries_of
from kbit.layouts import quantized_keys, read_tensor, state_keys
from kbit.layouts.untrusted import CheckpointError
from kbit.nn import QuantExperts
from kbit.nn.lazy_weight import decoded
from kbit.tree.memory import memory_key
from kbit.tree.rewiring import is_rewired
from kbit.tree.running import temporarily

STATE_KEY_ENDINGS = r"weight\.[\w.]+$|\.(SCB|weight_format)$"
_PASSED_OVER = "packed.weight.piece"  # it has one of those endings


class StackRenaming(WeightRenaming):
    """Gives the loader one entry of each packed stack as its parameter, and hides the others."""

    def __init__(self, moves: dict[str, str]) -> None:
        super().__init__(_PASSED_OVER, _PASSED_OVER)
        self._moves = moves

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self._moves.get(source_key, source_key), None


def find_parameters(
    model: Any, checkpoint: Checkpoint, stored: Container[str], conversions: Sequence[Any]
) -> tuple[dict[str, PackedWeight], list[Any]]:
    """The packed weight for each parameter that has one, and the conversions that get it there."""
    state, left = model.state_dict(), dict(checkpoint.packed)
    loader = Loader(model, state, [*checkpoint.dense, *left], conversions)
    stacks, weights, moves = Stacks(model, loader), {}, dict[str, str]()
    for name, pieces in stacks.among([*left]).items():
        weights[name] = stacks.joined(pieces, left)
        for key in pieces:
            del left[key]
            moves |= dict.fromkeys((key, *state_keys(stored, key)), _PASSED_OVER)
        moves[key] = moves[key.removesuffix(".weight")] = name
    moves |= {key: _PASSED_OVER for key in zero_biases(checkpoint) if not loader.place(key)[0]}

    def touching(name: str) -> set[Any]:
        return {each for each in loader.converters if each.rename_source_key(name)[1]}

    for key, weight in left.items():
        if (own := loader.renamed(key) or "") in state:
            weights[own] = weight
        elif touching(loader.after_renamings(key)):
            raise CheckpointError(f"{key} is quantized, but the model has it split or merged")
    unused = {each for name in weights for each in touching(name)}
    last = StackRenaming({loader.after_renamings(key): name for key, name in moves.items()})
    return weights, [*(each for each in conversions if each not in unused), last]


def as_published(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict under the names that the model was published with, as far as they can hold it.

    A packed weight keeps the model's own name if it was published transposed, interleaved or as a
    part of another, or in parts that would share a block.
    """
    if model.config.model_type != type(model.config).model_type:  # it is saved as another type
        return dict(state)
    if is_rewired(model):  # it is rebuilt from its keys, before the loader renames any
        return dict(state)
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:
        conversions = _usual_conversions(model)
    stacks, rest = _published_stacks(model, state, conversions)
    keys = quantized_keys(rest)
    usable = [each for each in conversions if not _rearranges(each, keys)]
    packed = {name for key in keys for name in (key, *state_keys(rest, key))}
    tokens = {key: torch.empty(0) for key in keys}  # by which to find each under its new name
    dense = {key: value for key, value in rest.items() if key not in packed}
    renamed = _reverted(model, dense | tokens, usable)
    new_keys = {id(value): key for key, value in renamed.items()}
    loader = Loader(model, state, renamed)
    for key, token in tokens.items():
        del renamed[new_keys[id(token)]]
        renamed |= _entries_at(new_keys[id(token)], state, key, loader)
    # Not all of transformers' conversions can be undone.
    return renamed | stacks if all(loader.place(key)[0] for key in renamed) else dict(state)


def _reverted(model: Any, state: dict[str, Tensor], conversions: list[Any]) -> dict[str, Tensor]:
    with temporarily(model, _weight_conversions=conversions):
        renamed: dict[str, Tensor] = revert_weight_conversion(model, state)
    return renamed


def _published_stacks(
    model: Any, state: Mapping[str, Tensor], conversions: list[Any]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The entries of the packed stacks that can have their published names, and all others."""
    sizes = {n: len(m) for n, m in model.named_modules() if isinstance(m, QuantExperts)}
    sizes = {name: size for name, size in sizes.items() if f"{name}.weight" in state}
    keys = _stack_keys(model, sizes, conversions)
    return _stacks_under(keys, Stacks(model, Loader(model, state, keys)), state)


def _stack_keys(model: Any, sizes: Mapping[str, int], conversions: list[Any]) -> list[str]:
    """The published keys of stacks with so many experts."""
    tokens = {name: torch.empty(size, 2, 1) for name, size in sizes.items()}
    kinds = "MergeModulelist", "Concatenate"
    steps = ((each, getattr(each, "operations", ())) for each in conversions)
    plain = [each for each, ops in steps if all(type(op).__name__ in kinds for op in ops)]
    return [*_reverted(model, tokens, plain)] if tokens else []


def expert_keys(model: Any, sizes: Mapping[str, int]) -> dict[str, list[str]]:
    """For each stack that is published as layers, their keys in the order of its rows."""
    keys = _stack_keys(model, sizes, _usual_conversions(model))
    found = Stacks(model, Loader(model, model.state_dict(), keys)).among(keys)
    return {name: [*own] for name, own in found.items() if len(own) > 1}


def _usual_conversions(model: Any) -> list[Any]:
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    return [each for each in conversions if type(each).__name__ != "PrefixChange"]


def _stacks_under(
    keys: Sequence[str], stacks: Stacks, state: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The entries of the packed stacks that these keys can hold, and the rest of `state`."""
    entries, rest = dict[str, Tensor](), dict(state)
    for name, pieces in stacks.among(keys).items():
        is_whole = len(pieces) == next(iter(pieces.values())).of
        if is_whole and (own := state_keys(state, key := f"{name}.weight")):
            found = entries_of(read_tensor(state, key), [*pieces]) or {}
            entries |= found
            for each in (key, *own) if found else ():
                del rest[each]
    return entries, rest


def like_source(model: Any, source: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The entries that `model` was loaded from, with its packed weights for their float ones."""
    whole = model.state_dict()
    stacks = Stacks(model, loader := Loader(model, whole, source))
    entries, state = _stacks_under([*source], stacks, whole)
    keys, rearranged = set(quantized_keys(state)), {}
    placed: set[object] = set()
    for key, tensor in source.items():
        name, is_rearranged = loader.place(key)
        own = next((each for each in (name, f"{name}.weight") if each in keys), None)
        if own is None and (piece := stacks.piece(key)):
            entries |= {key: tensor} if piece.stack in state else {}
            placed.add(piece.stack)
        elif is_rearranged:
            rearranged[key] = tensor
        elif own is None:
            entries[key] = tensor
            placed.add(name)
        elif memory_key(state[own]) not in placed:  # a tied weight is stored once
            entries |= _entries_at(key, state, own, loader)
            placed |= {own, *state_keys(state, own), memory_key(state[own])}
    if rearranged:
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        left = [key for key in state if key not in placed]
        left = [key for key in left if any(_rearranges(each, [key]) for each in conversions)]
        left += [name for key in keys.intersection(left) for name in state_keys(state, key)]
        for key, tensor in as_published(model, {key: decoded(state[key]) for key in left}).items():
            is_float = key in rearranged and tensor.is_floating_point()
            entries[key] = rearranged[key] if is_float else tensor
    return entries


def spare_tensors(model: Any, source: Mapping[str, Tensor], packed: Container[str]) -> list[Tensor]:
    """What `like_source` will keep beside the model's own, once the `packed` layers are so.

    Those are the tensors that it does not use, and further copies of a tied float weight.
    """
    state, spare, seen = model.state_dict(), [], set[object]()
    loader = Loader(model, state, source)
    for key, tensor in source.items():
        name, is_rearranged = loader.place(key)
        if name is None or name not in state:
            spare.append(tensor)
        elif not is_rearranged and name.removesuffix(".weight") not in packed:
            spare += [tensor] * (memory_key(state[name]) in seen)
            seen.add(memory_key(state[name]))
    return spare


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
