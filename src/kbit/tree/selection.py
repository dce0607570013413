"""Decide which layers of a model to quantize, and give the reason for each one left out."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from kbit.formats.tensor import FLOAT_TYPES
from kbit.nn.base import PackedLayer, parameter_of
from kbit.tree import experts, layers
from kbit.tree.memory import memory_key, model_bytes
from kbit.tree.patterns import matches
from kbit.tree.readers import giving_dtypes

# Layers whose weight a transformers model uses directly, in ways that a packed one cannot serve.
_USED_DIRECTLY = {"": ("dt_proj",), "rwkv": ("attention.output", "feed_forward.value")}
_KEEP_LISTS = "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"
_HEAD = "it is the output head"

Objection = Callable[[nn.Module], str | None]


@dataclass(frozen=True)
class SkippedLayer:
    """A layer with a weight of two or more dimensions that was left as it was.

    Attributes:
        name: The layer's dotted name in the model.
        reason: Why it was not quantized.
        nbytes: Its size in bytes.
    """

    name: str
    reason: str
    nbytes: int


def select(
    model: nn.Module,
    skip: Sequence[str],
    unsuited: Objection,
    wanted: Callable[[str], bool] = lambda name: False,
    packing: bool = False,
) -> tuple[list[list[str]], list[SkippedLayer]]:
    """The names of the layers to quantize, grouped by the weight they share, and the rest.

    An output head is among them only if it is `wanted` by name. Stacks of experts, and weights that
    a transformers model ties, are among them only for `packing`, and not for training.
    """
    names = layers.module_names(model)
    for pattern in skip:
        if not any(matches(name, pattern) for aliases in names.values() for name in aliases):
            raise ValueError(f"skip pattern {pattern!r} matches no module of the model")
    pretrained = [module for module in names if layers.is_pretrained(module)]
    protected = {
        layer: why
        for part in names
        if packing or layers.is_pretrained(part)
        for layer, why in _protected(part).items()
        if why != _HEAD or not wanted(names[layer][0])
    }
    routers: dict[nn.Module, str] = {}
    for part in names if packing else ():
        protected |= dict.fromkeys(giving_dtypes(part), "the model takes a dtype from its weight")
        routers |= dict.fromkeys(experts.routers_in(part), "it is a router")
    reasons = {
        module: _exclusion(module, aliases, skip)
        or routers.get(module)
        or _reason(module, unsuited)
        or protected.get(module)
        for module, aliases in names.items()
        if isinstance(module, PackedLayer) or layers.is_linear(module) or _matrices(module)
    }
    owners, groups = sharers_of(reasons), []

    for module in list(reasons) if packing else ():
        stacks = experts.stacks_of(module)
        own = [owners[memory_key(getattr(module, stack))] for stack in stacks]
        free = not _exclusion(module, names[module], skip) and module not in protected
        free = free and module not in routers
        if stacks and free and all(sharers == [module] for sharers in own):
            groups += [[f"{names[module][0]}.{stack}".lstrip(".")] for stack in stacks]
            del reasons[module]

    for key, sharers in owners.items():
        if not (sharers := [module for module in sharers if module in reasons]):
            continue
        alike = len(set(map(layers.is_transposed, sharers))) == 1
        can_share = len(sharers) == 1 or (alike and (packing or not pretrained))
        if can_share and not any(reasons[module] for module in sharers):
            if all(memory_key(parameter_of(module, "weight")) == key for module in sharers):
                groups.append([name for module in sharers for name in names[module]])
            continue
        for module in sharers:
            other = next((m for m in sharers if m is not module), module)
            reasons[module] = reasons[module] or f"its weight is tied to {names[other][0]}"

    skipped = [
        SkippedLayer(names[module][0], reason, model_bytes(module, recurse=False))
        for module, reason in reasons.items()
        if reason
    ]
    return groups, skipped


def sharers_of(modules: Iterable[nn.Module]) -> dict[object, list[nn.Module]]:
    """For each matrix, the modules that have it as a parameter."""
    owners = defaultdict(list)
    for module in modules:
        for matrix in _matrices(module):
            owners[memory_key(matrix)].append(module)
    return owners


def check_override(
    pattern: str,
    covered: Collection[str],
    quantizes: bool,
    groups: list[list[str]],
    skipped: list[SkippedLayer],
) -> None:
    """Raise if an override, which covers the modules of these names, can have no effect."""
    if any(name in covered for names in groups for name in names):
        return
    if not (left := [layer for layer in skipped if layer.name in covered]):
        raise ValueError(f"the override {pattern!r} matches no layer with a weight")
    if quantizes:
        raise ValueError(f"{left[0].name} has an override, but stays float: {left[0].reason}")


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    own = module.parameters(recurse=False)
    return [p for p in own if not nn.parameter.is_lazy(p) and p.dim() >= 2]


def _exclusion(module: nn.Module, names: list[str], skip: Sequence[str]) -> str | None:
    if any(matches(name, pattern) for name in names for pattern in skip):
        return "it matches skip"
    if isinstance(module, PackedLayer):
        return f"it is a {type(module).__name__} already"
    if any(matches(name, "lora_*") for name in names):
        return "it is an adapter"
    return None


def _reason(module: Any, unsuited: Objection) -> str | None:
    if objection := unsuited(module):
        return objection
    if "forward" in vars(module) and not hasattr(module, "_hf_hook"):
        return "its forward method has been replaced"
    if type(module.weight) is not nn.Parameter:
        return "its weight is not a plain parameter"
    if module.weight.dtype not in FLOAT_TYPES:
        return f"its weight is {module.weight.dtype}"
    return None


def _protected(model: Any) -> dict[nn.Module, str]:
    """The layers that a model's class wants in float, each with the reason."""
    own = (inspect.getattr_static(model, name, None) for name in _KEEP_LISTS)  # not a wrapper's
    kept = [name for each in own for name in ([each] if isinstance(each, str) else each or ())]
    why = dict.fromkeys(kept, "the model asks to keep it in float32")
    if layers.is_pretrained(model):
        direct = _USED_DIRECTLY[""] + _USED_DIRECTLY.get(model.config.model_type or "?", ())
        why |= dict.fromkeys(direct, "the model uses its weight directly")
    protected = {
        module: reason
        for pattern, reason in why.items()
        for name, module in model.named_modules()
        if matches(name, pattern)
    }
    if layers.is_pretrained(model) and (head := head_of(model)) is not None:
        protected |= dict.fromkeys(head.modules(), _HEAD)
    return protected


def head_of(model: Any) -> nn.Module | None:
    """The layer that gives a model's logits. In other models than transformers', the last one."""
    last = next((m for m in reversed(list(model.modules())) if layers.is_linear(m)), None)
    if not layers.is_pretrained(model):
        return last
    head: nn.Module | None = model.get_output_embeddings()
    if head is None and last not in set(model.base_model.modules()):
        return last
    return head
