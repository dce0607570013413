"""Quantize a model in place."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit.formats import Format, QuantizedTensor
from kbit.formats.format import is_own
from kbit.kernels import dispatch
from kbit.kernels.interface import codes_of
from kbit.model import batches, experts, layers, mixing
from kbit.model.calibration import calibrated
from kbit.model.checks import check_model, check_options, choose_format, is_finite
from kbit.model.memory import model_bytes
from kbit.model.report import QuantizedLayer, Report, SkippedLayer
from kbit.model.selection import select
from kbit.ops import quantize_tensor
from kbit.ops.search import squared_error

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
    chosen = choose_format(format, block_size, nested, bits)
    threshold = check_options(chosen, method, threshold)
    check_model(model)
    if isinstance(model, nn.Linear) or layers.is_linear(model):
        raise TypeError("a lone layer cannot be replaced in place; use QuantLinear.from_linear")
    groups, skipped = select(model, [skip] if isinstance(skip, str) else list(skip))

    bytes_before, aliases = model_bytes(model), {names[0]: names for names in groups}
    advance = _counter(progress, len(aliases) * (1 if chosen else 2))
    weights = _weights(
        model, [*aliases], chosen, bits, method, calibration, compute_device, advance
    )

    quantized, backends = {}, set()
    with batches.evaluating(model):
        for name, weight, used in weights:
            dense = layers.weight_of(model, name).detach()
            if weight is None:
                skipped.append(SkippedLayer(name, "it has a NaN or an infinity", dense.nbytes))
                advance(name)
                continue
            sizes = (weight.shape[0], weight.shape[1]), dense.nbytes, weight.nbytes
            error = _relative_error(weight, dense)
            quantized[name] = QuantizedLayer(name, *sizes, weight.format, used, error)
            backends.add(_backend(weight, used))
            layers.replace(model, aliases[name], weight.to(dense.device), threshold)
            del dense
            advance(name)
    backend = " and ".join(sorted(backends)) or "no"
    in_order = tuple(quantized[name] for name in aliases if name in quantized)
    totals = bytes_before, model_bytes(model)
    return Report(chosen, method, backend, in_order, tuple(skipped), *totals)


def _weights(
    model: nn.Module,
    names: list[str],
    format: Format | None,
    bits: float | None,
    method: str,
    calibration: Iterable[Any] | None,
    compute_device: Device,
    advance: Callable[[str], None],
) -> Iterator[tuple[str, QuantizedTensor | None, str]]:
    """Each layer's quantized weight, or None if it is not finite, and the method that gave it."""
    needs_data = method == "gptq" or bits is not None
    if calibration is not None and not needs_data:
        raise ValueError(f"calibration data are for gptq and for bits; {method} uses none")
    formats = dict.fromkeys(names, format) if format else {}
    if needs_data and names:
        for name in names:
            if not is_finite(layers.weight_of(model, name)):
                raise ValueError(f"{name} has a NaN or an infinity, so nothing can be calibrated")
        device = torch.device(compute_device or layers.weight_of(model, names[0]).device)
        if bits is not None:
            mixing.budget([layers.weight_of(model, name).shape for name in names], bits)
        data = batches.for_calibration(model, calibration, device)
        if bits is not None:
            formats = mixing.choose_formats(model, names, bits, data, device, advance)
        if method == "gptq":
            observable = {n: f for n, f in formats.items() if not experts.is_stack(model, n)}
            for name, weight in calibrated(model, observable, data, device):
                del formats[name]
                yield name, weight, method
    method = "search" if method == "gptq" else method
    for name, own in formats.items():
        dense = layers.weight_of(model, name).detach().to(compute_device)
        yield name, quantize_tensor(dense, own, method=method) if is_finite(dense) else None, method


def _counter(progress: Progress | None, total: int) -> Callable[[str], None]:
    done = itertools.count(1)
    return lambda name: progress(name, next(done), total) if progress else None


def _relative_error(weight: QuantizedTensor, dense: Tensor) -> float:
    if dense.is_meta:
        return math.nan
    dense = dense.to(weight.device)
    norm = torch.linalg.vector_norm(dense, dtype=torch.promote_types(dense.dtype, torch.float32))
    return float((squared_error(weight, dense).sqrt() / norm).nan_to_num(0))


def _backend(weight: QuantizedTensor, method: str) -> str:
    if method != "rtn":
        return dispatch.pick("best_scales", weight.device, "int8")[0]
    if is_own(weight.format):
        return "reference"
    operation = "quantize" if weight.format.codebook else "quantize_rows"
    return dispatch.pick(operation, weight.device, codes_of(weight.format))[0]
