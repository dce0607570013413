"""`make_shardable`: hold every packed weight in the form that FSDP2 can shard."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from kbit._torch import any_sharded
from kbit.distributed import disguise
from kbit.formats import QuantizedTensor
from kbit.formats.activations import DEFAULT_THRESHOLD
from kbit.nn.bnb.embedding import Embedding4bit, Embedding8bit
from kbit.nn.bnb.linear4bit import Linear4bit
from kbit.nn.bnb.linear8bit import Linear8bitLt
from kbit.nn.bnb.parameter import QuantizingParameter
from kbit.nn.bnb.parameter_layer import NOT_MOVED, ParameterLayer
from kbit.nn.embedding import QuantEmbedding
from kbit.nn.linear import QuantLinear
from kbit.nn.stored import StoredWeightLayer


class ShardableLinear4bit(QuantLinear):
    """A `QuantLinear` that computes in, and returns, the dtypes that `Linear4bit` does."""

    compute_dtype: torch.dtype | None

    def forward(self, x: Tensor) -> Tensor:
        casts = self.compute_dtype and x.is_floating_point()
        return super().forward(x.to(self.compute_dtype) if casts else x).to(x.dtype)


_TWINS: dict[Any, type[StoredWeightLayer]] = {
    Linear4bit.forward: ShardableLinear4bit,
    Linear8bitLt.forward: QuantLinear,
    Embedding4bit.forward: QuantEmbedding,
    Embedding8bit.forward: QuantEmbedding,
}


def make_shardable(model: nn.Module) -> None:
    """Prepare a quantized model for FSDP2, in place. Call it just before `fully_shard`.

    Codes and scales can then be sharded, under any mixed precision. FSDP2 shards only parameters,
    which the scales of `Linear4bit` and the other bitsandbytes-style layers are not. So those
    layers become a `QuantLinear` or `QuantEmbedding`, with the same memory, hooks and outputs.
    After an error, the model is as it was.

    Args:
        model: A module whose weights are quantized already.

    Raises:
        RuntimeError: A layer is sharded already, or has not been quantized by a first move.
        TypeError: A bitsandbytes-style layer has a `forward` of its own.
    """
    weights = {}
    for name, layer in model.named_modules():
        label, own = name or "the layer", layer._parameters.values()
        if isinstance(layer, ParameterLayer | StoredWeightLayer) and any_sharded(own):
            raise RuntimeError(f"{label} is sharded already; call this before fully_shard")
        if isinstance(layer, ParameterLayer) and (weight := _frozen_weight(label, layer)):
            weights[layer] = weight
    first_holder: dict[Tensor, Any] = {}
    for layer, weight in weights.items():
        holder = first_holder.setdefault(layer.weight, layer)
        _convert(layer, weight)
        layer._parameters.update({name: holder._parameters[name] for name in holder._part_names})
    if disguise.NEEDED:
        _disguise_parts(model)


def _frozen_weight(label: str, layer: ParameterLayer) -> QuantizedTensor | None:
    """None for a float weight that trains, which FSDP2 shards as it does any other."""
    if (weight := layer._packed_weight()) is None:
        waits = isinstance(layer.weight, QuantizingParameter)
        if waits and not getattr(layer.weight, "has_fp16_weights", False):
            raise RuntimeError(f"{label}: {NOT_MOVED}")
    elif getattr(layer.forward, "__func__", None) not in _TWINS:
        kind = type(layer).__name__
        raise TypeError(f"{label} cannot be sharded: this packed {kind} has its own forward")
    return weight


def _convert(layer: Any, weight: QuantizedTensor) -> None:
    layer.__class__ = _TWINS[type(layer).forward]
    del layer._parameters["weight"]
    vars(layer).pop("quant_state", None)
    if isinstance(layer, QuantEmbedding):
        layer._set_up(dataclasses.replace(weight, dtype=vars(layer).pop("dtype")))
    else:
        state = vars(layer).pop("state", None)
        layer._set_up(weight, layer.bias, state.threshold if state else DEFAULT_THRESHOLD)


def _disguise_parts(model: nn.Module) -> None:
    done: dict[Tensor, nn.Parameter] = {}  # so that ties hold
    for layer in model.modules():
        if isinstance(layer, StoredWeightLayer):
            for name, part in zip(layer._part_names, layer._parts(), strict=True):
                if part not in done:
                    done[part] = nn.Parameter(disguise.disguise(part), requires_grad=False)
                layer._parameters[name] = done[part]
