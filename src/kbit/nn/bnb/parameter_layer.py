"""What the layers named as in bitsandbytes share: a weight that is a `QuantizingParameter`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kbit._torch import is_sharded
from kbit.formats import QuantizedTensor
from kbit.formats.tensor import check_float_type
from kbit.layouts import state_keys
from kbit.methods import quantize_tensor
from kbit.nn.base import PackedLayer, overwrite
from kbit.nn.bnb.parameter import QuantizingParameter

NOT_MOVED = "this layer is not quantized yet; move it first with .to(device)"
NOT_SHARDABLE = "call kbit.make_shardable(model) before fully_shard"


class ParameterLayer(PackedLayer):
    weight: Any

    def _packed_weight(self) -> QuantizedTensor | None:
        """A view of the weight, or None while it is float."""
        raise NotImplementedError

    def _wrap(self, weight: QuantizedTensor, storage: torch.dtype) -> QuantizingParameter:
        raise NotImplementedError

    def _weight_changed(self) -> None:
        """Bring up to date whatever the layer keeps beside the weight."""

    def _weight_and_bias(self) -> tuple[Any, Any]:
        try:  # nn.Module's attribute lookup is slow
            return self._parameters["weight"], self._parameters["bias"]
        except KeyError:  # a parametrization or FSDP has put something else in their place
            return self.weight, self.bias

    def _weight_parameters(self) -> Sequence[str]:
        return ("weight",)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ParameterLayer":
        weight = self._parameters.get("weight")
        if not isinstance(weight, QuantizingParameter):
            nn.Module._apply(self, fn, recurse)
            return self
        with torch.no_grad():
            moved, grad = fn(weight), weight.grad
            with self._without_weight():
                nn.Module._apply(self, fn, recurse)
            if not isinstance(moved, QuantizingParameter):  # from `to_empty`, say
                moved = weight._holding(moved, fn)
            self._replace_weight(moved)
            self.weight.grad = fn(grad) if grad is not None and moved.requires_grad else None
        return self

    def _replace_weight(self, new: nn.Parameter) -> None:
        """Keep the parameter's identity where PyTorch can, for ties and optimizers."""
        if type(self.weight) is type(new) and self.weight.is_meta == new.is_meta:
            self.weight.requires_grad_(self.weight.requires_grad and new.requires_grad)
            self.weight.data = new
        else:
            self.weight = new
        self._weight_changed()

    def _take_weight(self, weight: QuantizedTensor) -> None:
        dtype = (self._packed_weight() or weight).dtype
        self._replace_weight(
            self._wrap(dataclasses.replace(weight, dtype=dtype), self.weight.dtype)
        )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        key, is_packed = prefix + "weight", self.weight.shape != self._weight_shape()
        if not is_sharded(self.weight):
            super()._load_from_state_dict(state_dict, prefix, *args)
        elif key in state_dict and (is_packed or state_keys(state_dict, key)):
            args[-1].append(f"{key} would be sharded apart from its scales; {NOT_SHARDABLE}")
        else:
            nn.Module._load_from_state_dict(self, state_dict, prefix, *args)

    def _load_weight(self, weight: QuantizedTensor | Tensor, stored: Tensor, assign: bool) -> None:
        old, packed, storage = self.weight, self._packed_weight(), stored.dtype
        device = weight.device if assign else old.device
        if isinstance(weight, Tensor) and packed is None:
            if assign:
                attributes = vars(old) if isinstance(old, QuantizingParameter) else {}
                self._replace_weight(type(old)(weight.detach(), old.requires_grad, **attributes))
            else:
                old.detach().copy_(weight)
            return
        if isinstance(weight, Tensor):
            assert packed is not None
            weight, storage = quantize_tensor(weight.to(device), packed.format), old.dtype
        if packed and not assign and old.dtype == storage and overwrite(packed, weight):
            weight = dataclasses.replace(packed, dtype=weight.dtype)
        else:
            weight = weight.to(device, copy=not assign)
        self._replace_weight(self._wrap(weight, storage))


def follow_dtype(bias: Tensor, dtype: torch.dtype, weight: Tensor) -> None:
    """Cast a bias in place, as bitsandbytes does in a forward pass. A compiled graph cannot."""
    if bias.dtype == dtype or torch.compiler.is_compiling():
        return
    if not isinstance(weight, QuantizingParameter):  # FSDP's copies: new data would never update
        return
    check_float_type(dtype)
    with torch.inference_mode(False):  # or the bias could never be trained again
        bias.data = bias.data.to(dtype)
        if bias.is_leaf and bias.grad is not None:
            bias.grad = bias.grad.to(dtype)
