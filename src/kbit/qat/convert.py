"""`prepare` a float model for training, and `freeze` it afterwards."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from kbit.qat.activations import UNCALIBRATED
from kbit.qat.layers import TWINS, TrainingLayer, TransposedLinear, obstacle
from kbit.qat.report import QatReport
from kbit.qat.scheme import Scheme, bits_of, for_activations, for_weights
from kbit.qat.weights import WeightQuantizer
from kbit.tree import layers
from kbit.tree.checks import check_model, is_finite
from kbit.tree.dense import mark
from kbit.tree.memory import model_bytes
from kbit.tree.patterns import matches
from kbit.tree.replacing import replace
from kbit.tree.selection import SkippedLayer, check_override, select

Override = Scheme | str | Mapping[str, Scheme | str | None] | None
_FORWARDS = {kind.forward for kind in (*TWINS.values(), TransposedLinear)}
_CHECKS = {"weights": for_weights, "activations": for_activations}


class _Choice(NamedTuple):
    weights: Scheme | None
    activations: Scheme | None


def prepare(
    model: nn.Module,
    weights: Scheme | str | None = "int4",
    activations: Scheme | str | None = None,
    *,
    overrides: Mapping[str, Override] | None = None,
) -> QatReport:
    """Make the linear, convolution and embedding layers train through quantization, in place.

    Each keeps its identity, parameters and hooks, and gains quantizers. Those have parameters too,
    so make the optimizer afterwards. After an error, the model is as it was.

    Args:
        model: Any module, new or pretrained.
        weights: A `Scheme` or a format's name. None leaves layers float unless overridden.
        activations: The same for each quantized layer's input, which by default stays float.
        overrides: From the name of a layer or of a module around it, with wildcards, to a scheme
            for the weights, None for a float layer, or a dict with `"weights"`, `"activations"` or
            both. Later entries win.
    """
    check_model(model)
    if weights is None and not overrides:
        raise ValueError(
            "weights is None and there are no overrides, so nothing would be quantized"
        )
    default = _Choice(**_schemes({"weights": weights, "activations": activations}))
    changes = {pattern: _schemes(override) for pattern, override in (overrides or {}).items()}
    covered = {pattern: _covered(model, pattern) for pattern in changes}
    asked = {
        name for p, schemes in changes.items() if schemes.get("weights") for name in covered[p]
    }
    groups, skipped = select(model, [], _unsuited, asked.__contains__)
    for pattern, schemes in changes.items():
        check_override(pattern, covered[pattern], any(schemes.values()), groups, skipped)

    bytes_before, planned = model_bytes(model), []
    for names in groups:
        own = [schemes for p, schemes in changes.items() if covered[p].intersection(names)]
        choice = _choose(names[0], default, own)
        sharers = dict.fromkeys(model.get_submodule(name) for name in names)
        weight = layers.dense_weight(next(iter(sharers)))
        if choice.weights is None:
            skipped.append(SkippedLayer(names[0], "it was asked to stay float", weight.nbytes))
            continue
        quantizer = WeightQuantizer(choice.weights, weight)
        planned += [(layer, quantizer, choice.activations) for layer in sharers]
    for layer, quantizer, scheme in planned:
        layer.__class__ = TWINS.get(type(layer), TransposedLinear)
        assert isinstance(layer, TrainingLayer)
        layer._attach(quantizer, None if isinstance(layer, nn.Embedding) else scheme)
    _leave_fast_paths(model)

    done, described = {layer for layer, *_ in planned}, {}
    for name, layer in _training_layers(model).items():
        if layer in done:
            inputs = layer.input_quantizer
            described[name] = _describe(layer.weight_quantizer.scheme, inputs and inputs.scheme)
    return QatReport(described, tuple(skipped), bytes_before, model_bytes(model))


def _schemes(override: Override) -> dict[str, Scheme | None]:
    given = override if isinstance(override, Mapping) else {"weights": override}
    for key in given.keys() - _CHECKS.keys():
        raise ValueError(f"an override has 'weights' and 'activations', not {key!r}")
    return {key: None if value is None else _CHECKS[key](value) for key, value in given.items()}


def _covered(model: nn.Module, pattern: str) -> set[str]:
    """A pattern that names modules from the root on means only those."""
    if not isinstance(pattern, str):
        raise TypeError(f"an override's key is a layer's name, not {pattern!r}")
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    anchored = any(matches(name, pattern, anchored=True) for name in names)
    return {name for name in names if matches(name, pattern, anchored)}


def _choose(name: str, choice: _Choice, overrides: list[dict[str, Scheme | None]]) -> _Choice:
    for schemes in overrides:
        if schemes.get("activations") and not schemes.get("weights", choice.weights):
            raise ValueError(f"{name} cannot have quantized activations and float weights")
        choice = choice._replace(**schemes)
    return choice


def _unsuited(layer: nn.Module) -> str | None:
    kind = type(layer).__name__
    if isinstance(layer, TrainingLayer):
        return "it is prepared already"
    if type(layer) in TWINS or layers.is_plain_linear(layer):
        return obstacle(layer)
    if isinstance(layer, tuple(TWINS)) or layers.is_linear(layer):
        return f"{kind} is a subclass, which may use its weight in other ways"
    return f"{kind} is no linear, convolution or embedding layer"


def _leave_fast_paths(model: nn.Module) -> None:
    """In evaluation, PyTorch's encoder would read its layers' float weights and not call them."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def _training_layers(model: nn.Module) -> dict[str, TrainingLayer]:
    return {name: m for name, m in model.named_modules() if isinstance(m, TrainingLayer)}


