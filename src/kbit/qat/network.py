"""Turn prepared layers into one integer network, by what their graph shows."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from kbit.nn.wiring import attach
from kbit.qat.boundaries import BoundaryQuantizer, take_float_state
from kbit.qat.folding import FoldedNorm, fold
from kbit.qat.graph import Graph
from kbit.qat.layers import training_layers
from kbit.qat.scheme import Scheme, scale_dtype
from kbit.tree.layers import module_names
from kbit.tree.rewiring import NORMS

Notes = list[tuple[nn.Module, str]]


def fold_norms(model: nn.Module, graph: Graph, schemes: Mapping[nn.Module, Scheme]) -> Notes:
    """`schemes` has that of the weight, for each layer that shares it with no other."""
    notes, layers = [], {norm: layer for layer, norm in graph.norms().items()}
    for norm in (module for module in model.modules() if isinstance(module, NORMS)):
        layer: Any = layers.get(norm)
        if why := _obstacle(norm, layer, schemes.get(layer)):
            notes.append((norm, f"not folded, since {why}"))
        else:
            fold(layer, norm, schemes[layer].granularity == "tensor")
    return notes  # type: ignore[return-value]


def _obstacle(norm: Any, layer: Any, scheme: Scheme | None) -> str | None:
    if type(norm) not in NORMS:
        return f"{type(norm).__name__} is a subclass"
    if norm.running_var is None or not norm.track_running_stats:
        return "it has no running statistics"
    if scheme is None:
        return "it is not the only reader of one quantized layer's channels"
    if scale_dtype(scheme) != torch.float32:
        return "16-bit scales cannot hold its factors"
    if isinstance(size := scheme.granularity, int) and layer._by_channel()[0].numel() % size:
        return "the layer's blocks cross its channels"
    return None


def join_quantizers(model: nn.Module, graph: Graph, residuals: Scheme | None) -> Notes:
    """Leave each tensor one quantizer, and add those between the layers."""
    layers = training_layers(model).values()
    schemes: dict[nn.Module, Scheme] = {
        layer: layer.input_quantizer.scheme for layer in layers if layer.input_quantizer
    }
    folds: dict[nn.Module, nn.Module] = {layer: layer._norm for layer in layers if layer._norm}
    boundaries, sharers, gaps = graph.roundings(schemes, folds, residuals)
    for layer in layers:
        layer._has_integer_bias = layer in schemes
    for first, *others in sharers:
        for other in others:
            _share(other, first.input_quantizer, comes_rounded=False)
    for (module, side), scheme, before_relu, readers, device in boundaries:
        attach(module, side, quantizer := BoundaryQuantizer(scheme, device, before_relu))
        for reader in readers:
            _share(reader, quantizer, comes_rounded=True)
    if boundaries:
        model.register_load_state_dict_pre_hook(take_float_state)
    return gaps


def _share(layer: nn.Module, quantizer: object, comes_rounded: bool) -> None:
    del layer.input_quantizer
    vars(layer).update(input_quantizer=None, _shared=quantizer, _comes_rounded=comes_rounded)


def wiring_of(model: nn.Module) -> tuple[dict[str, str], dict[str, str]]:
    """The report's `folded` and `rounded`."""
    names = {module: own[0] for module, own in module_names(model).items()}
    folded = {name: names[m._layer] for m, name in names.items() if isinstance(m, FoldedNorm)}
    return folded, {n: str(m.scheme) for m, n in names.items() if isinstance(m, BoundaryQuantizer)}
