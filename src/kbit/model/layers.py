"""Recognise dense layers, and swap quantized ones in for them."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from kbit.formats import QuantizedTensor
from kbit.formats.grid import Grid
from kbit.formats.serialization import CheckpointError
from kbit.model import experts
from kbit.nn import Linear8bitLt, QuantEmbedding, QuantLinear
from kbit.nn.base import parameter_of
from kbit.nn.conv import CONVOLUTIONS
from kbit.nn.linear import DEFAULT_THRESHOLD
from kbit.nn.stored import StoredWeightLayer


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


def replace(
    model: nn.Module,
    names: Sequence[str],
    weight: QuantizedTensor,
    threshold: float = DEFAULT_THRESHOLD,
) -> None:
    """Put quantized layers that share `weight` in the place of the named ones."""
    if experts.is_stack(model, names[0]):
        return experts.replace(model, names[0], weight)
    replacements: dict[nn.Module, nn.Module] = {}
    for name, old in [(name, model.get_submodule(name)) for name in names]:
        if old not in replacements:
            new: nn.Module
            if isinstance(old, nn.Embedding):
                new = QuantEmbedding.from_quantized(weight)
            elif kinds := [kind for kind in CONVOLUTIONS if isinstance(old, kind._twin)]:
                new = kinds[0].from_conv(old, weight)
            else:
                bias: Any = old.bias
                new = QuantLinear.from_quantized(weight, bias, threshold=threshold)
                if is_transposed(old):
                    vars(new)["source_cls"] = TransposedWeight
                if bias is not None and bias.is_meta:
                    vars(new)["_is_hf_initialized"] = False
            inherit(new, old)
            replacements[old] = new
        put(model, name, replacements[old])
    return tie(list(replacements.values()))


def inherit(new: nn.Module, old: nn.Module) -> None:
    new.train(old.training)
    # The same dicts, so that the handles which remove hooks still work.
    vars(new).update({key: hooks for key, hooks in vars(old).items() if _is_hooks(key)})


def put(model: nn.Module, name: str, new: nn.Module | nn.Parameter) -> None:
    if name:
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, new)
    elif isinstance(new, nn.Module):  # a lone layer has no parent, so it turns into the new one
        model.__class__, model.__dict__ = type(new), vars(new)
    else:
        raise TypeError("a lone stack of experts cannot become a parameter in place")


def set_input_grid(layer: Any, grid: Grid | None) -> None:
    if grid and not layer._rounds_input:
        raise CheckpointError(f"a {type(layer).__name__} cannot round its input")
    layer._input_grid = grid


def tie(sharers: Sequence[nn.Module]) -> None:
    """Give layers with equal weights the same parameters, so that moves keep them one."""
    packed = [layer for layer in sharers if isinstance(layer, StoredWeightLayer)]
    for layer in packed[1:]:
        layer._parameters.update({name: packed[0]._parameters[name] for name in layer._part_names})


def thresholds(model: nn.Module) -> dict[str, float]:
    """The outlier threshold of each int8 linear layer. A state dict does not hold them."""
    found = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, QuantLinear) and layer.format.name == "int8":
            found[name] = layer.threshold
        elif isinstance(layer, Linear8bitLt):
            found[name] = layer.state.threshold
    return found


def _is_hooks(attribute: str) -> bool:
    return attribute.startswith(("_forward_", "_backward_", "_is_full_backward_hook"))
