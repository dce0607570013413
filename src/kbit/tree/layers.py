"""Recognise dense layers, and find their weights."""

import sys
from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from kbit.nn import QuantLinear
from kbit.nn.base import parameter_of
from kbit.nn.bnb.linear8bit import Linear8bitLt
from kbit.nn.conv import CONVOLUTIONS
from kbit.tree import experts


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` that imports nothing: an instance implies that its module is loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_pretrained(model: nn.Module) -> bool:
    """Whether this is a model of the transformers library."""
    return _is_instance(model, "transformers.modeling_utils", "PreTrainedModel")


class TransposedWeight(nn.Module):
    """Marks a layer that stands in for GPT-2's `Conv1D`."""


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer that stores its weight as (in, out)."""
    stands_in = isinstance(layer, TransposedWeight)
    return stands_in or _is_instance(layer, "transformers.pytorch_utils", "Conv1D")


def was_transposed(layer: nn.Module) -> bool:
    """Whether a packed layer took a `Conv1D`'s place. transformers marks its own that way too."""
    source = getattr(layer, "source_cls", object)
    return issubclass(source, TransposedWeight) or source.__name__ == "Conv1D"


def is_linear(layer: nn.Module) -> bool:
    """Whether it is a linear layer with a `weight` parameter."""
    dense = isinstance(layer, nn.Linear) and not isinstance(layer, QuantLinear)
    return dense or is_transposed(layer)


def is_plain_linear(layer: nn.Module) -> bool:
    """A subclass may compute anything, so only the two classes themselves can be replaced."""
    return is_linear(layer) and type(layer).__base__ is nn.Module


def is_replaceable(layer: nn.Module) -> bool:
    is_embedding = type(layer) is nn.Embedding and layer.max_norm is None
    is_convolution = any(type(layer) is kind._twin for kind in CONVOLUTIONS)
    return is_plain_linear(layer) or is_embedding or is_convolution


def dense_weight(layer: Any) -> Tensor:
    """A layer's weight, as (out, in) if it is a linear one."""
    weight: Tensor = parameter_of(layer, "weight")
    return weight.t() if is_transposed(layer) else weight


def weight_of(model: nn.Module, name: str, values: Tensor | None = None) -> Tensor:
    """The weight of a layer or stack of experts, or other values for it, as it gets packed."""
    if experts.is_stack(model, name):
        return experts.as_rows(model, name, values)
    layer = model.get_submodule(name)
    if values is None:
        return dense_weight(layer)
    return values.t() if is_transposed(layer) else values


def module_names(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Each module, with every name under which the model holds it."""
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    return dict(names)


def thresholds(model: nn.Module) -> dict[str, float]:
    """The outlier threshold of each int8 linear layer. A state dict does not hold them."""
    found = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, QuantLinear) and layer._activations.int8 == "token":
            found[name] = layer.threshold
        elif isinstance(layer, Linear8bitLt):
            found[name] = layer.state.threshold
    return found
