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
from kbit.formats import QuantizedTensor
from kbit.formats.format import for_a_model
from kbit.methods import quantize_tensor
from kbit.methods.stochastic import round_with_generator
from kbit.nn import QuantExperts, QuantLinear
from kbit.nn.offloading import offloading_hook
from kbit.nn.stored import StoredWeightLayer
from kbit.nn.subclasses import has_own_weight, is_subclass
from kbit.tree import adapters, dense, experts, layers
from kbit.tree.checks import check_model, is_finite
from kbit.tree.replacing import record_broken_ties
from kbit.tree.running import temporarily


@dataclass(frozen=True)
class MergeReport:
    """How much of the adapters' update `kbit.merge_lora` kept. Print it for a summary.

    Attributes:
        survived: The share of the update that is in the merged weights: 1 for all, 0 for none. It
            is the component of the weights' change along the update.
        noise: The norm of the rest of that change, as a share of the weights' norm.
        layers: `survived` for each layer, by name.
    """

    survived: float
    noise: float
    layers: Mapping[str, float]

    def __str__(self) -> str:
        return (
            f"Merged {len(self.layers)} layers: {self.survived:.1%} of the update "
            f"survived, and other changes are {self.noise:.2%} of the weights"
        )


@torch.no_grad()
def merge_lora(
    model: nn.Module,
    *,
    requantize: bool = False,
    original: nn.Module | str | os.PathLike[str] | None = None,
) -> tuple[Any, MergeReport]:
    """Merge a peft model's active LoRA or DoRA adapters into its base model, as after QLoRA.

    An adapter's update is mostly far smaller than a quantization step, so round-to-nearest would
    undo it. By default the whole model is therefore dequantized, which keeps the update exactly.

    Args:
        model: A `PeftModel`, which cannot be used afterwards, or a model that adapters were
            injected into.
        requantize: Keep each layer in its quantized format. The sum is rounded stochastically,
            which keeps the update on average but adds noise. With `original`, or if the update is
            far larger than a step, it is quantized afresh instead.
        original: The floating-point model that was quantized, its folder or its name on the Hub.
            The update is then added to its weights, and not to the dequantized ones.

    Returns:
        The base model without adapters, and a report of how much of the update it kept.

    Raises:
        TypeError: The model has no adapters, a quantized layer has one of another kind, or a layer
            is bitsandbytes' own or still in quantization-aware training.
        ValueError: An adapter is merged already, disabled or not finite; a layer is offloaded; or
            `original` does not match the model.

    Examples:
        ```python
        import kbit, peft

        model = kbit.load("HuggingFaceTB/SmolLM2-135M")
        kbit.quantize(model, "nf4", method="rtn")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
        ...  # train
        model, report = kbit.merge_lora(model, requantize=True)
        ```

    References:
        - Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", 2022.
        - Liu et al., "DoRA: Weight-Decomposed Low-Rank Adaptation", 2024.
    """
    check_model(model)
    wrapper: Any = model
    if not hasattr(model, "peft_config"):
        raise TypeError(
            f"expected a PeftModel or a model with LoRA adapters, not {type(model).__name__}"
        )
    lora: Any = importlib.import_module("peft.tuners.lora")
    if not hasattr(model, "merge_and_unload"):  # the adapters were put straight into the model
        wrapper = lora.LoraModel.__new__(lora.LoraModel)
        nn.Module.__init__(wrapper)
        wrapper.model = model
    base = wrapper.get_base_model() if hasattr(wrapper, "get_base_model") else wrapper.model
    if isinstance(original, str | os.PathLike):
        original = open_float_model(hub.locate(original))
    adapted = _adapted_layers(base, lora, original)
    for name, layer in base.named_modules() if not requantize else ():
        dense.check_reversible(name, layer)

    dtype, generator, sums = dense.float_dtype(base), torch.Generator().manual_seed(0), {}
    for name, layer in adapted.items():
        old = layer.get_param() if adapters.is_wrapper(layer) else layer.base_layer
        packed, start = dense.packed_weight(old), _values(old)
        before, is_stack = start, isinstance(old, QuantExperts)
        update = _take_update(layer) if is_stack else _merged(layer, before.clone(), lora) - before
        if packed and original is not None:
            start = _original_values(original, name, old).to(before)
        merged = start + update
        if not packed:  # in a parameter of its own, since the old one may be tied to another layer
            values = (merged.t() if layers.is_transposed(old) else merged).to(old.weight)
            old.weight = nn.Parameter(values.contiguous(), old.weight.requires_grad)
            new, after = old, _values(old)
        elif not requantize:
            before, after = start, merged.to(dtype or packed.dtype)
            if is_stack:
                experts.restore(layer.get_base_layer(), layer.parameter_name, after)
            else:
                new = dense.float_twin(old, after)
        else:
            method = "search" if isinstance(old, StoredWeightLayer) else "rtn"
            weight = quantize_tensor(merged, for_a_model(packed.format), method=method)
            # An update of several steps survives nearest rounding, and may outgrow the old scales.
            error = (weight.dequantize(torch.float32) - merged).norm()
            if original is None and update.norm() <= 4 * error:
                weight = round_with_generator(merged, packed, generator)
            old._take_weight(weight)
            new, after = old, _values(old)
        if not is_stack:  # peft takes the wrappers of a stack away
            base.set_submodule(name, new)
        change = after - before
        pairs = (change, update), (update, update), (change, change), (before, before)
        sums[name] = [float((a * b).sum(-1).cpu().double().sum()) for a, b in pairs]
    _unload(wrapper, base)
    if not requantize:
        dense.dequantize(base, dtype)
    record_broken_ties(base)
    return base, _report(sums)


