"""Quantize a model in place."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit.formats import Format
from kbit.formats.format import as_format, check_for_layers, is_own
from kbit.kernels import dispatch
from kbit.kernels.interface import codes_of
from kbit.model import layers
from kbit.model.report import QuantizedLayer, Report, SkippedLayer, model_bytes
from kbit.model.selection import select
from kbit.nn.linear import DEFAULT_THRESHOLD
from kbit.ops import quantize_tensor
from kbit.ops.codec import check_method
from kbit.ops.int8 import check_threshold

Progress = Callable[[str, int, int], None]


def quantize(
    model: nn.Module,
    format: Format | str = "nf4",
    *,
    block_size: int | None = None,
    nested: bool | None = None,
    method: str = "rtn",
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
        format: A `Format` or its name.
        block_size: Overrides the format's block size.
        nested: Overrides whether the format's scales are nested.
        method: How scales and codes are chosen; see `quantize_tensor`.
        threshold: For int8, the magnitude from which an input column is multiplied in floating
            point. The default is 6, and 0 turns that off.
        skip: Modules to leave alone, with all inside them. A pattern matches any run of a name's
            dotted components and may have wildcards: `"mlp"`, `"layers.0"`, `"*_proj"`.
        compute_device: Where to do the work. Each result goes back to where its weight was.
        progress: Called after each layer with its name, the number done and the total.
    """
    format = as_format(format, block_size, nested)
    threshold = check_options(format, method, threshold)
    check_model(model)
    if isinstance(model, nn.Linear) or layers.is_linear(model):
        raise TypeError("a lone layer cannot be replaced in place; use QuantLinear.from_linear")
    groups, skipped = select(model, [skip] if isinstance(skip, str) else list(skip))

    operation = "quantize" if format.codebook else "quantize_rows"
    bytes_before, quantized, backends = model_bytes(model), [], set()
    for done, names in enumerate(groups, 1):
        dense = layers.weight_of(model, names[0]).detach()
        home, dense = dense.device, dense.to(compute_device)
        if is_finite(dense):
            weight = quantize_tensor(dense, format, method=method).to(home)
            layers.replace(model, names, weight, threshold)
            shape = weight.shape[0], weight.shape[1]
            quantized.append(QuantizedLayer(names[0], shape, dense.nbytes, weight.nbytes))
            backend = dispatch.pick(operation, dense.device, codes_of(format))[0]
            backends.add("reference" if is_own(format) else backend)
        else:
            skipped.append(SkippedLayer(names[0], "it has a NaN or an infinity", dense.nbytes))
        if progress:
            progress(names[0], done, len(groups))
    backend = " and ".join(sorted(backends)) or "no"
    sizes = bytes_before, model_bytes(model)
    return Report(format, method, backend, tuple(quantized), tuple(skipped), *sizes)


def check_options(format: Format, method: str, threshold: float | None) -> float:
    """Returns the threshold to use."""
    check_for_layers(format)
    check_method(method)
    if threshold is None:
        return DEFAULT_THRESHOLD
    if format.name != "int8":
        raise ValueError(f"an outlier threshold is for int8, not for {format.name}")
    check_threshold(threshold)
    return threshold


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, not {type(model).__name__}")


def is_finite(weight: Tensor) -> bool:
    if weight.is_meta or not weight.numel():
        return True
    return bool(torch.stack(weight.aminmax()).float().isfinite().all())
