"""Read the LoRA adapters that peft has put around a module of experts."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from kbit.nn.experts import Adapter


def is_wrapper(module: nn.Module) -> bool:
    """peft wraps a module once for each of its parameters that is a target."""
    return type(module).__name__ == "ParamWrapper" and "base_layer" in module._modules


def wrappers_of(module: Any) -> Iterator[Any]:
    while is_wrapper(module):
        yield module
        module = module.base_layer


def unwrapped(module: Any) -> Any:
    return module.get_base_layer() if is_wrapper(module) else module


def of_stack(wrapper: Any, names: Iterable[str], transposed: bool) -> list[Adapter]:
    """Views of the named adapters, for a stack that is (experts, in, out) if `transposed`."""
    found, count = [], wrapper.num_experts
    # The update is B @ A in the parameter's own shape, or else its transpose.
    is_upright = getattr(wrapper, "_did_swap_in_out_features", False) != transposed
    for name in names:
        if name in wrapper.lora_A:
            a = wrapper.lora_A[name].weight.unflatten(0, (count, -1))
            b = wrapper.lora_B[name].weight.unflatten(1, (-1, count)).permute(2, 0, 1)
            found.append(Adapter(*((a, b) if is_upright else (b.mT, a.mT)), wrapper.scaling[name]))
    return found