def _adapted_layers(base: nn.Module, lora: Any, original: nn.Module | None) -> dict[str, Any]:
    """Those to merge here. peft merges other kinds of adapters, if their layer is a float one."""
    found = {}
    for name, layer in base.named_modules():
        if (inner := layer._modules.get("base_layer")) is None:
            continue
        if any(map(offloading_hook, layer.modules())):
            raise ValueError(
                f"{name} is offloaded; load the model without a device map to merge it"
            )
        if adapters.is_wrapper(layer) and isinstance(layer.get_param(), QuantExperts):
            name = f"{name.replace('.base_layer', '')}.{layer.parameter_name}"
            inner = layer.get_param()
        if packed := dense.packed_weight(inner):
            if objection := _objection(name, layer, lora):
                raise objection
            _check_packed(name, inner, packed, original)
        elif has_own_weight(inner):
            raise TypeError(
                f"{name} is a {type(inner).__module__}.{type(inner).__name__}, which would round "
                "the merged weight; freeze a QAT model first, and open a bitsandbytes one with "
                "kbit.load"
            )
        elif not layers.is_replaceable(inner) or _objection(name, layer, lora):
            continue
        if layers.is_linear(inner) or isinstance(inner, QuantLinear):
            _check_plain(name, inner)
        found[name] = layer
    return found


def _objection(name: str, layer: Any, lora: Any) -> Exception | None:
    """All that could stop a merge half way."""
    if not isinstance(layer, lora.LoraLayer) or "adalora" in type(layer).__module__:
        return TypeError(f"{name} has an adapter of another kind than LoRA")
    variants = {type(variant).__name__ for variant in layer.lora_variant.values()}
    if others := {variant for variant in variants if not variant.startswith("Dora")}:
        return TypeError(f"{name} has {min(others)}; only LoRA and DoRA are merged")
    if layer.merged or layer.disable_adapters:
        return ValueError(f"the adapters of {name} are merged already, or disabled")
    if not all(is_finite(p) for p in layer.parameters() if type(p) is nn.Parameter):
        raise ValueError(f"an adapter of {name} has a NaN or an infinity")
    if any(layer.lora_bias.values()) and layer.base_layer.bias is None:
        raise ValueError(f"an adapter of {name} has a bias, but the layer has none")
    if getattr(layer.base_layer, "groups", 1) > 1:
        raise TypeError(f"{name} is a grouped convolution, whose adapter peft cannot merge")
    return None


