"""Merge peft's LoRA adapters into a quantized model without rounding them away."""

import importlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kbit.checkpoint import hub
from kbit.checkpoint.pretrained import open_float_model
from kbit.methods import quantize_tensor
from kbit.methods.stochastic import round_with_generator
from kbit.nn import QuantLinear
from kbit.tree import dense, layers
from kbit.tree.checks import check_model, is_finite


@dataclass(frozen=True)
class MergeReport:
    """How the weights changed, measured against the adapters' update, over the quantized layers."""

    survived: float
    """The change's component along the update: 1 if all of it is there, 0 if none."""
    noise: float
    """The norm of the rest of the change, as a share of the weights' norm."""
    layers: Mapping[str, float]
    """`survived` for each layer."""

    def __str__(self) -> str:
        return (
            f"Merged {len(self.layers)} quantized layers: {self.survived:.1%} of the update "
            f"survived, and other changes are {self.noise:.2%} of the weights"
        )


@torch.no_grad()
def merge_lora(
    model: nn.Module,
    *,
    requantize: bool = False,
    original: nn.Module | str | os.PathLike[str] | None = None,
) -> tuple[Any, MergeReport]:
    """Fold a peft model's active LoRA or DoRA adapters into its base model, and return that.

    An update is mostly far below a quantization step, so rounding the sum to the nearest codes
    would undo it. By default the whole model becomes float, which is exact.

    Args:
        model: A `PeftModel`. It is used up.
        requantize: Keep each layer in its format. The sum is rounded stochastically, which keeps
            the update on average but adds noise; with `original`, it is quantized afresh.
        original: The float model that was quantized, its folder or its name on the Hub. The update
            is then added to its weights, and not to the decoded ones.
    """
    check_model(model)
    if not hasattr(model, "peft_config") or not hasattr(model, "merge_and_unload"):
        raise TypeError(f"expected a PeftModel with LoRA adapters, not {type(model).__name__}")
    lora: Any = importlib.import_module("peft.tuners.lora")
    wrapper: Any = model
    base = wrapper.get_base_model() if hasattr(wrapper, "get_base_model") else wrapper.model
    if isinstance(original, str | os.PathLike):
        original = open_float_model(hub.locate(original))
    adapted = {
        name: layer
        for name, layer in base.named_modules()
        if hasattr(layer, "base_layer") and dense.packed_weight(layer.base_layer)
    }
    for name, layer in base.named_modules() if not requantize else ():
        dense.check_reversible(name, layer)
    for name, layer in adapted.items():
        _check(name, layer, lora, original)

    dtype, generator, sums = dense.float_dtype(base), torch.Generator().manual_seed(0), {}
    for name, layer in adapted.items():
        packed_layer = layer.base_layer
        packed = dense.packed_weight(packed_layer)
        assert packed is not None
        before = packed.dequantize(torch.float32)
        update = _merged(layer, before.clone(), lora) - before
        start = before if original is None else layers.weight_of(original, name).to(before)
        if not requantize:
            new = dense.float_twin(packed_layer, (start + update).to(dtype or packed.dtype))
            after, before = layers.dense_weight(new), start
        else:
            if original is None:
                weight = round_with_generator(start + update, packed, generator)
            else:
                method = "search" if isinstance(packed_layer, QuantLinear) else "rtn"
                weight = quantize_tensor(start + update, packed.format, method=method)
            new, after = packed_layer, weight.dequantize(torch.float32)
            new._take_weight(weight)
        base.set_submodule(name, new)
        change = after - before
        pairs = (change, update), (update, update), (change, change), (before, before)
        sums[name] = [float((a * b).sum(dtype=torch.float64)) for a, b in pairs]
    base = wrapper.merge_and_unload()
    if not requantize:
        dense.dequantize(base, dtype)
    return base, _report(sums)


def _check(name: str, layer: Any, lora: Any, original: nn.Module | None) -> None:
    """All that could stop a merge half way."""
    if not isinstance(layer, lora.LoraLayer) or "adalora" in type(layer).__module__:
        raise TypeError(f"{name} has an adapter of another kind than LoRA")
    variants = {type(variant).__name__ for variant in layer.lora_variant.values()}
    if others := variants - {"DoraLinearVariant"}:
        raise TypeError(f"{name} has {min(others)}; only LoRA and DoRA are merged")
    if layer.merged or layer.disable_adapters:
        raise ValueError(f"the adapters of {name} are merged already, or disabled")
    if not all(is_finite(p) for p in layer.parameters() if type(p) is nn.Parameter):
        raise ValueError(f"an adapter of {name} has a NaN or an infinity")
    if any(layer.lora_bias.values()) and layer.base_layer.bias is None:
        raise ValueError(f"an adapter of {name} has a bias, but the layer has none")
    dense.check_reversible(name, layer.base_layer)
    if original is not None:
        try:
            shape = layers.weight_of(original, name).shape
        except AttributeError:
            raise ValueError(f"the original model has no layer {name}") from None
        if shape != layer.base_layer._weight_shape():
            raise ValueError(f"{name} has shape {tuple(shape)} in the original model")


def _merged(layer: Any, weight: Tensor, lora: Any) -> Tensor:
    """peft's own arithmetic, on a float32 stand-in for the packed layer."""
    stand_in = nn.Linear(1, 1, device="meta")
    stand_in.weight, stand_in.bias = nn.Parameter(weight), layer.base_layer.bias
    layer.__class__, layer.base_layer, layer.fan_in_fan_out = lora.Linear, stand_in, False
    for adapter in layer.lora_A, layer.lora_B:
        adapter.float()
    layer.merge()
    layer.base_layer = None
    return stand_in.weight


def _report(sums: dict[str, list[float]]) -> MergeReport:
    along, update, change, weights = (sum(row[i] for row in sums.values()) for i in range(4))
    survived = along / update if update else 1.0
    noise = (max(change - survived * along, 0) / weights) ** 0.5 if weights else 0.0
    shares = {name: row[0] / row[1] if row[1] else 1.0 for name, row in sums.items()}
    return MergeReport(survived, noise, shares)
