"""Recognise the stacked weights of a mixture of experts, and swap packed ones in for them."""

import copy
from typing import Any

from torch import Tensor, nn

from kbit.formats import QuantizedTensor
from kbit.formats.tensor import FLOAT_TYPES
from kbit.nn import QuantExperts
from kbit.nn.offloading import take_hook


def stacks_of(module: nn.Module) -> list[str]:
    """The names of its own parameters that hold a matrix for each expert."""
    count = getattr(module, "num_experts", None)
    if count is None and "expert" not in type(module).__name__.lower():
        return []
    return [
        name
        for name, p in module.named_parameters(recurse=False)
        if type(p) is nn.Parameter and p.dim() == 3 and p.dtype in FLOAT_TYPES
        if count in (None, len(p)) and min(p.shape[1:]) > 1 and len(p) and "bias" not in name
    ]


def all_stacks(model: nn.Module) -> dict[str, nn.Parameter]:
    return {
        f"{name}.{own}".lstrip("."): module.get_parameter(own)
        for name, module in model.named_modules()
        for own in stacks_of(module)
    }


def _holder(model: nn.Module, name: str) -> tuple[Any, str]:
    parent, _, own = name.rpartition(".")
    return model.get_submodule(parent), own


def is_stack(model: nn.Module, name: str) -> bool:
    holder, own = _holder(model, name)
    return own in stacks_of(holder)


def as_rows(model: nn.Module, name: str, stack: Tensor | None = None) -> Tensor:
    """The named stack, or other values for it, as the matrix that `QuantExperts` holds."""
    holder, own = _holder(model, name)
    stack = holder.get_parameter(own) if stack is None else stack
    return (stack.transpose(1, 2) if _is_transposed(holder) else stack).flatten(0, 1)


def _is_transposed(holder: nn.Module) -> bool:
    return bool(getattr(holder, "is_transposed", False))


def replace(model: nn.Module, name: str, weight: QuantizedTensor) -> None:
    holder, own = _holder(model, name)
    packed = QuantExperts(weight, len(holder.get_parameter(own)), _is_transposed(holder))
    take_hook(packed, holder)
    delattr(holder, own)
    holder.add_module(own, packed.train(holder.training))
    # transformers' other implementations would decode all experts, and not just those in use.
    if hasattr(getattr(holder, "config", None), "_experts_implementation_internal"):
        holder.config = copy.copy(holder.config)
        holder.config._experts_implementation_internal = "eager"