def _check_packed(
    name: str, layer: Any, packed: QuantizedTensor, original: nn.Module | None
) -> None:
    dense.check_reversible(name, layer)
    if original is not None:
        try:
            shape = _original_values(original, name, layer).shape
        except AttributeError:
            raise ValueError(f"the original model has no layer {name}") from None
        if shape != packed.shape:
            raise ValueError(f"{name} has shape {tuple(shape)} in the original model")


def _original_values(original: nn.Module, name: str, packed: Any) -> Tensor:
    """In the arrangement of the packed layer's weight."""
    if not isinstance(packed, QuantExperts):
        return layers.weight_of(original, name)
    stack: Tensor = getattr(*experts.holder_of(original, name))
    return (stack.transpose(1, 2) if packed.transposed else stack).flatten(0, 1)


def _check_plain(name: str, layer: Any) -> None:
    """An adapter's output is added after whatever a subclass does to the product."""
    if is_subclass(layer) and not has_own_weight(layer) and not layers.multiplies_plainly(layer):
        raise TypeError(f"{name} is a {type(layer).__name__}, which does more than multiply")


def _values(layer: nn.Module) -> Tensor:
    packed = dense.packed_weight(layer)
    return packed.dequantize(torch.float32) if packed else layers.dense_weight(layer).float()


def _take_update(wrapper: Any) -> Tensor:
    """That of a packed stack of experts. The wrapper is left with nothing to merge."""
    stack = wrapper.get_param()
    update = torch.zeros(stack._matrix_spec.shape, dtype=torch.float32, device=stack.device)
    by_expert = update.view(len(stack), -1, update.shape[-1])
    for down, up, factor in adapters.of_stack(wrapper, wrapper.active_adapters, stack.transposed):
        by_expert.baddbmm_(up.float(), down.float(), alpha=factor)
    wrapper.lora_A.clear()
    return update


def _merged(layer: Any, weight: Tensor, lora: Any) -> Tensor:
    """peft's own arithmetic, on a float32 stand-in for the layer."""
    stand_in: Any = nn.Linear(1, 1, device="meta")
    stand_in.weight, stand_in.bias = nn.Parameter(weight), getattr(layer.base_layer, "bias", None)
    vars(stand_in)["groups"] = 1
    if not isinstance(layer, lora.Embedding) and weight.dim() == 2:
        layer.__class__, layer.fan_in_fan_out = lora.Linear, False
    layer.base_layer = stand_in
    for adapter in layer.lora_A, layer.lora_B, layer.lora_embedding_A, layer.lora_embedding_B:
        adapter.float()
    layer.merge()
    layer.base_layer = None
    merged: Tensor = stand_in.weight
    return merged


def _unload(wrapper: Any, base: Any) -> None:
    """Merge and remove whatever else peft has put into the model."""
    # peft would look for broken ties by addresses, which lazy weights have not.
    settings = base.config if layers.is_pretrained(base) else wrapper
    with temporarily(settings, tie_word_embeddings=False):
        wrapper.merge_and_unload()
    vars(base).pop("_hf_peft_config_loaded", None)


def _report(sums: dict[str, list[float]]) -> MergeReport:
    along, update, change, weights = (sum(row[i] for row in sums.values()) for i in range(4))
    survived = along / update if update else 1.0
    noise = (max(change - survived * along, 0) / weights) ** 0.5 if weights else 0.0
    shares = {name: row[0] / row[1] if row[1] else 1.0 for name, row in sums.items()}
    return MergeReport(survived, noise, shares)
