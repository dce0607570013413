"""`prepare` a float model for training."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from kbit.nn.unfused import unfuse
from kbit.qat import network
from kbit.qat.freezing import freeze as freeze  # pickles name it here
from kbit.qat.graph import Graph
from kbit.qat.layers import TWINS, TransposedLinear, training_layers, unsuited
from kbit.qat.report import QatReport, describe
from kbit.qat.scheme import Scheme, for_activations, for_weights
from kbit.qat.tracing import trace
from kbit.qat.weights import WeightQuantizer
from kbit.tree import layers
from kbit.tree.checks import check_model
from kbit.tree.memory import model_bytes
from kbit.tree.patterns import matches
from kbit.tree.rewiring import leave_fast_paths, undone_on_error, unfusable
from kbit.tree.selection import SkippedLayer, check_override, select

Override = Scheme | str | Mapping[str, Scheme | str | None] | None
_CHECKS = {"weights": for_weights, "activations": for_activations}
_RESIDUALS = Scheme("int8", zero_point=True)


class _Choice(NamedTuple):
    weights: Scheme | None
    activations: Scheme | None


class _Group(NamedTuple):
    """Layers with one weight."""

    layers: list[Any]
    weights: Scheme
    activations: Scheme | None


def prepare(
    model: nn.Module,
    weights: Scheme | str | None = "int4",
    activations: Scheme | str | None = None,
    *,
    overrides: Mapping[str, Override] | None = None,
    example: Any = None,
    residuals: Scheme | str | None = _RESIDUALS,
    all_layers: bool = False,
) -> QatReport:
    """Set a model's linear, convolution and embedding layers up for quantization-aware training.

    It works in place. Each layer keeps its identity, parameters and hooks, and gains quantizers.
    Those have parameters too, so create the optimizer afterwards. After an error, the model is as
    it was. With `calibrate` in place of training, this gives post-training static quantization.

    Args:
        model: Any module, new or pretrained.
        weights: A `Scheme` or a format's name. None leaves layers in floating point unless they are
            overridden.
        activations: The same for each quantized layer's input. The default is weight-only.
        overrides: Maps the name of a layer or of a module around it, with wildcards, to a scheme
            for the weights, to None for floating point, or to a dict with `"weights"`,
            `"activations"` or both. Later entries win.
        example: An input, a tuple of arguments or a mapping of keyword arguments, on which to trace
            the model for integer-only inference. BatchNorm is then folded, biases are integers, and
            activations are quantized between layers too.
        residuals: With `example`, the scheme at residual sums, concatenations, pooling and the
            outputs of convolutions. The default is int8 with a zero point. None leaves those in
            floating point.
        all_layers: Also quantize `MultiheadAttention`, `LSTM`, `GRU` and transposed convolutions.

    Returns:
        A report of each layer's schemes, and of the layers that were skipped and why.

    Raises:
        ValueError: A scheme is invalid, an override matches nothing, or nothing would be quantized.

    Examples:
        >>> import kbit, torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(16, 4))
        >>> report = kbit.qat.prepare(model, weights="int4", activations="int8")  # W4A8
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        >>> model(torch.randn(8, 16)).square().mean().backward()
        >>> optimizer.step()
        >>> report = kbit.qat.freeze(model)
        >>> type(model[0]).__name__
        'QuantLinear'

    References:
        - Esser et al., "Learned Step Size Quantization" (LSQ), 2020.
        - Jacob et al., "Quantization and Training of Neural Networks for Efficient
          Integer-Arithmetic-Only Inference", 2018.
    """
    check_model(model)
    if weights is None and not overrides:
        raise ValueError(
            "weights is None and there are no overrides, so nothing would be quantized"
        )
    default = _Choice(**_schemes({"weights": weights, "activations": activations}))
    changes = {pattern: _schemes(override) for pattern, override in (overrides or {}).items()}
    between = None if residuals is None else for_activations(residuals)
    if example is None and between not in (None, _RESIDUALS):
        raise ValueError("residual sums are found by tracing; pass an input as example")
    if example is not None and training_layers(model):
        raise ValueError("a model that is prepared already cannot be traced; use one call")
    traced = None if example is None else trace(model, example)

    bytes_before = model_bytes(model)
    with undone_on_error(model) as snapshots:
        fused = unfusable(model) if all_layers else []
        for module in fused:
            unfuse(module)
        groups, skipped = _plan(model, default, changes, all_layers)
        done = {layer for group in groups for layer in group.layers}
        for module in fused:
            if done.isdisjoint(module.children()):
                snapshots[module].restore()
        for layer in done:
            layer.__class__ = TWINS.get(type(layer), TransposedLinear)
        graph, notes = traced and Graph(traced), []
        if graph:
            alone = {g.layers[0]: g.weights for g in groups if len(g.layers) == 1}
            notes += network.fold_norms(model, graph, alone)
        for sharers, own, inputs in groups:
            quantizer = WeightQuantizer(own, sharers[0]._to_round())
            for layer in sharers:
                layer._attach(quantizer, None if isinstance(layer, nn.Embedding) else inputs)
        if graph:
            notes += network.join_quantizers(model, graph, between)
        leave_fast_paths(model)

    described, names = {}, layers.module_names(model)
    for name, layer in training_layers(model).items():
        if layer in done:
            rounding = layer._rounding_input()
            described[name] = describe(layer.weight_quantizer.scheme, rounding and rounding.scheme)
    failures = traced.failures.items() if traced else ()
    named = tuple(dict.fromkeys((names[module][0], why) for module, why in (*failures, *notes)))
    wiring = network.wiring_of(model) if traced else ({}, {})
    return QatReport(described, tuple(skipped), bytes_before, model_bytes(model), *wiring, named)


def _plan(
    model: nn.Module,
    default: _Choice,
    changes: dict[str, dict[str, Scheme | None]],
    all_layers: bool,
) -> tuple[list[_Group], list[SkippedLayer]]:
    covered = {pattern: _covered(model, pattern) for pattern in changes}
    asked = {
        name for p, schemes in changes.items() if schemes.get("weights") for name in covered[p]
    }
    objection = functools.partial(unsuited, all_layers=all_layers)
    groups, skipped = select(model, [], objection, asked.__contains__)
    for pattern, schemes in changes.items():
        check_override(pattern, covered[pattern], any(schemes.values()), groups, skipped)

    planned = []
    for names in groups:
        own = [schemes for p, schemes in changes.items() if covered[p].intersection(names)]
        weights, activations = _choose(names[0], default, own)
        sharers = [*dict.fromkeys(model.get_submodule(name) for name in names)]
        if weights is None:
            size = layers.dense_weight(sharers[0]).nbytes
            skipped.append(SkippedLayer(names[0], "it was asked to stay float", size))
        elif len({getattr(layer, "transposed", False) for layer in sharers}) > 1:
            why = "a convolution and a transposed one share its weight"
            skipped.append(SkippedLayer(names[0], why, layers.dense_weight(sharers[0]).nbytes))
        else:
            planned.append(_Group(sharers, weights, activations))
    return planned, skipped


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
