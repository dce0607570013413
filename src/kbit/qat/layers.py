"""Layers that train a float weight through its quantized values."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kbit._torch import convolve, convolve_transposed
from kbit.layouts.untrusted import misfit_of
from kbit.nn.base import parameter_of
from kbit.nn.conv_transpose import TRANSPOSED, swap_channels
from kbit.nn.unfused import UNFUSED
from kbit.qat.activations import InputQuantizer
from kbit.qat.folding import FoldedNorm
from kbit.qat.quantizer import Quantizer
from kbit.qat.scheme import Scheme, for_activations, for_weights
from kbit.qat.weights import WeightQuantizer
from kbit.tree.layers import TransposedWeight, dense_weight, is_linear, is_plain_linear


class TrainingLayer(nn.Module):
    """It takes its float twin's arguments, and the schemes `weights` and `activations`."""

    weight: Any
    weight_quantizer: WeightQuantizer
    input_quantizer: InputQuantizer | None
    # What tracing found. The modules are other layers' children, and not this one's.
    _norm: FoldedNorm | None = None
    _shared: InputQuantizer | None = None  # rounds this layer's input too
    _comes_rounded = _has_integer_bias = False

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
            WeightQuantizer(for_weights(weights), self._to_round()),
            None if activations is None else for_activations(activations),
        )

    def _attach(self, weights: WeightQuantizer, activations: Scheme | None) -> None:
        self.weight_quantizer = weights.train(self.training)
        self.input_quantizer = None
        if activations:
            self.input_quantizer = InputQuantizer(activations, self.weight.device)
            self.input_quantizer.train(self.training)

    def quantized_weight(self) -> Tensor:
        """Return the fake-quantized weight, which the layer computes with and `freeze` stores."""
        quantizer: Any = self._modules["weight_quantizer"]
        if self._norm is None:
            return quantizer(self._by_channel())  # type: ignore[no-any-return]
        factors = self._factors()
        return quantizer(self._by_channel() * factors) / factors  # type: ignore[no-any-return]

    def _by_channel(self) -> Tensor:
        """The weight, with its output channels first."""
        return dense_weight(self)

    def _factors(self) -> Tensor:
        assert self._norm is not None
        return self._norm._factors().to(self.weight.dtype).view(-1, *[1] * (self.weight.dim() - 1))

    def _to_round(self) -> Tensor:
        return self._by_channel() if self._norm is None else self._by_channel() * self._factors()

    def _rounding_input(self) -> Any:
        """The quantizer of its input, wherever that is."""
        return self._shared or self._modules.get("input_quantizer")

    def _rounded(self, x: Tensor) -> Tensor:
        quantizer = None if self._comes_rounded else self._rounding_input()
        return x if quantizer is None else quantizer(x)

    @torch.no_grad()
    def _bias_error(self, bias: Tensor, gains: Tensor | float = 1.0) -> Tensor | None:
        """What takes `bias` to a whole number of the integer sums' steps, if they have one."""
        inputs = self._rounding_input() if self._has_integer_bias else None
        if inputs is None or (scale := inputs._steady_scale()) is None:
            return None
        if (scales := self.weight_quantizer._channel_scales(self._to_round())) is None:
            return None
        steps: Tensor = scales * gains * scale
        return ((bias / steps).round() * steps - bias).nan_to_num(0, 0, 0)

    def _bias(self) -> Any:
        bias = parameter_of(self, "bias")
        if not self._has_integer_bias or bias is None or self._norm:
            return bias
        error = self._bias_error(bias)
        return bias if error is None else bias + error.to(bias.dtype)

    def _frozen_bias(self) -> Any:
        if self._norm is None:
            return self._bias() if hasattr(self, "bias") else None
        error = self._bias_error(bias := self._norm._folded_bias(), self._norm._gains())
        return bias if error is None else bias + error

    def _quantizers(self, prefix: str) -> dict[str, Quantizer]:
        own = {name: self._modules.get(name) for name in ("weight_quantizer", "input_quantizer")}
        return {f"{prefix}{name}.": q for name, q in own.items() if isinstance(q, Quantizer)}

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
                    quantizer._fit(self._to_round())
            state_dict.update(quantizer.state_dict(prefix=key))  # so that it loads as it is


def obstacle(layer: nn.Module) -> str | None:
    if isinstance(layer, nn.Embedding) and (layer.max_norm is not None or layer.sparse):
        return "it has max_norm or sparse gradients"
    return None if dense_weight(layer).numel() else "it has no weights"


