"""Quantize a model in place."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.types import Device

from kbit.formats import Format
from kbit.ptq.allocation import allocate_bits, check_calibratable
from kbit.ptq.data import calibration_batches
from kbit.ptq.driver import quantized_weights
from kbit.ptq.recipe import make_recipe
from kbit.ptq.report import Report, backend_of, describe_layer
from kbit.tree.checks import check_model
from kbit.tree.layers import is_linear, weight_of
from kbit.tree.memory import model_bytes
from kbit.tree.replacing import replace
from kbit.tree.running import evaluating
from kbit.tree.selection import SkippedLayer, select

Progress = Callable[[str, int, int], None]


def quantize(
    model: nn.Module,
    format: Format | str | None = None,
    *,
    block_size: int | None = None,
    nested: bool | None = None,
    method: str = "search",
    bits: float | None = None,
    calibration: Iterable[Any] | None = None,
    threshold: float | None = None,
    skip: str | Sequence[str] = (),
    compute_device: Device = None,
    progress: Progress | None = None,
) -> Report:
    """Replace the model's linear layers and stacked experts by packed ones, in place and in turn.

    Layers that share a weight share its codes. A weight that is tied to something else, such as an
    embedding, stays float, as does the output head of a transformers model. The report lists them.

    Args:
        model: Any module that contains `nn.Linear` or GPT-2's `Conv1D` layers.
        format: A `Format` or its name. The default is NF4.
        block_size: Overrides the format's block size.
        nested: Overrides whether the format's scales are nested.
        method: `"rtn"` or `"search"`, as in `quantize_tensor`; or `"gptq"`, which calibrates.
        bits: In the place of a format, an average size per weight, scales included. Each layer
            gets its own format, by how much its errors matter on the calibration data.
        calibration: For `"gptq"` and `bits`. Each batch is an input, a mapping of keyword
            arguments, or a sequence with the input first. A causal language model needs none: it
            samples its own text.
        threshold: For int8, the magnitude from which an input column is multiplied in floating
            point. The default is 6, and 0 turns that off.
        skip: Modules to leave alone, with all inside them. A pattern matches any run of a name's
            dotted components and may have wildcards: `"mlp"`, `"layers.0"`, `"*_proj"`.
        compute_device: Where to do the work. Each result goes back to where its weight was.
        progress: Called after each layer with its name, the number done and the total.
    """
    recipe = make_recipe(format, block_size, nested, method, bits, threshold, skip)
    if calibration is not None and not recipe.needs_data:
        raise ValueError(f"calibration data are for gptq and for bits; {method} uses none")
    check_model(model)
    if isinstance(model, nn.Linear) or is_linear(model):
        raise TypeError("a lone layer cannot be replaced in place; use QuantLinear.from_linear")

    # Select. Layers that share a weight go by the first of their names.
    groups, skipped = select(model, recipe.skip)
    sharers, bytes_before = {names[0]: names for names in groups}, model_bytes(model)
    steps, total = itertools.count(1), len(sharers) * (1 if recipe.format else 2)

    def advance(name: str) -> None:
        if progress:
            progress(name, next(steps), total)

    with evaluating(model):
        # Calibrate, if the method or the choice of formats needs it.
        formats, data = dict.fromkeys(sharers, recipe.format) if recipe.format else {}, []
        if recipe.needs_data and sharers:
            check_calibratable(model, [*sharers], bits)
            compute_device = torch.device(compute_device or weight_of(model, groups[0][0]).device)
            data = calibration_batches(model, calibration, compute_device)
            if bits is not None:
                formats = allocate_bits(model, [*sharers], bits, data, compute_device, advance)

        # Quantize and install, a layer at a time.
        done, backends = {}, set()
        for name, weight, used in quantized_weights(model, formats, method, data, compute_device):
            dense = weight_of(model, name).detach()
            if weight is None:
                skipped.append(SkippedLayer(name, "it has a NaN or an infinity", dense.nbytes))
            else:
                done[name] = describe_layer(name, weight, dense, used)
                backends.add(backend_of(weight, used))
                replace(model, sharers[name], weight.to(dense.device), recipe.activations)
            del dense
            advance(name)

    # Report.
    quantized = tuple(done[name] for name in sharers if name in done)
    backend, sizes = " and ".join(sorted(backends)) or "no", (bytes_before, model_bytes(model))
    return Report(recipe.format, method, backend, quantized, tuple(skipped), *sizes)
