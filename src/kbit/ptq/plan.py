"""Which layers of a model a recipe quantizes, and to what. Every route asks here."""

import math
from typing import Any, NamedTuple

from torch import nn

from kbit.formats import Format
from kbit.formats.format import for_a_model
from kbit.nn.offloading import offloading_hook
from kbit.nn.subclasses import is_subclass
from kbit.ptq.choices import alike_sets, formats_for
from kbit.ptq.mixes import block_index, for_rows
from kbit.ptq.recipe import Recipe
from kbit.tree import experts, layers
from kbit.tree.patterns import matches, names_itself
from kbit.tree.selection import SkippedLayer, check_override, head_of, select, sharers_of


class Plan(NamedTuple):
    """Layers that share a weight go by the first of their names."""

    sharers: dict[str, list[str]]
    formats: dict[str, Format]
    skipped: list[SkippedLayer]
    choices: dict[tuple[str, ...], tuple[Format, ...]]
    """The layers that `formats` lacks, in sets that get one format, and those that they can get."""

    @property
    def undecided(self) -> list[str]:
        return [name for names in self.choices for name in names]


def make_plan(model: nn.Module, recipe: Recipe) -> Plan:
    if any(map(offloading_hook, model.modules())):
        raise ValueError(
            "accelerate has offloaded some of the model's weights; quantize first and offload "
            "afterwards, or give from_pretrained a KbitConfig with the device map"
        )
    names, asked = layers.module_names(model), _asked(model, recipe)
    tables = _tables(model) if recipe.chooses_for_tables else set()
    unsaved = {
        key.rpartition(".")[0] for key in getattr(model, "_keys_to_ignore_on_save", ()) or ()
    }

    def unsuited(layer: nn.Module) -> str | None:
        if names[layer][0] in unsaved:
            return "the model computes its weight, and does not save it"
        return _unsuited(layer, any(map(is_wanted, names[layer])))

    def is_wanted(name: str) -> bool:
        return bool(asked[name]) if name in asked else name in tables

    groups, skipped = select(model, recipe.skip, unsuited, is_wanted, packing=True)
    everything = [*(name for each in names.values() for name in each), *experts.all_stacks(model)]
    for pattern, format in recipe.overrides.items():
        covered = {name for name in everything if matches(name, pattern)}
        check_override(pattern, covered, bool(format), groups, skipped)
    plan = Plan({}, {}, skipped, {})
    blocks = 1 + max((block_index(name) or 0 for name in everything), default=0)
    for first, *others in groups:
        weight, format = layers.outline_of(model, first), asked.get(first, recipe.format)
        if format is None and first in asked:
            skipped.append(SkippedLayer(first, "it was asked to stay float", weight.nbytes))
            continue
        if recipe.mix and first not in asked:
            format = recipe.mix.format_of(first, blocks)
        if format and weight.dim() == 2 and not (format := for_rows(format, weight.shape[1])):
            skipped.append(
                SkippedLayer(first, "GGUF's blocks do not divide its rows", weight.nbytes)
            )
            continue
        plan.sharers[first] = [first, *others]
        if format:
            plan.formats[first] = for_a_model(_for_shape(format, weight.shape))
    _list_choices(model, plan, recipe)
    return plan


def _list_choices(model: nn.Module, plan: Plan, recipe: Recipe) -> None:
    undecided = [name for name in plan.sharers if name not in plan.formats]
    for names in alike_sets(model, undecided, recipe.among):
        weights = [layers.outline_of(model, name) for name in names]
        if formats := formats_for(recipe.among, {w.shape[1] for w in weights}, weights[0].dtype):
            plan.choices[tuple(names)] = tuple(_for_shape(f, weights[0].shape) for f in formats)
            continue
        for name, weight in zip(names, weights, strict=True):
            del plan.sharers[name]
            reason = "the blocks of no format divide its rows"
            plan.skipped.append(SkippedLayer(name, reason, weight.nbytes))


def _heads(model: nn.Module) -> set[nn.Module]:
    parts = [*filter(layers.is_pretrained, model.modules())] or [model]
    return {m for head in map(head_of, parts) if head is not None for m in head.modules()}


def _tables(model: nn.Module) -> set[str]:
    """The names of the head and the embeddings."""
    heads, names = set(filter(layers.is_linear, _heads(model))), layers.module_names(model)
    return {n for m in names if m in heads or _is_table(names[m][0], m) for n in names[m]}


def _is_table(name: str, layer: nn.Module) -> bool:
    """T5's attention biases are an embedding too, but a tiny one."""
    return layers.is_embedding(layer) and not matches(name, "*attention_bias")


def _asked(model: nn.Module, recipe: Recipe) -> dict[str, Format | None]:
    """The format, or None for float, of each layer that is not left to the recipe's main one."""
    names = layers.module_names(model)
    has_parts, heads = any(map(layers.is_pretrained, names)), _heads(model)
    asked: dict[str, Format | None] = {}
    by_default = set(experts.all_stacks(model))
    for layer, aliases in names.items():
        if format := _by_kind(aliases[0], layer, layer in heads, recipe):
            asked |= dict.fromkeys(aliases, format)
        if layers.is_linear(layer) and not (has_parts and layer in heads):
            by_default.update(aliases)
    replaceable = [
        name for m, aliases in names.items() if layers.is_replaceable(m) for name in aliases
    ]
    for pattern, format in recipe.overrides.items():
        for name in {*by_default, *replaceable}:
            # A pattern for a whole block does not reach what would otherwise stay float.
            reaches = name in by_default or name in asked or names_itself(name, pattern)
            if matches(name, pattern) and (reaches or format is None):
                asked[name] = format
    for sharers in sharers_of(names).values():
        tied = [name for layer in sharers for name in names[layer]]
        if formats := {asked[name] for name in tied if name in asked}:
            if len(formats) > 1 and None not in formats:
                raise ValueError(f"{' and '.join(tied)} share one weight, so give them one format")
            asked |= dict.fromkeys(tied, None if None in formats else formats.pop())
        elif recipe.mix and not heads.isdisjoint(sharers):
            asked |= dict.fromkeys(tied, Format(recipe.mix.head))
        elif recipe.mix and any(map(layers.is_embedding, sharers)):
            asked |= dict.fromkeys(tied, recipe.format)
    return asked


def _by_kind(name: str, layer: nn.Module, is_head: bool, recipe: Recipe) -> Format | None:
    if _is_table(name, layer):
        return recipe.embeddings
    if layers.is_convolution(layer):
        return (is_head and recipe.head) or recipe.convolutions
    return recipe.head if is_head and layers.is_linear(layer) else None


def _unsuited(layer: Any, is_asked: bool) -> str | None:
    kind = type(layer).__name__
    if is_asked and layers.is_replaceable(layer):
        return None
    if is_asked and getattr(layer, "max_norm", None) is not None:
        return "max_norm rewrites its weight"
    if not layers.is_linear(layer):
        return f"{kind} is not a linear layer"
    is_like_one = is_subclass(layer) and layers.is_replaceable(layer)
    if not (layers.is_plain_linear(layer) or (is_like_one and layers.multiplies_plainly(layer))):
        return f"{kind} is a subclass, which may use its weight in other ways"
    return None


def _for_shape(format: Format, shape: tuple[int, ...]) -> Format:
    """A scale for each row means, in a convolution, one for each output channel."""
    if format._parts.activations == "fp8":  # as tensor cores need it
        return Format(format.name, max(math.prod(shape[1:]), 1))
    if len(shape) == 2 or format.block_size is not None:
        return format
    return Format("sint8", math.prod(shape[1:]))
