"""Whether calling a module runs anything but its class's code, which a fused path would skip."""

import inspect
from typing import Any

from torch import nn

FLAG = "_kbit_optimized"  # in the model and its linear layers, so that a copy is optimized too


def is_fused(forward: object) -> bool:
    return getattr(getattr(forward, "func", None), "__module__", "").startswith("kbit.fused.")


def own_forward(module: nn.Module) -> bool:
    """Whether its forward method is that of its class, or a fused one that does the same."""
    forward = vars(module).get("forward")
    return forward is None or is_fused(forward) or _is_of_trl(forward, type(module).forward)


def _is_of_trl(forward: Any, own: Any) -> bool:
    """Its trainers wrap a model's method, and pass on any call that does not ask for their loss."""
    function = getattr(forward, "__func__", None)
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith("trl."):
        return False
    inner = inspect.getclosurevars(forward).nonlocals.get("original_forward")
    return inspect.ismethod(inner) and inner.__func__ in (own, getattr(own, "__wrapped__", None))


def has_hooks(module: nn.Module) -> bool:
    """Not those that transformers leaves behind when it has been asked for hidden states."""
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    return any(getattr(h, "__module__", "") != "transformers.utils.output_capturing" for h in hooks)


def is_plain(module: nn.Module) -> bool:
    """In the backward pass too."""
    is_hooked = module._backward_hooks or module._backward_pre_hooks or has_hooks(module)
    return not is_hooked and own_forward(module)
