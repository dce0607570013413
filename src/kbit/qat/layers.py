"""Layers that train a float weight through its quantized values."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from kbit._torch import convolve
from kbit.layouts.untrusted import misfit_of
from kbit.nn.base import parameter_of
from kbit.qat.activations import InputQuantizer
from kbit.qat.quantizer import Quantizer
from kbit.qat.scheme import Scheme, for_activations, for_weights
from kbit.qat.weights import WeightQuantizer
from kbit.tree.layers import TransposedWeight, dense_weight


class TrainingLayer(nn.Module):
    """It takes its float twin's arguments, and the schemes `weights` and `activations`."""

    weight: Any
    weight_quantizer: WeightQuantizer
    input_quantizer: InputQuantizer | None

    def __init__(
        self,
        *args: Any,
        weights: Scheme | str = "int4",
        activations: Scheme | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if reason := obstacle(self):
            raise ValueError(f"this layer cannot be quantized: {reason}")
        if activations is not None and isinstance(self, nn.Embedding):
            raise ValueError("an embedding's input is indices, which cannot be quantized")
        self._attach(
            WeightQuantizer(for_weights(weights), self.weight),
            None if activations is None else for_activations(activations),
        )

    def _attach(self, weights: WeightQuantizer, activations: Scheme | None) -> None:
        self.weight_quantizer = weights.train(self.training)
        self.input_quantizer = None
        if activations:
            self.input_quantizer = InputQuantizer(activations, self.weight.device)
            self.input_quantizer.train(self.training)

    def quantized_weight(self) -> Tensor:
        """The values that the layer computes with, and that `freeze` packs."""
        rounded: Tensor = self._modules["weight_quantizer"](dense_weight(self))  # type: ignore[misc]
        return rounded

    def _rounded(self, x: Tensor) -> Tensor:
        quantizer = self._modules.get("input_quantizer")
        return x if quantizer is None else quantizer(x)

    def _quantizers(self, prefix: str) -> dict[str, Quantizer]:
        children = self.named_children()
        return {f"{prefix}{name}.": q for name, q in children if isinstance(q, Quantizer)}

    def _misfits(self, entries: Mapping[str, Any], prefix: str) -> list[str]:
        found = self._quantizers(prefix)
        schemes = [
            f"{key[:-1]}: {why}"
            for key, quantizer in found.items()
            if key + "settings" in entries and (why := quantizer._misfit(entries[key + "settings"]))
        ]
        return schemes or [
            f"{key} {why}"
            for owner, module in {prefix: self, **found}.items()
            for name, own in (module._parameters | module._buffers).items()
            if own is not None and own.is_floating_point() and name != "settings"
            if (key := owner + name) in entries
            if (why := misfit_of(entries[key], own))
        ]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """A checkpoint that does not fit changes nothing. A float one gets new scales."""
        found, problems = self._quantizers(prefix), self._misfits(state_dict, prefix)
        stored = any(key + "settings" in state_dict for key in found)
        args[-1].extend(problems)
        if not problems:
            super()._load_from_state_dict(state_dict, prefix, *args)
        is_float = prefix + "weight" in state_dict and not stored and not problems
        for key, quantizer in found.items() if problems or is_float else ():
            if is_float:
                quantizer._forget(self.weight.device)
                if quantizer is self.weight_quantizer:
                    quantizer._fit(dense_weight(self))
            state_dict.update(quantizer.state_dict(prefix=key))  # so that it loads as it is


def obstacle(layer: nn.Module) -> str | None:
    if isinstance(layer, nn.Embedding) and (layer.max_norm is not None or layer.sparse):
        return "it has max_norm or sparse gradients"
    return None if dense_weight(layer).numel() else "it has no weights"


class Linear(TrainingLayer, nn.Linear):
    """`nn.Linear`, with the keywords `weights` and `activations`.

    >>> import torch
    >>> Linear(8, 2, weights="ternary", activations="int4")(torch.randn(3, 8)).shape
    torch.Size([3, 2])
    """

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(self._rounded(input), self.quantized_weight(), parameter_of(self, "bias"))


class TransposedLinear(TrainingLayer, TransposedWeight):
    """What GPT-2's `Conv1D` becomes."""

    bias: nn.Parameter

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(self._rounded(x), self.quantized_weight(), self.bias)


class _Conv(TrainingLayer):
    bias: Any

    def forward(self, input: Tensor) -> Tensor:
        return convolve(type(self), self, self._rounded(input), self.quantized_weight(), self.bias)


class Conv1d(_Conv, nn.Conv1d):
    """`nn.Conv1d`, with the keywords `weights` and `activations`."""


class Conv2d(_Conv, nn.Conv2d):
    """`nn.Conv2d`, with the keywords `weights` and `activations`."""


class Conv3d(_Conv, nn.Conv3d):
    """`nn.Conv3d`, with the keywords `weights` and `activations`."""


class Embedding(TrainingLayer, nn.Embedding):
    """`nn.Embedding`, with the keyword `weights`. A channel is a row."""

    def forward(self, input: Tensor) -> Tensor:
        table = self.quantized_weight()
        return F.embedding(input, table, self.padding_idx, None, 2.0, self.scale_grad_by_freq)


TWINS = {kind.__bases__[1]: kind for kind in (Linear, Conv1d, Conv2d, Conv3d, Embedding)}
