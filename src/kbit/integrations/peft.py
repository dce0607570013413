"""Have peft count packed layers, train copies of them, and start adapters from their weights."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from kbit.fused.projection import frozen_projection, project
from kbit.integrations import experts
from kbit.integrations.patching import around
from kbit.methods import quantize_tensor
from kbit.nn import QuantLinear
from kbit.tree import dense
from kbit.tree.layers import has_packed
from kbit.tree.memory import packed_surplus

_Method = Callable[..., Any]
_LORA = "peft.tuners.lora.layer"


@around("peft.peft_model", "PeftModel.get_nb_trainable_parameters")
@around("peft.mixed_model", "PeftMixedModel.get_nb_trainable_parameters")
def _count(original: _Method, model: nn.Module) -> tuple[int, int]:
    trainable, total = original(model)
    return trainable, total + packed_surplus(model)


@around(_LORA, "Linear.forward")
@around("peft.tuners.lora.bnb", "Linear4bit.forward")
@around("peft.tuners.lora.bnb", "Linear8bitLt.forward")
def _forward(original: _Method, layer: Any, *args: Any, **options: Any) -> Any:
    """In the class, since adapters may come after `kbit.optimize`."""
    is_usual = not is_compiling() and len(args) == 1 and not options
    projection = is_usual and frozen_projection(layer, *args)
    return project(projection, *args) if projection else original(layer, *args, **options)


@around("peft.tuners.tuners_utils", "BaseTuner.inject_adapter")
def _inject(original: _Method, tuner: Any, model: nn.Module, *args: Any, **options: Any) -> Any:
    """`prepare_model_for_kbit_training` casts parameters one by one, which no layer can notice."""
    dense.follow_dtype(model)
    with experts.stacks_as_parameters(model):
        return original(tuner, model, *args, **options)


@around("peft.utils.other", "ModulesToSaveWrapper.update")
def _copy_in_float(
    original: _Method, wrapper: Any, adapter_name: str, *args: Any, **options: Any
) -> Any:
    experts.put_stacks_back(wrapper.original_module)
    is_new = adapter_name not in wrapper.modules_to_save and options.get("tied_module") is None
    if is_new and any(map(dense.packed_weight, wrapper.original_module.modules())):
        dense.dequantize(trained := copy.deepcopy(wrapper.original_module))
        wrapper.modules_to_save[adapter_name] = trained
    return original(wrapper, adapter_name, *args, **options)


@around(_LORA, "LoraLayer.olora_init")
@around(_LORA, "LoraLayer.pissa_init")
def _start_from_weight(original: _Method, layer: Any, *args: Any, **options: Any) -> None:
    """These move a part of the weight into the adapter. What remains is quantized again."""
    if not isinstance(packed := layer.base_layer, QuantLinear):
        original(layer, *args, **options)
        return
    weight, stand_in = packed.quantized_weight, nn.Linear(1, 1, device="meta")
    stand_in.weight = nn.Parameter(weight.dequantize(torch.float32), requires_grad=False)
    with _on_base(layer, stand_in):
        original(layer, *args, **options)
    packed._take_weight(quantize_tensor(stand_in.weight, packed.format, method="search"))


@around(_LORA, "_ConvNd.update_layer")
def _adapt_convolution(original: _Method, layer: Any, *args: Any, **options: Any) -> Any:
    """peft makes the adapter's two convolutions of its base layer's class."""
    weight = dense.packed_weight(base := layer.base_layer)
    with _on_base(layer, dense.float_twin(base, weight.dequantize()) if weight else base):
        return original(layer, *args, **options)


@contextlib.contextmanager
def _on_base(layer: Any, stand_in: nn.Module) -> Iterator[None]:
    own, layer.base_layer = layer.base_layer, stand_in
    try:
        yield
    finally:
        layer.base_layer = own


@around(_LORA, "LoraLayer.loftq_init")
def _start_from_error(
    original: _Method, layer: Any, adapter_name: str, *args: Any, **options: Any
) -> None:
    if not has_packed(layer.base_layer):
        original(layer, adapter_name, *args, **options)
        return
    warnings.warn(
        "LoftQ starts an adapter as the error of quantizing. Quantized weights have none, so it "
        "starts at zero; apply LoftQ to the float model, and quantize afterwards",
        stacklevel=2,
    )
    layer.reset_lora_parameters(adapter_name, True)
