"""Transposed convolutions with a frozen, quantized weight.

The weight is stored as an ordinary convolution's is, by output channel, so that each has a scale.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from kbit._torch import convolve_transposed
from kbit.formats import QuantizedTensor
from kbit.layouts import state_keys
from kbit.layouts.untrusted import CheckpointError
from kbit.nn.conv import SETTINGS
from kbit.nn.stored import InputRoundingLayer
from kbit.ops.codec import dequantize_parts
from kbit.ops.rounding import on_grid

_SETTINGS = *SETTINGS[:7], "output_padding", "padding_mode"


def swap_channels(weight: Tensor, groups: int) -> Tensor:
    """From (in, out / groups, ...) to (out, in / groups, ...), or back."""
    return torch.unflatten(weight, 0, (groups, -1)).transpose(1, 2).flatten(0, 1).contiguous()


class QuantConvTranspose(InputRoundingLayer):
    """What `kbit.qat.freeze` makes of a transposed convolution. It decodes in each call."""

    _twin: ClassVar[Any]
    groups: int

    def __init__(self, conv: nn.Module, weight: QuantizedTensor) -> None:
        nn.Module.__init__(self)
        self._set_weight(weight)
        vars(self).update({name: getattr(conv, name) for name in _SETTINGS})
        self._set_bias(conv.bias)  # type: ignore[arg-type]

    @property
    def weight(self) -> Tensor:
        """In PyTorch's order, decoded for each use."""
        return swap_channels(super().weight, self.groups)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        x = on_grid(input, self._activations.grid)
        weight = swap_channels(dequantize_parts(self._parts(), *self._spec, x.dtype), self.groups)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return convolve_transposed(self, x, weight, bias, output_size)

    def _read_weight(self, entries: dict[str, Any], key: str) -> QuantizedTensor | Tensor:
        """A float weight comes in PyTorch's order."""
        if isinstance(dense := entries.get(key), Tensor) and not state_keys(entries, key):
            if dense.shape != (expected := tuple(self._float_twin().weight.shape)):
                raise CheckpointError(f"{key} has shape {tuple(dense.shape)}, not {expected}")
            entries = {key: swap_channels(dense, self.groups)}
        return super()._read_weight(entries, key)

    def _float_twin(self) -> Any:
        with torch.device("meta"):
            return self._twin(**{name: getattr(self, name) for name in _SETTINGS})

    def extra_repr(self) -> str:
        return ", ".join([*(f"{n}={getattr(self, n)}" for n in _SETTINGS[:-1]), self._formats()])


class QuantConvTranspose1d(QuantConvTranspose, nn.ConvTranspose1d):  # type: ignore[misc, override]
    _twin = nn.ConvTranspose1d


class QuantConvTranspose2d(QuantConvTranspose, nn.ConvTranspose2d):  # type: ignore[misc, override]
    _twin = nn.ConvTranspose2d


class QuantConvTranspose3d(QuantConvTranspose, nn.ConvTranspose3d):  # type: ignore[misc, override]
    _twin = nn.ConvTranspose3d


_KINDS = QuantConvTranspose1d, QuantConvTranspose2d, QuantConvTranspose3d
TRANSPOSED: tuple[Any, ...] = tuple(kind._twin for kind in _KINDS)


def pack_transposed(conv: Any, weight: QuantizedTensor) -> QuantConvTranspose:
    return _KINDS[len(conv.kernel_size) - 1](conv, weight)
