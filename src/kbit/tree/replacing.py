"""Swap packed layers in for dense ones."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from kbit.formats import QuantizedTensor
from kbit.formats.activations import WEIGHT_ONLY, Activations
from kbit.nn import QuantEmbedding, QuantLinear
from kbit.nn.conv import CONVOLUTIONS
from kbit.nn.conv_transpose import TRANSPOSED, pack_transposed
from kbit.nn.offloading import take_hook
from kbit.nn.stored import StoredWeightLayer
from kbit.nn.subclasses import take_after
from kbit.tree import experts
from kbit.tree.layers import TransposedWeight, is_pretrained, is_transposed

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
    elif isinstance(old, TRANSPOSED):
        new = pack_transposed(old, weight)
    elif kinds := [kind for kind in CONVOLUTIONS if isinstance(old, kind._twin)]:
        new = kinds[0].from_conv(old, weight)
    else:
        new = QuantLinear.from_quantized(weight, old.bias)
        if is_transposed(old):
            vars(new)["source_cls"] = TransposedWeight
    # Whether inputs become int8 is for the format to say.
    new._activations = activations._replace(int8=new._activations.int8)
    inherit(new, old)
    return new


def inherit(new: nn.Module, old: nn.Module) -> None:
    take_after(new, old)
    new.train(old.training)
    # The same dicts, so that the handles which remove hooks still work.
    vars(new).update({key: hooks for key, hooks in vars(old).items() if key.startswith(_HOOKS)})
    take_hook(new, old)


def put(model: nn.Module, name: str, new: nn.Module) -> None:
    if name:
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, new)
    else:  # a lone layer has no parent, so it turns into the new one
        model.__class__, model.__dict__ = type(new), vars(new)


def tie(sharers: Sequence[nn.Module]) -> None:
    """Give layers with equal weights the same parameters, so that moves keep them one."""
    packed = [layer for layer in sharers if isinstance(layer, StoredWeightLayer)]
    for layer in packed[1:]:
        layer._parameters.update({name: packed[0]._parameters[name] for name in layer._part_names})


def record_broken_ties(model: nn.Module) -> None:
    """Tell a transformers model that weights which it declares as tied now differ."""

    def held(part: nn.Module, key: str) -> object:
        layer, _, name = key.rpartition(".")
        own = part.get_submodule(layer)._parameters
        return own.get(name, own.get("codes"))

    part: Any
    for part in filter(is_pretrained, model.modules()):
        ties: dict[str, str] = getattr(part, "all_tied_weights_keys", {})
        broken = [key for key, source in ties.items() if held(part, key) is not held(part, source)]
        for key in broken:
            del ties[key]
        # The flag unties all or nothing, and in T5 and its like it also scales the logits. Without
        # it, transformers still keeps stored weights apart if they differ.
        if broken and not ties and not part.config.is_encoder_decoder:
            for config in part.config, part.config.get_text_config():
                config.tie_word_embeddings = False
