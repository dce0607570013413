"""`QuantLinear`, kbit's own linear layer."""

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit.formats import Format, QuantizedTensor
from kbit.formats.activations import DEFAULT_THRESHOLD
from kbit.formats.grid import Grid
from kbit.methods import quantize_tensor
from kbit.nn.base import parameter_of
from kbit.nn.stored import InputRoundingLayer
from kbit.nn.subclasses import take_after
from kbit.ops.int8 import check_threshold
from kbit.ops.int8_linear import frozen_int8_linear
from kbit.ops.integer import integer_linear, is_large, runs_in_integers
from kbit.ops.matmul import linear_on_parts
from kbit.ops.rounding import on_grid


class QuantLinear(InputRoundingLayer, nn.Linear):  # type: ignore[misc, override]
    """`nn.Linear` with a frozen, quantized weight. It computes in its input's dtype.

    The constructor quantizes a randomly initialized weight; `from_linear` takes a trained layer.
    The input and the bias get gradients, so LoRA adapters can be trained on it (QLoRA). Loading a
    floating-point state dict quantizes it.

    Most formats are weight-only. In `"int8"`, an input of more than 64 rows, or 512 on a GPU, is
    quantized too, by LLM.int8 as in `kbit.matmul`.

    Args:
        in_features: The size of each input.
        out_features: The size of each output.
        bias: Whether to add a bias, which stays in floating point.
        format: A `kbit.Format` or its name.
        device: Where to create the layer.
        dtype: The dtype of the bias, and of the weight when it is dequantized.
        threshold: The outlier threshold of LLM.int8: an input column that reaches this magnitude is
            multiplied in floating point. 0 turns that off.

    Raises:
        ValueError: The format is unknown or not for layers, or `threshold` is negative.

    Examples:
        >>> import kbit, torch
        >>> layer = kbit.nn.QuantLinear.from_linear(torch.nn.Linear(128, 64), "nf4")
        >>> layer(torch.ones(3, 128)).shape
        torch.Size([3, 64])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        format: Format | str = "nf4",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        threshold: float = DEFAULT_THRESHOLD,
    ) -> None:
        nn.Module.__init__(self)
        dense = nn.Linear(in_features, out_features, bias, device, dtype)
        self._set_up(quantize_tensor(dense.weight, format), dense.bias, threshold)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        format: Format | str = "nf4",
        *,
        threshold: float = DEFAULT_THRESHOLD,
    ) -> "QuantLinear":
        """Quantize a linear layer by round-to-nearest.

        The other arguments are those of `QuantLinear`.

        Args:
            linear: The layer, which is not changed. A subclass passes on its own `forward`.

        Returns:
            A new layer that shares the bias.
        """
        weight = quantize_tensor(linear.weight, format)
        layer = cls.from_quantized(weight, linear.bias, threshold=threshold)
        take_after(layer, linear)
        return layer.train(linear.training)

    @classmethod
    def from_quantized(
        cls,
        weight: QuantizedTensor,
        bias: Tensor | None = None,
        *,
        threshold: float = DEFAULT_THRESHOLD,
    ) -> "QuantLinear":
        """Build a layer around a weight that is quantized already.

        Args:
            weight: A matrix of shape `(out_features, in_features)`.
            bias: A vector of shape `(out_features,)`.
            threshold: The outlier threshold, as in the constructor.

        Returns:
            A layer that shares their memory.

        Raises:
            ValueError: `weight` is not a matrix, or `bias` does not fit it.
        """
        layer = cls.__new__(cls)
        nn.Module.__init__(layer)
        layer._set_up(weight, bias, threshold)
        return layer

    def _set_up(self, weight: QuantizedTensor, bias: Tensor | None, threshold: float) -> None:
        self.out_features, self.in_features = self._set_matrix(weight)
        self.threshold = threshold
        self._set_bias(bias)

    @property
    def threshold(self) -> float:
        """The outlier threshold of LLM.int8. It may be changed."""
        return self._activations.threshold

    @threshold.setter
    def threshold(self, value: float) -> None:
        check_threshold(value)
        self._activations = self._activations._replace(threshold=value)

    def forward(self, input: Tensor) -> Tensor:
        """Compute `input @ weight.T + bias`, for an `input` of shape `(..., in_features)`."""
        parts, bias, how = self._parts(), parameter_of(self, "bias"), self._activations
        if how.int8 == "token":
            x = on_grid(input, how.grid)
            return frozen_int8_linear(x, self._spec, parts, bias, how.threshold)[0]
        if how.grid and (y := self._in_integers(input, bias, how.grid)) is not None:
            return y
        return linear_on_parts(input, self._spec, parts, bias, how)

    def _in_integers(self, x: Tensor, bias: Tensor | None, grid: Grid) -> Tensor | None:
        if not runs_in_integers(x, bias, self._spec, grid) or x.shape[-1:] != (self.in_features,):
            return None
        if not is_large(x, *self._spec.shape) or not self._parts()[0].is_cpu:
            return None
        return integer_linear(
            x, grid, self.quantized_weight, None if bias is None else bias.float()
        )

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, {self._formats()}"
