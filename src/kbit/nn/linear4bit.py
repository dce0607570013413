"""The 4-bit linear layers of bitsandbytes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit.formats import QuantizedTensor
from kbit.formats.tensor import check_float_type
from kbit.functional import QuantState
from kbit.functional.quant_state import join, map_state, split, state_parts
from kbit.nn.base import PackedLayer, overwrite
from kbit.nn.params4bit import Params4bit
from kbit.ops import quantize_tensor
from kbit.ops.matmul import linear_on_parts


class Linear4bit(PackedLayer, nn.Linear):
    """A linear layer that quantizes its weight when it is first moved, even from CPU to CPU.

    It multiplies in `compute_dtype`, or else in the input's dtype, and returns the input's dtype.
    As in bitsandbytes, a forward pass casts the bias to the dtype that it computes in.
    """

    weight: Any  # a Params4bit, unless a wrapper such as FSDP has replaced it

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        nn.Linear.__init__(self, input_features, output_features, bias, device)
        self.weight = Params4bit(
            self.weight,
            compress_statistics=compress_statistics,
            quant_type=quant_type,
            quant_storage=quant_storage,
            module=self,
        )
        self.compute_dtype = compute_dtype
        self.quant_storage = quant_storage
        self.quant_state: QuantState | None = None  # for when the weight has lost its own

    def forward(self, x: Tensor) -> Tensor:
        weight, bias, dtype = self.weight, self.bias, x.dtype
        state = self._state_of(weight)
        if state is None:
            raise RuntimeError("this layer is not quantized yet; move it first with .to(device)")
        if self.compute_dtype not in (None, dtype) and dtype.is_floating_point:
            x = x.to(self.compute_dtype)
        if bias is not None and bias.dtype != x.dtype and not torch.compiler.is_compiling():
            _cast_in_place(bias, x.dtype)
        layout, parts = state_parts(state)
        y = linear_on_parts(x, layout, [weight, *parts], bias)
        return y if y.dtype == dtype else y.to(dtype)

    def _state_of(self, weight: Any) -> QuantState | None:
        state: QuantState | None = getattr(weight, "quant_state", None)
        if state is not None and getattr(weight, "bnb_quantized", True):
            return state
        packed = weight.shape != (self.out_features, self.in_features)
        return (state or self.quant_state) if packed else None

    def _weight_parameters(self) -> Sequence[str]:
        return ("weight",)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear4bit":
        weight = self._parameters.get("weight")
        if not isinstance(weight, Params4bit):
            nn.Module._apply(self, fn, recurse)
            return self
        with torch.no_grad():
            moved = fn(weight)
        with self._without_weight():
            nn.Module._apply(self, fn, recurse)
        if not isinstance(moved, Params4bit):  # from `to_empty`, say
            state = weight.quant_state and map_state(weight.quant_state, fn)
            moved = weight._holding(moved, quant_state=state)
        self._replace_weight(moved)
        return self

    def _replace_weight(self, new: Params4bit) -> None:
        """Keep the parameter's identity where PyTorch can, for ties and outside references."""
        if isinstance(self.weight, Params4bit) and self.weight.is_meta == new.is_meta:
            self.weight.requires_grad_(new.requires_grad)
            self.weight.data = new
        else:
            self.weight = new
        self.quant_state = self.weight.quant_state

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if state := self._state_of(self.weight):
            for name, tensor in state.as_dict(packed=True).items():
                destination[f"{prefix}weight.{name}"] = tensor

    def _load_weight(self, weight: QuantizedTensor | Tensor, stored: Tensor, assign: bool) -> None:
        old, state = self.weight, self._state_of(self.weight)
        device = weight.device if assign else old.device
        storage = stored.dtype
        if isinstance(weight, Tensor):
            if state is None:
                data = weight if assign else old.detach().copy_(weight)
                self._replace_weight(Params4bit(data, **vars(old)))
                return
            storage = old.dtype
            weight = quantize_tensor(weight.to(device), state_parts(state)[0].format)
        if state and not assign and old.dtype == storage and overwrite(join(old, state), weight):
            state.dtype = weight.dtype
            return
        packed, state = split(weight.to(device, copy=not assign), storage)
        new = Params4bit(packed, module=self)
        new._describe(state)
        self._replace_weight(new)


def _cast_in_place(bias: Tensor, dtype: torch.dtype) -> None:
    check_float_type(dtype)
    with torch.inference_mode(False):  # or the bias could never be trained again
        bias.data = bias.data.to(dtype)
        if bias.is_leaf and bias.grad is not None:
            bias.grad = bias.grad.to(dtype)


class LinearNF4(Linear4bit):
    """`Linear4bit` with NF4 codes."""

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        sizes = input_features, output_features, bias
        super().__init__(*sizes, compute_dtype, compress_statistics, "nf4", quant_storage, device)


class LinearFP4(Linear4bit):
    """`Linear4bit` with FP4 codes."""

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        sizes = input_features, output_features, bias
        super().__init__(*sizes, compute_dtype, compress_statistics, "fp4", quant_storage, device)
