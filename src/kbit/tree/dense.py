"""Turn packed layers back into float ones."""

from typing import Any

import torch
from torch import Tensor, nn

from kbit._extras import require
from kbit.formats import QuantizedTensor
from kbit.formats.activations import WEIGHT_ONLY
from kbit.formats.tensor import with_table
from kbit.nn import QuantEmbedding, QuantExperts
from kbit.nn.bnb.parameter_layer import ParameterLayer
from kbit.nn.conv import CONVOLUTIONS, SETTINGS
from kbit.nn.conv_transpose import QuantConvTranspose, swap_channels
from kbit.nn.stored import StoredWeightLayer
from kbit.tree import experts, layers
from kbit.tree.checks import check_model
from kbit.tree.memory import memory_key
from kbit.tree.replacing import inherit, put

# By which transformers knows a quantized model.
_MARKS = (
    "hf_quantizer",
    "quantization_method",
    "is_quantized",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
)


def packed_weight(layer: nn.Module) -> QuantizedTensor | None:
    """The weight of any of kbit's layers, or None if it is float."""
    if isinstance(layer, StoredWeightLayer):
        return with_table(layer.quantized_weight)
    return layer._packed_weight() if isinstance(layer, ParameterLayer) else None


def check_reversible(name: str, layer: nn.Module) -> None:
    if getattr(layer, "_activations", WEIGHT_ONLY).grid:
        raise ValueError(f"{name or 'the layer'} rounds its input, which a float layer cannot do")


def float_dtype(model: nn.Module) -> torch.dtype | None:
    """Of what is not quantized. An int8 weight does not remember its own."""
    floats = (p for p in model.parameters() if type(p) is nn.Parameter and p.is_floating_point())
    return getattr(max(floats, key=Tensor.numel, default=None), "dtype", None)


def follow_dtype(model: nn.Module) -> None:
    """Have packed layers decode to the one dtype of the float parameters, if those have changed."""
    dtypes = {p.dtype for p in model.parameters() if p.is_floating_point()}
    for layer in model.modules() if len(dtypes) == 1 else ():
        if isinstance(layer, StoredWeightLayer):
            (layer._dtype,) = dtypes


def float_twin(layer: Any, values: Tensor) -> nn.Module:
    """The layer that was quantized, with `values` in the shape of the packed weight."""
    twin: Any
    with torch.device("meta"):
        if layers.was_transposed(layer):
            twin, values = require("transformers").Conv1D(*values.shape), values.t()
        elif isinstance(layer, nn.Linear):
            twin = nn.Linear(layer.in_features, layer.out_features)
        elif isinstance(layer, QuantConvTranspose):
            twin, values = layer._float_twin(), swap_channels(values, layer.groups)
        elif isinstance(layer, CONVOLUTIONS):
            twin = layer._twin(**{name: getattr(layer, name) for name in SETTINGS[:-1]})
        else:
            twin = nn.Embedding(len(values), values.shape[1], getattr(layer, "padding_idx", None))
    twin.weight = nn.Parameter(values.contiguous())
    if hasattr(layer, "bias"):
        twin.bias = layer.bias
        if twin.bias is not None and twin.bias.dtype != values.dtype:
            twin.bias = nn.Parameter(twin.bias.to(values.dtype), twin.bias.requires_grad)
    inherit(twin, layer)
    result: nn.Module = twin
    return result


def dequantize(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Replace every quantized layer of a model by a floating-point one, in place.

    The weights keep their rounded values: this does not bring back the originals.

    Args:
        model: A module that contains quantized layers.
        dtype: The dtype of the new weights. By default, that of the model's floating-point
            parameters, or else the one that was quantized.

    Raises:
        ValueError: A layer quantizes its input, as `kbit.qat` trained it to.
    """
    check_model(model)
    decode_layers(model, [layer for layer in model.modules() if packed_weight(layer)], dtype)
    unmark(model)


def decode_layers(
    model: nn.Module, packed: list[nn.Module], dtype: torch.dtype | None = None
) -> None:
    """`dequantize` for these layers alone. It empties the list."""
    dtype, names = dtype or float_dtype(model), layers.module_names(model)
    for layer in packed:
        check_reversible(names[layer][0], layer)
    shared: dict[object, Any] = {}
    while packed:  # each is freed as its twin takes its place
        layer = packed.pop()
        weight = packed_weight(layer)
        assert weight is not None
        if isinstance(layer, QuantExperts):
            experts.restore(model, names.pop(layer)[0], weight.dequantize(dtype))
            continue
        twin = float_twin(layer, weight.dequantize(dtype))
        twin.weight = shared.setdefault(memory_key(weight.codes), twin.weight)
        for name in names.pop(layer):
            put(model, name, twin)


def mark(model: nn.Module) -> None:
    """Set the flags by which peft and `Trainer` know a model with a frozen, quantized base."""
    for part in filter(layers.is_pretrained, model.modules()):
        packed = [module for module in part.modules() if isinstance(module, StoredWeightLayer)]
        if bits := min((layer._spec.format.bits for layer in packed), default=None):
            vars(part).setdefault("quantization_method", "kbit")
            vars(part)[f"is_loaded_in_{8 if bits > 4 else 4}bit"] = True
            _lead_with_floats(part)


def _lead_with_floats(model: nn.Module) -> None:
    """Libraries take a model's dtype from its first parameter, which is mostly an embedding's."""
    holder, _, name = next(model.named_parameters())[0].rpartition(".")[0].rpartition(".")
    children = (parent := model.get_submodule(holder))._modules
    if isinstance(children.get(name), QuantEmbedding) and not hasattr(parent, "__getitem__"):
        firsts = ((n, next(child.parameters(), None)) for n, child in parent.named_children())
        floats = [n for n, first in firsts if first is not None and first.is_floating_point()]
        parent._modules = dict.fromkeys(floats[:1]) | children


def unmark(model: nn.Module) -> None:
    for part in filter(layers.is_pretrained, model.modules()):
        for mark in _MARKS:
            vars(part).pop(mark, None)
        vars(part.config).pop("quantization_config", None)