class Linear(TrainingLayer, nn.Linear):
    """`nn.Linear` for quantization-aware training. `prepare` makes these from ordinary layers.

    Args:
        *args: For `nn.Linear`.
        weights: A `Scheme` or a format's name, for the weight.
        activations: The same for the input. None leaves it in floating point.
        **kwargs: For `nn.Linear`.

    Raises:
        ValueError: A scheme is invalid.

    Examples:
        >>> import kbit, torch
        >>> kbit.qat.Linear(8, 2, weights="ternary", activations="int4")(torch.randn(3, 8)).shape
        torch.Size([3, 2])
    """

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer to `input`, with fake quantization."""
        return F.linear(self._rounded(input), self.quantized_weight(), self._bias())

    def _with_fixed_weight(self) -> Callable[[Tensor], Tensor]:
        """For the steps of a recurrent layer."""
        weight, bias = self.quantized_weight(), list[Any]()

        def run(x: Tensor) -> Tensor:
            x = self._rounded(x)
            bias[:] = bias or [self._bias()]  # only now is the input's scale that of this step
            return F.linear(x, weight, *bias)

        return run


class TransposedLinear(TrainingLayer, TransposedWeight):
    """What GPT-2's `Conv1D` becomes."""

    bias: nn.Parameter

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(self._rounded(x), self.quantized_weight(), self._bias())


class _Conv(TrainingLayer):
    bias: Any

    def forward(self, input: Tensor) -> Tensor:
        """Convolve `input`, with fake quantization."""
        x = self._rounded(input)
        return convolve(type(self), self, x, self.quantized_weight(), self._bias())


class Conv1d(_Conv, nn.Conv1d):
    """`nn.Conv1d`, with the `weights` and `activations` of `Linear`."""


class Conv2d(_Conv, nn.Conv2d):
    """`nn.Conv2d`, with the `weights` and `activations` of `Linear`."""


class Conv3d(_Conv, nn.Conv3d):
    """`nn.Conv3d`, with the `weights` and `activations` of `Linear`."""


class _ConvTranspose(TrainingLayer):
    groups: int

    def _by_channel(self) -> Tensor:
        return swap_channels(self.weight, self.groups)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        """Convolve `input`, with fake quantization. `output_size` is as in PyTorch."""
        x, weight = self._rounded(input), swap_channels(self.quantized_weight(), self.groups)
        return convolve_transposed(self, x, weight, self._bias(), output_size)


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`nn.ConvTranspose1d`, with the `weights` and `activations` of `Linear`."""


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`nn.ConvTranspose2d`, with the `weights` and `activations` of `Linear`."""


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`nn.ConvTranspose3d`, with the `weights` and `activations` of `Linear`."""


class Embedding(TrainingLayer, nn.Embedding):
    """`nn.Embedding`, with the `weights` of `Linear`. Per-channel means a scale for each row.

    Raises:
        ValueError: `activations`, `max_norm` or `sparse` is set.
    """

    def forward(self, input: Tensor) -> Tensor:
        """Return the fake-quantized rows at the indices `input`."""
        table = self.quantized_weight()
        return F.embedding(input, table, self.padding_idx, None, 2.0, self.scale_grad_by_freq)


_KINDS = (
    Linear,
    Conv1d,
    Conv2d,
    Conv3d,
    Embedding,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
TWINS = {kind.__bases__[1]: kind for kind in _KINDS}
FORWARDS = {kind.forward for kind in (*_KINDS, TransposedLinear)}


def training_layers(model: nn.Module) -> dict[str, TrainingLayer]:
    return {name: m for name, m in model.named_modules() if isinstance(m, TrainingLayer)}


def unsuited(layer: nn.Module, all_layers: bool = False) -> str | None:
    """Why `prepare` leaves it float."""
    kind = type(layer).__name__
    if isinstance(layer, TrainingLayer):
        return "it is prepared already"
    if not all_layers and type(layer) in (*TRANSPOSED, *UNFUSED):
        return f"{kind} is quantized only with all_layers=True"
    if type(layer) in UNFUSED:
        return "its weights are tied or computed, or its forward method has been replaced"
    if type(layer) in TWINS or is_plain_linear(layer):
        return obstacle(layer)
    if isinstance(layer, (*TWINS, *UNFUSED)) or is_linear(layer):
        return f"{kind} is a subclass, which may use its weight in other ways"
    return f"{kind} is not a linear, convolution or embedding layer"
