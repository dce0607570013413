"""`Int8Params`, and what a layer needs to hold one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kbit._torch import is_sharded, make_subclass
from kbit.formats import QuantizedTensor
from kbit.formats.tensor import assemble, int8_codes, int8_spec
from kbit.layouts import write_tensor
from kbit.methods import quantize_tensor
from kbit.nn.bnb.parameter import QuantizingParameter
from kbit.nn.bnb.parameter_layer import NOT_SHARDABLE, ParameterLayer


class Int8Params(QuantizingParameter):
    """The weight of a `Linear8bitLt`: a parameter that quantizes itself to int8 on its first move.

    Any `.to(device)` counts, even from CPU to CPU. Once quantized, no cast changes it. The
    constructor takes the attributes below, and ignores other `kwargs`.

    Attributes:
        data: Floating-point values, or int8 codes.
        requires_grad: Whether floating-point values get a gradient.
        has_fp16_weights: Stay in floating point when moved, so that the weight can be trained.
        CB: The int8 codes. It is `data` itself if that is int8.
        SCB: The per-channel scales: the absmax of each row.
    """

    CB: Tensor | None
    SCB: Tensor | None
    has_fp16_weights: bool

    def __new__(
        cls,
        data: Tensor | None = None,
        requires_grad: bool = True,
        has_fp16_weights: bool = False,
        CB: Tensor | None = None,
        SCB: Tensor | None = None,
        **kwargs: Any,
    ) -> "Int8Params":
        data = torch.empty(0) if data is None else data.detach()
        self = make_subclass(cls, data, requires_grad and data.is_floating_point())
        self.CB = data if data.dtype == torch.int8 else CB
        self.SCB = SCB
        self.has_fp16_weights = has_fp16_weights
        return self

    @classmethod
    def _of(cls, weight: QuantizedTensor) -> "Int8Params":
        return cls(int8_codes(weight), SCB=weight.scales)

    def _is_packed(self) -> bool:
        return self.dtype == torch.int8

    def _quantize(self, device: torch.device) -> bool:
        if not self.has_fp16_weights:
            packed = self._of(quantize_tensor(self.detach().to(device), "int8"))
            self.requires_grad_(False).grad = None
            self.data = packed
        return not self.has_fp16_weights

    def _map_state(self, fn: Callable[[Tensor], Tensor]) -> None:
        self.CB = self.detach() if self._is_packed() else None
        self.SCB = None if self.SCB is None else fn(self.SCB)

    def _adopt(self, other: "Int8Params") -> None:
        self.CB, self.SCB, self.has_fp16_weights = self.detach(), other.SCB, False


class Int8Layer(ParameterLayer):
    """A layer whose weight is float, or an `Int8Params` of codes."""

    def __setattr__(self, name: str, value: Any) -> None:
        if is_sharded(value) and name == "weight" and value.dtype == torch.int8:
            raise RuntimeError(f"a sharded int8 weight would lose its scales; {NOT_SHARDABLE}")
        super().__setattr__(name, value)

    def _scales(self) -> Tensor:
        scales: Tensor = self.weight.SCB
        return scales

    def _packed_weight(self) -> QuantizedTensor | None:
        if self.weight.dtype != torch.int8:
            return None
        return assemble(int8_spec(self.weight.shape), [self.weight, self._scales()], torch.float32)

    def _wrap(self, weight: QuantizedTensor, storage: torch.dtype) -> Int8Params:
        if weight.format.name != "int8":
            raise ValueError(f"it is {weight.format.name}, which an int8 layer cannot hold")
        return Int8Params._of(weight)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # transformers builds layers on the meta device with int8 data and no scales yet.
        awaits_scales = self.weight.is_meta and getattr(self.weight, "SCB", None) is None
        if not awaits_scales and (packed := self._packed_weight()):
            for key, tensor in write_tensor(packed, prefix + "weight").items():
                destination.setdefault(key, tensor)
