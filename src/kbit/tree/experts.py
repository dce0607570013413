"""Recognise the stacked weights of a mixture of experts, and swap packed ones in for them."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kbit.formats import QuantizedTensor
from kbit.formats.tensor import FLOAT_TYPES
from kbit.nn import QuantExperts
from kbit.nn.lazy_weight import LazyWeight
from kbit.nn.offloading import take_hook
from kbit.tree import grouping

_ROUTERS = "gate", "shared_expert_gate"
_ORDER = "_parameters_before_kbit"


def stacks_of(module: nn.Module) -> list[str]:
    """The names of its own parameters that hold a matrix for each expert."""
    count = getattr(module, "num_experts", None)
    if count is None and "expert" not in type(module).__name__.lower():
        return []
    return [
        name
        for name, p in module.named_parameters(recurse=False)
        if type(p) in (nn.Parameter, LazyWeight) and p.dim() == 3 and p.dtype in FLOAT_TYPES
        if count in (None, len(p)) and min(p.shape[1:]) > 1 and len(p) and "bias" not in name
    ]


def all_stacks(model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{name}.{own}".lstrip("."): getattr(module, own)
        for name, module in model.named_modules()
        for own in stacks_of(module)
    }


def routers_in(module: nn.Module) -> Iterator[nn.Module]:
    """If it is a mixture of experts, the modules that choose and weigh those."""
    is_mixture = "experts" in module._modules or "router" in module._modules
    for name, child in module.named_children() if is_mixture else ():
        if name in _ROUTERS or "router" in name:
            yield from child.modules()


def holder_of(model: nn.Module, name: str) -> tuple[Any, str]:
    """The module that has the named stack, and its name there."""
    parent, _, own = name.rpartition(".")
    return model.get_submodule(parent), own


def is_stack(model: nn.Module, name: str) -> bool:
    holder, own = holder_of(model, name)
    return own in stacks_of(holder)


def as_rows(model: nn.Module, name: str, stack: Tensor | None = None) -> Tensor:
    """The named stack, or other values for it, as the matrix that `QuantExperts` holds."""
    holder, own = holder_of(model, name)
    stack = getattr(holder, own) if stack is None else stack
    return (stack.transpose(1, 2) if grouping.is_transposed(holder) else stack).flatten(0, 1)


def as_stored(model: nn.Module, name: str, rows: QuantizedTensor) -> QuantizedTensor:
    """Llama 4's rows keep three dimensions. That tells them from the ones in `stored_shapes`."""
    holder, own = holder_of(model, name)
    if not grouping.is_llama4(holder):
        return rows
    count = len(getattr(holder, own))
    shape = torch.Size((count, rows.shape[0] // count, rows.shape[-1]))
    return dataclasses.replace(rows, shape=shape)


def stored_shapes(model: nn.Module, name: str) -> list[tuple[int, ...]]:
    """Those that a packed weight may have. kbit 0.1.0 did not transpose Llama 4's stacks."""
    holder, own = holder_of(model, name)
    count, a, b = getattr(holder, own).shape
    if grouping.is_llama4(holder):
        return [(count, b, a), (count * a, b)]
    return [(count * b, a) if grouping.is_transposed(holder) else (count * a, b)]


def replace(model: nn.Module, name: str, weight: QuantizedTensor) -> None:
    """`weight` has one of the `stored_shapes`."""
    holder, own = holder_of(model, name)
    is_current = tuple(weight.shape) == stored_shapes(model, name)[0]
    transposed = is_current and grouping.is_transposed(holder)
    packed = QuantExperts(weight, len(getattr(holder, own)), transposed)
    take_hook(packed, holder)
    vars(holder).setdefault(_ORDER, [*holder._parameters])
    delattr(holder, own)
    holder.add_module(own, packed.train(holder.training))
    grouping.take_over(holder)


def restore(model: nn.Module, name: str, rows: Tensor) -> None:
    """Put a parameter with these values in the place of a packed stack."""
    if not name:
        raise TypeError("a lone stack of experts cannot become a parameter in place")
    holder, own = holder_of(model, name)
    packed = getattr(holder, own)
    stack = rows.view(len(packed), -1, rows.shape[-1])
    put_parameter(
        holder, own, nn.Parameter((stack.mT if packed.transposed else stack).contiguous())
    )
    if not any(isinstance(child, QuantExperts) for child in holder.children()):
        grouping.hand_back(holder)
        vars(holder).pop(_ORDER, None)


def put_parameter(holder: nn.Module, name: str, stack: nn.Parameter) -> None:
    """At its old place among the others. peft nests its wrappers, and so names them, by that."""
    del holder._modules[name]
    held = holder._parameters | {name: stack}
    holder._parameters = {key: held[key] for key in vars(holder).get(_ORDER, ()) if key in held}
    holder._parameters |= held
