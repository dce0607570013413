"""Read what a linear layer multiplies by, as it stands now. Nothing is copied."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kbit.formats.tensor import parts_of, spec_of
from kbit.fused.structure import Unfusable
from kbit.kernels.steps import Matrix
from kbit.nn import Linear4bit, Linear8bitLt, QuantLinear
from kbit.tree.dense import packed_weight

_PEFT = "peft.tuners.lora.layer", "peft.tuners.lora.bnb"
_LORA_CLASSES = "Linear", "Linear4bit", "Linear8bitLt"


class Adapter(NamedTuple):
    down: Tensor
    up: Tensor
    factor: float


class Weights(NamedTuple):
    matrix: Matrix
    adapters: tuple[Adapter, ...] = ()


def weights_of(layer: Any, dtype: torch.dtype) -> Weights:
    """`dtype` is that of the activations."""
    kind = type(layer)
    if kind.__module__ in _PEFT and kind.__name__ in _LORA_CLASSES:
        return Weights(weights_of(layer.base_layer, dtype).matrix, _adapters(layer))
    bias = layer._parameters.get("bias")
    # Detached, since a layer of bitsandbytes' kind casts its bias in place when it is called.
    bias = bias if bias is None else bias.detach().to(dtype).contiguous()
    if kind is QuantLinear and not layer._activations.grid:
        return Weights(Matrix(layer._spec, [*map(_plain, layer._parts())], bias))
    if kind in (Linear4bit, Linear8bitLt) and (weight := packed_weight(layer)):
        return Weights(Matrix(spec_of(weight), parts_of(weight), bias))
    if kind is nn.Linear and layer.weight.dtype == dtype:
        return Weights(Matrix(None, [_plain(layer.weight)], bias))
    if kind.__module__.startswith("bitsandbytes."):
        raise Unfusable("its layers are those of bitsandbytes; open it with kbit.load")
    raise Unfusable(f"a {kind.__name__} in it does more than multiply in {dtype}")


def _plain(tensor: Tensor) -> Tensor:
    if type(tensor) is not nn.Parameter or not tensor.is_contiguous():
        raise Unfusable("a weight of it is strided, sharded or computed")
    return tensor


def _adapters(layer: Any) -> tuple[Adapter, ...]:
    if layer.merged and layer.disable_adapters:
        raise Unfusable("its adapters have yet to be unmerged")
    found = []
    for name in () if layer.merged or layer.disable_adapters else layer.active_adapters:
        if name in layer.lora_A:
            down, up = layer.lora_A[name], layer.lora_B[name]
            is_plain = name not in layer.lora_variant and up.bias is None
            if not is_plain or down.weight.dtype != up.weight.dtype or down.weight.itemsize > 4:
                raise Unfusable("its adapters are not plain LoRA")
            found.append(Adapter(_plain(down.weight), _plain(up.weight), layer.scaling[name]))
    return tuple(found)
