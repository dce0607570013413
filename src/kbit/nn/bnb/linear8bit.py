"""`Linear8bitLt`, the LLM.int8 layer of bitsandbytes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit.functional.llm_int8 import MatmulLtState, multiply, scales_of
from kbit.nn.bnb.int8params import Int8Layer, Int8Params
from kbit.nn.bnb.parameter_layer import NOT_MOVED, follow_dtype
from kbit.ops.int8 import check_threshold


class Linear8bitLt(Int8Layer, nn.Linear):
    """A linear layer in row-wise int8, with input columns that reach `threshold` kept in float.

    With `has_fp16_weights` the weight stays a trainable float, and is quantized in each call.
    Without, it becomes int8 when the layer is first moved; up to 64 rows, or 512 on a GPU, such a
    layer leaves its whole input in float. As in bitsandbytes, a forward pass casts the bias to the
    input's dtype.

    `index` is only kept. `memory_efficient_backward` is always so: no float weight is saved.
    """

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        has_fp16_weights: bool = True,
        threshold: float = 0.0,
        index: Any = None,
        device: Device = None,
        *,
        memory_efficient_backward: bool = False,
    ) -> None:
        check_threshold(threshold)
        super().__init__(input_features, output_features, bias, device)
        self.weight = Int8Params(self.weight, has_fp16_weights, has_fp16_weights)
        self.state = MatmulLtState(threshold=threshold, has_fp16_weights=has_fp16_weights)
        self.index = index

    def forward(self, x: Tensor) -> Tensor:
        (weight, bias), state = self._weight_and_bias(), self.state
        if weight.dtype != torch.int8 and not state.has_fp16_weights:
            raise RuntimeError(NOT_MOVED)
        if bias is not None:
            follow_dtype(bias, x.dtype, weight)
        return multiply(x, weight, bias, state)

    def init_8bit_state(self) -> None:
        """Show the codes and scales in `state`, as a forward pass does. The weight keeps them."""
        if self.weight.dtype == torch.int8:
            self.state.CB, self.state.SCB = self.weight.detach(), self._scales()

    def train(self, mode: bool = True) -> "Linear8bitLt":
        self.state.is_training = mode
        return super().train(mode)

    def _scales(self) -> Tensor:
        return scales_of(self.weight, self.state)

    def _weight_changed(self) -> None:
        if self.weight.dtype == torch.int8:
            self.state.has_fp16_weights = False
            if self.weight.SCB is None and self.state.SCB is not None:
                self.weight.SCB = self.state.SCB.to(self.weight.device)
        self.state.reset_grads()
