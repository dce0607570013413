"""Recognise dense layers, and find their weights."""

import copy
import sys
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from kbit.nn import QuantLinear
from kbit.nn.base import PackedLayer, parameter_of
from kbit.nn.bnb.linear8bit import Linear8bitLt
from kbit.nn.conv import CONVOLUTIONS
from kbit.nn.stored import StoredWeightLayer
from kbit.nn.subclasses import has_own_weight
from kbit.tree import experts


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` that imports nothing: an instance implies that its module is loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_pretrained(model: nn.Module) -> bool:
    """Whether this is a model of the transformers library."""
    return _is_instance(model, "transformers.modeling_utils", "PreTrainedModel")


def is_diffusers(model: nn.Module) -> bool:
    return _is_instance(model, "diffusers.models.modeling_utils", "ModelMixin")


def has_packed(model: nn.Module) -> bool:
    """Whether any of its layers is one of kbit's own, and not one named as in bitsandbytes."""
    return any(isinstance(module, StoredWeightLayer) for module in model.modules())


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
    """One of the two classes themselves. A subclass may compute anything."""
    return is_linear(layer) and type(layer).__base__ is nn.Module


def is_embedding(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Embedding) and not isinstance(layer, PackedLayer)


def is_convolution(layer: nn.Module) -> bool:
    kinds = tuple(kind._twin for kind in CONVOLUTIONS)
    return isinstance(layer, kinds) and not isinstance(layer, PackedLayer)


def is_replaceable(layer: Any) -> bool:
    """Whether a packed layer can take its place."""
    is_table = is_embedding(layer) and layer.max_norm is None
    has_kind = is_linear(layer) or is_table or is_convolution(layer)
    return (
        has_kind
        and type(layer._parameters.get("weight")) is nn.Parameter
        and not has_own_weight(layer)
    )


def multiplies_plainly(layer: nn.Module) -> bool:
    """Whether a subclass of `nn.Linear`, such as Falcon's, gives the plain product in a trial."""
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = torch.randn(3, 4, 4, generator=generator, device="cpu", dtype=torch.float32)
    trial, own = copy.copy(layer), None if layer.bias is None else bias[0]
    trial.__class__ = kind = getattr(layer, "_float_class", type(layer))
    vars(trial).update(_parameters=layer._parameters | {"weight": weight, "bias": own})
    try:
        with torch.no_grad():
            product = kind.forward(trial, x)
            return torch.allclose(product, nn.functional.linear(x, weight, own), atol=1e-5)
    except Exception:  # someone's own code, which may want other shapes or arguments
        return False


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


def outline_of(model: nn.Module, name: str) -> Tensor:
    """`weight_of`, on the meta device. A transposed stack would be copied for its shape."""
    if not experts.is_stack(model, name):
        return torch.empty_like(weight_of(model, name), device="meta")
    stack = getattr(*experts.holder_of(model, name))
    return weight_of(model, name, torch.empty(stack.shape, dtype=stack.dtype, device="meta"))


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
