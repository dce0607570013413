"""Swap packed layers in for dense ones."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from kbit._extras import require
from kbit.formats import QuantizedTensor
from kbit.formats.activations import WEIGHT_ONLY, Activations
from kbit.nn import QuantEmbedding, QuantLinear
from kbit.nn.conv import CONVOLUTIONS
from kbit.nn.stored import StoredWeightLayer
from kbit.tree import experts
from kbit.tree.layers import TransposedWeight, is_transposed

_HOOKS = "_forward_", "_backward_", "_is_full_backward_hook"


def replace(
    model: nn.Module,
    names: Sequence[str],
    weight: QuantizedTensor,
    activations: Activations = WEIGHT_ONLY,
) -> None:
    """Put packed layers that share `weight` in the place of the named ones."""
    if experts.is_stack(model, names[0]):
        return experts.replace(model, names[0], weight)
    olds = {name: model.get_submodule(name) for name in names}
    twins = {old: _packed_twin(old, weight, activations) for old in dict.fromkeys(olds.values())}
    for name, old in olds.items():
        put(model, name, twins[old])
    return tie(list(twins.values()))


def _packed_twin(old: Any, weight: QuantizedTensor, activations: Activations) -> nn.Module:
    new: StoredWeightLayer
    if isinstance(old, nn.Embedding):
        new = QuantEmbedding.from_quantized(weight)
    elif kinds := [kind for kind in CONVOLUTIONS if isinstance(old, kind._twin)]:
        new = kinds[0].from_conv(old, weight)
    else:
        new = QuantLinear.from_quantized(weight, old.bias)
        if is_transposed(old):
            vars(new)["source_cls"] = TransposedWeight
    new._activations = activations._replace(int8=new._activations.int8)
    inherit(new, old)
    return new


def inherit(new: nn.Module, old: nn.Module) -> None:
    new.train(old.training)
    # The same dicts, so that the handles which remove hooks still work.
    vars(new).update({key: hooks for key, hooks in vars(old).items() if key.startswith(_HOOKS)})
    if hook := getattr(old, "_hf_hook", None):  # accelerate's, which brings inputs to the device
        require("accelerate.hooks").add_hook_to_module(new, hook)


def put(model: nn.Module, name: str, new: nn.Module | nn.Parameter) -> None:
    if name:
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, new)
    elif isinstance(new, nn.Module):  # a lone layer has no parent, so it turns into the new one
        model.__class__, model.__dict__ = type(new), vars(new)
    else:
        raise TypeError("a lone stack of experts cannot become a parameter in place")


def tie(sharers: Sequence[nn.Module]) -> None:
    """Give layers with equal weights the same parameters, so that moves keep them one."""
    packed = [layer for layer in sharers if isinstance(layer, StoredWeightLayer)]
    for layer in packed[1:]:
        layer._parameters.update({name: packed[0]._parameters[name] for name in layer._part_names})
