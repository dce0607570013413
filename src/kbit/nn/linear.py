"""`QuantLinear`, kbit's own linear layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit.formats import Format, QuantizedTensor
from kbit.formats.serialization import write_tensor
from kbit.formats.tensor import PART_NAMES, assemble, layout_of, parts_of
from kbit.nn.base import PackedLayer, overwrite
from kbit.nn.lazy_weight import LazyWeight
from kbit.ops import quantize_tensor
from kbit.ops.matmul import linear_on_parts


class QuantLinear(PackedLayer):
    """`nn.Linear` with a frozen, quantized weight. It computes in its input's dtype.

    The constructor quantizes `nn.Linear`'s random start; `from_linear` takes a trained layer. The
    state dict has the keys of a bitsandbytes layer, and loading a float one quantizes it.

    >>> layer = QuantLinear.from_linear(nn.Linear(128, 64), "nf4")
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
    ) -> None:
        super().__init__()
        dense = nn.Linear(in_features, out_features, bias, device, dtype)
        self._set_weight(quantize_tensor(dense.weight, format))
        self.register_parameter("bias", dense.bias)

    @classmethod
    def from_linear(cls, linear: nn.Linear, format: Format | str = "nf4") -> "QuantLinear":
        """Quantize `linear`'s weight and share its bias."""
        weight = quantize_tensor(linear.weight, format)
        return cls.from_quantized(weight, linear.bias).train(linear.training)

    @classmethod
    def from_quantized(cls, weight: QuantizedTensor, bias: Tensor | None = None) -> "QuantLinear":
        """Wrap a weight of shape (out_features, in_features), without a copy."""
        if len(weight.shape) != 2:
            raise ValueError(f"the weight must have 2 dimensions, not shape {tuple(weight.shape)}")
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"the bias has shape {tuple(bias.shape)}, not ({weight.shape[0]},)")
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, bias.requires_grad)
        layer = cls.__new__(cls)
        PackedLayer.__init__(layer)
        layer._set_weight(weight)
        layer.register_parameter("bias", bias)
        return layer

    @property
    def format(self) -> Format:
        return self._layout.format

    @property
    def quantized_weight(self) -> QuantizedTensor:
        """A view of the stored weight."""
        return assemble(self._layout, self._parts(), self._dtype)

    @property
    def weight(self) -> Tensor:
        """The dense weight, read-only. It is decoded for each use and never kept."""
        if torch.compiler.is_compiling():
            dense: Tensor = torch.ops.kbit.dequantize(self._parts(), *self._layout, self._dtype)
            return dense
        return LazyWeight(self.quantized_weight)

    def forward(self, input: Tensor) -> Tensor:
        return linear_on_parts(input, self._layout, self._parts(), self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format=({self.format})"

    def _parts(self) -> list[Tensor]:
        parameters: dict[str, Any] = self._parameters  # nn.Module's attribute lookup is slow
        return [parameters[name] for name in self._part_names]

    def _set_weight(self, weight: QuantizedTensor) -> None:
        parts = parts_of(weight)
        self.out_features, self.in_features = weight.shape
        self._layout, self._dtype = layout_of(weight), weight.dtype
        self._part_names = PART_NAMES[: len(parts)]
        for name in PART_NAMES[len(parts) :]:
            self._parameters.pop(name, None)
        for name, part in zip(PART_NAMES, parts, strict=False):
            # As integers, scales are safe from `.half()` and from mixed-precision wrappers.
            bits = part.view(torch.int32) if part.is_floating_point() else part
            setattr(self, name, nn.Parameter(bits.detach(), requires_grad=False))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantLinear":
        def keep_integers(tensor: Tensor) -> Tensor:  # `Module.type` casts even those
            result = fn(tensor)
            intact = tensor.is_floating_point() or result.dtype == tensor.dtype
            return result if intact else tensor.to(result.device)

        self._dtype = fn(self._parts()[0].new_empty(0, dtype=self._dtype)).dtype
        nn.Module._apply(self, keep_integers, recurse)
        return self

    def _weight_parameters(self) -> Sequence[str]:
        return self._part_names

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update(write_tensor(self.quantized_weight, prefix + "weight"))
        with self._without_weight():
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_weight(self, weight: QuantizedTensor | Tensor, stored: Tensor, assign: bool) -> None:
        current = self.quantized_weight
        if isinstance(weight, Tensor):
            weight = quantize_tensor(weight, self.format)
        if assign:
            self._set_weight(weight)
        elif overwrite(current, weight):
            self._dtype = weight.dtype
        else:
            self._set_weight(weight.to(current.device, copy=True))
