"""Pack a subclass of one of PyTorch's layers, and keep the arithmetic that it adds.

The packed class comes between the subclass and PyTorch's own. So `super().forward` reaches the
codes, and `self.weight` is the lazy weight.
"""

import functools
from typing import Any

from torch import nn

from kbit.formats.tensor import PART_NAMES

# What makes a layer a packed one, or is accelerate's.
_NOT_CARRIED = {"weight", "bias", *PART_NAMES, "source_cls", "_spec", "_dtype", "_part_names"}
_NOT_CARRIED |= {"_activations", "forward", "_old_forward", "_hf_hook", "_compiled_call_impl"}
_OWN_WEIGHT = "kbit.qat.", "kbit.nn.bnb.", "bitsandbytes.", "torch.nn.utils."


def is_subclass(layer: nn.Module) -> bool:
    """Whether its class is someone's own, below one of PyTorch's."""
    kind = getattr(layer, "_float_class", type(layer))
    is_known = kind.__module__.startswith(("torch.", "kbit.", "bitsandbytes."))
    return not is_known and kind.__base__ is not nn.Module


def has_own_weight(layer: nn.Module) -> bool:
    """Whether its class rounds or computes the weight, which is then all that it adds."""
    return any(kind.__module__.startswith(_OWN_WEIGHT) for kind in type(layer).__mro__)


def take_after(new: Any, old: Any) -> None:
    """Give a packed layer what its float one adds to PyTorch's class, or the other way round."""
    if has_own_weight(old):
        return
    if float_class := getattr(old, "_float_class", None):
        new.__class__ = float_class
    elif is_subclass(old) and not hasattr(old, "_spec") and not hasattr(new, "_float_class"):
        new.__class__ = _packed_subclass(old.__class__, new.__class__)
    for group in "__dict__", "_parameters", "_buffers", "_modules":
        own, others = getattr(new, group), getattr(old, group)
        own.update({k: v for k, v in others.items() if k not in own and k not in _NOT_CARRIED})
    new._non_persistent_buffers_set |= old._non_persistent_buffers_set


@functools.cache
def _packed_subclass(float_class: type, packed_class: type) -> Any:
    def reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (float_class, packed_class), layer.__getstate__()

    members = {"_float_class": float_class, "__reduce_ex__": reduce, "__module__": __name__}
    return type(f"Quant{float_class.__name__}", (float_class, packed_class), members)


def _blank(float_class: type, packed_class: type) -> Any:
    """Pickles name this function."""
    return object.__new__(_packed_subclass(float_class, packed_class))
