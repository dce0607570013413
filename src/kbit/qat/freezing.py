"""`freeze`: pack what was trained."""

import dataclasses
import math
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from kbit.formats import QuantizedTensor
from kbit.formats.grid import Grid
from kbit.nn.wiring import FixedRounding
from kbit.qat.activations import UNCALIBRATED, InputQuantizer
from kbit.qat.boundaries import BoundaryQuantizer, take_float_state
from kbit.qat.layers import FORWARDS, TrainingLayer, training_layers, unsuited
from kbit.qat.report import QatReport, describe
from kbit.qat.scheme import bits_of
from kbit.tree import layers
from kbit.tree.checks import check_model, is_finite
from kbit.tree.dense import mark
from kbit.tree.memory import model_bytes
from kbit.tree.replacing import put, replace
from kbit.tree.rewiring import fold_away
from kbit.tree.running import evaluating
from kbit.tree.selection import SkippedLayer, select


def freeze(model: nn.Module) -> QatReport:
    """End quantization-aware training: replace each prepared layer by a quantized one, in place.

    The new layers are `kbit.nn.QuantLinear`, `QuantConv*` and `QuantEmbedding`. Their weights equal
    `quantized_weight()` exactly, times the factors of a folded BatchNorm, and they round their
    inputs as in evaluation mode. The floating-point weights are gone afterwards: to train on, keep
    a copy. After an error, the model is as it was.

    Args:
        model: A model from `prepare`, or one built of this package's layers.

    Returns:
        A report of each layer's format, and of the model's size before and after.

    Raises:
        ValueError: No layer is prepared, or a weight or scale is not finite.
        RuntimeError: An activation's scale is not set yet; train or `calibrate` first.
        TypeError: A layer has a `forward` of its own, or a parametrized weight.
    """
    check_model(model)
    if not (found := training_layers(model)):
        raise ValueError("the model has no layer to freeze; call kbit.qat.prepare first")
    bytes_before, names = model_bytes(model), layers.module_names(model)
    sharers, grids, packed, biases = defaultdict(list), {}, {}, {}
    with evaluating(model):
        for name, layer in found.items():
            label, inputs = name or "the layer", layer._rounding_input()
            grids[name] = _grid_of(inputs, f"the input of {label}") if inputs else None
            _check(layer, label, names)
            sharers[key := (layer.weight, layer.weight_quantizer)].extend(names[layer])
            if key not in packed:
                packed[key] = _pack(layer)
            biases[layer] = bias = layer._frozen_bias()
            numbers = layer.weight, packed[key].scales, *([bias] if layer._norm else [])
            if not all(map(is_finite, numbers)):
                raise ValueError(f"{label} has a NaN or an infinity in its weight or scales")
    boundaries = {
        q: _grid_of(q, n[0]) for q, n in names.items() if isinstance(q, BoundaryQuantizer)
    }

    for layer, bias in biases.items():
        if bias is not getattr(layer, "bias", None):
            layer.bias = nn.Parameter(bias.to(layer.weight.dtype), layer.weight.requires_grad)
    folded = {names[layer._norm][0]: name for name, layer in found.items() if layer._norm}
    for layer in found.values():
        if layer._norm:
            fold_away(model, names[layer._norm], layer.weight.device)
    for key, aliases in sharers.items():
        replace(model, aliases, packed[key])
    for quantizer, grid in boundaries.items():
        fixed = FixedRounding(grid, quantizer.scales.device).train(quantizer.training)
        put(model, names[quantizer][0], fixed)
    _remove_load_hooks(model)
    mark(model)

    described = {}
    for name, own in grids.items():
        frozen: Any = model.get_submodule(name)
        frozen._activations = frozen._activations._replace(grid=own)
        described[name] = describe(frozen.format, own and f"{bits_of(own)}-bit")
    groups, others = select(model, [], unsuited)
    skipped = [layer for layer in others if layer.name not in found] + [
        SkippedLayer(name, "it was not prepared", model_bytes(model.get_submodule(name), False))
        for name, *_ in groups
    ]
    rounded = {names[q][0]: f"{bits_of(grid)}-bit" for q, grid in boundaries.items()}
    return QatReport(described, tuple(skipped), bytes_before, model_bytes(model), folded, rounded)


def _grid_of(quantizer: InputQuantizer, label: str) -> Grid:
    if not quantizer._is_calibrated():
        raise RuntimeError(f"{label} is not calibrated; {UNCALIBRATED}")
    if not 0 < (grid := quantizer._frozen_grid()).scale < math.inf:
        raise ValueError(f"{label} has a NaN or an infinity in its scale")
    return grid


def _check(layer: TrainingLayer, label: str, modules: dict[nn.Module, list[str]]) -> None:
    if type(layer).forward not in FORWARDS or not isinstance(layer.weight, nn.Parameter):
        raise TypeError(f"{label} has its own forward, or a computed weight; packing would lose it")
    if layer.weight.is_meta:
        raise ValueError(f"{label} is on the meta device, and has no weights to pack")
    if layer._norm and layer._norm not in modules:
        raise ValueError(
            f"the BatchNorm that folds into {label} is not in the model; "
            "freeze the whole model, and convert to SyncBatchNorm before prepare"
        )


@torch.no_grad()
def _pack(layer: TrainingLayer) -> QuantizedTensor:
    weight = layer.weight_quantizer._pack(layer._to_round())
    if layer._norm is None:
        return weight
    scales = weight.scales.view(weight.shape[0], -1) * layer._norm._gains()[:, None]
    return dataclasses.replace(weight, scales=scales.view(-1))


def _remove_load_hooks(model: nn.Module) -> None:
    for hooks in (module._load_state_dict_pre_hooks for module in model.modules()):
        for key in [
            k for k, each in hooks.items() if getattr(each, "hook", None) is take_float_state
        ]:
            del hooks[key]
