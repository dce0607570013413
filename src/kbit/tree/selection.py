"""Decide which layers of a model to quantize, and give the reason for each one left out."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from kbit.formats.tensor import FLOAT_TYPES
from kbit.nn.base import PackedLayer
from kbit.tree import experts, layers
from kbit.tree.memory import memory_key, model_bytes
from kbit.tree.patterns import matches

# Layers whose weight a transformers model uses directly, in ways that a packed one cannot serve.
_USED_DIRECTLY = {"": ("dt_proj",), "rwkv": ("attention.output", "feed_forward.value")}
_HEAD = "it is the output head"

Objection = Callable[[nn.Module], str | None]


@dataclass(frozen=True)
class SkippedLayer:
    """A layer with a weight of two or more dimensions that stays as it was."""

    name: str
    reason: str
    nbytes: int


def _not_linear(layer: nn.Module) -> str | None:
    kind = type(layer).__name__
    if not layers.is_linear(layer):
        return f"{kind} is not a linear layer"
    if not layers.is_plain_linear(layer):
        return f"{kind} is a subclass, which may use its weight in other ways"
    return None


def select(
    model: nn.Module,
    skip: Sequence[str],
    unsuited: Objection = _not_linear,
    wanted: Callable[[str], bool] = lambda name: False,
) -> tuple[list[list[str]], list[SkippedLayer]]:
    """The names of the layers to quantize, grouped by the weight they share, and the rest.

    An output head is among them only if it is `wanted` by name.
    """
    names = layers.module_names(model)
    for pattern in skip:
        if not any(matches(name, pattern) for aliases in names.values() for name in aliases):
            raise ValueError(f"skip pattern {pattern!r} matches no module of the model")
    pretrained = [module for module in names if layers.is_pretrained(module)]
    protected = {layer: why for part in pretrained for layer, why in _protected(part).items()}
    protected = {m: why for m, why in protected.items() if why != _HEAD or not wanted(names[m][0])}
    reasons = {
        module: _reason(module, aliases, skip, unsuited) or protected.get(module)
        for module, aliases in names.items()
        if isinstance(module, PackedLayer) or layers.is_linear(module) or _matrices(module)
    }

    owners = defaultdict(list)
    for module in reasons:
        for matrix in _matrices(module):
            owners[memory_key(matrix)].append(module)
    groups = []
    for module in list(reasons) if unsuited is _not_linear else ():
        stacks = experts.stacks_of(module)
        own = [owners[memory_key(module.get_parameter(stack))] for stack in stacks]
        free = not _exclusion(module, names[module], skip) and module not in protected
        if stacks and free and all(sharers == [module] for sharers in own):
            groups += [[f"{names[module][0]}.{stack}".lstrip(".")] for stack in stacks]
            del reasons[module]
    for sharers in owners.values():
        if not (sharers := [module for module in sharers if module in reasons]):
            continue
        # transformers re-ties weights by name after loading, which packed ones would not survive.
        can_share = len(sharers) == 1 or (
            not pretrained and len(set(map(layers.is_transposed, sharers))) == 1
        )
        if can_share and not any(reasons[module] for module in sharers):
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


def _reason(module: Any, names: list[str], skip: Sequence[str], unsuited: Objection) -> str | None:
    if objection := _exclusion(module, names, skip) or unsuited(module):
        return objection
    if "forward" in vars(module):
        return "its forward method has been replaced"
    if type(module.weight) is not nn.Parameter:
        return "its weight is not a plain parameter"
    if module.weight.dtype not in FLOAT_TYPES:
        return f"its weight is {module.weight.dtype}"
    return None


def _protected(model: Any) -> dict[nn.Module, str]:
    """The layers of a transformers model that stay float, each with the reason."""
    protected = {}
    keep = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    direct = _USED_DIRECTLY[""] + _USED_DIRECTLY.get(model.config.model_type or "?", ())
    for name, module in model.named_modules():
        if any(matches(name, pattern) for pattern in keep):
            protected[module] = "the model asks to keep it in float32"
        if any(matches(name, pattern) for pattern in direct):
            protected[module] = "the model uses its weight directly"
    head = model.get_output_embeddings()
    if head is None and model.base_model is not model:
        body = set(model.base_model.modules())
        head = next((m for m in reversed(list(model.modules())) if layers.is_linear(m)), None)
        head = None if head in body else head
    if head is not None:
        protected |= dict.fromkeys(head.modules(), _HEAD)
    return protected