def _describe(weights: object, activations: object) -> str:
    return f"weights {weights}; activations {activations or 'float'}"


def freeze(model: nn.Module) -> QatReport:
    """Pack each training layer into a `QuantLinear`, `QuantConv*` or `QuantEmbedding`, in place.

    The packed weights equal `quantized_weight()` exactly, and inputs are rounded as they were in
    evaluation. The float weights are gone afterwards: to train on, keep a copy. After an error,
    the model is as it was.
    """
    check_model(model)
    if not (found := _training_layers(model)):
        raise ValueError("the model has no layer to freeze; call kbit.qat.prepare first")
    bytes_before, names = model_bytes(model), layers.module_names(model)
    sharers, grids, packed = defaultdict(list), {}, {}
    for name, layer in found.items():
        label, inputs, weight = name or "the layer", layer.input_quantizer, layer.weight
        if inputs and not inputs._fitted:
            raise RuntimeError(f"the input of {label} is not calibrated; {UNCALIBRATED}")
        if type(layer).forward not in _FORWARDS or not isinstance(weight, nn.Parameter):
            raise TypeError(
                f"{label} has its own forward, or a computed weight; packing would lose it"
            )
        if weight.is_meta:
            raise ValueError(f"{label} is on the meta device, and has no weights to pack")
        sharers[key := (weight, layer.weight_quantizer)].extend(names[layer])
        if key not in packed:
            packed[key] = layer.weight_quantizer._pack(layers.dense_weight(layer))
        grids[name] = grid = inputs._frozen_grid() if inputs else None
        sound = is_finite(weight) and is_finite(packed[key].scales)
        if not sound or (grid and not 0 < grid.scale < math.inf):
            raise ValueError(f"{label} has a NaN or an infinity in its weight or scales")

    for key, aliases in sharers.items():
        replace(model, aliases, packed[key])
    mark(model)
    described = {}
    for name, grid in grids.items():
        frozen: Any = model.get_submodule(name)
        frozen._activations = frozen._activations._replace(grid=grid)
        described[name] = _describe(frozen.format, grid and f"{bits_of(grid)}-bit")
    groups, others = select(model, [], _unsuited)
    skipped = [layer for layer in others if layer.name not in found] + [
        SkippedLayer(name, "it was not prepared", model_bytes(model.get_submodule(name), False))
        for name, *_ in groups
    ]
    return QatReport(described, tuple(skipped), bytes_before, model_bytes(model))
