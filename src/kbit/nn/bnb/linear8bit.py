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
    """A linear layer that multiplies by LLM.int8, as `kbit.matmul` does.

    Weights have per-channel scales and activations per-token scales (W8A8). As in bitsandbytes, a
    forward pass casts the bias to the input's dtype.

    Args:
        input_features: The size of each input.
        output_features: The size of each output.
        bias: Whether to add a bias.
        has_fp16_weights: Keep a trainable floating-point weight, and quantize it in each call. If
            False, the first `.to(device)` makes the weight int8, which saves memory; calling the
            layer before that raises a `RuntimeError`.
        threshold: The outlier threshold: an input column that reaches this magnitude is multiplied
            in floating point. 0 turns that off, and the paper uses 6.
        index: Kept as an attribute, without effect.
        device: Where to create the layer. This does not quantize it.
        memory_efficient_backward: Without effect: no dequantized weight is ever saved.

    Raises:
        ValueError: `threshold` is negative.

    Examples:
        >>> import kbit
        >>> layer = kbit.nn.Linear8bitLt(64, 8, has_fp16_weights=False, threshold=6.0)
        >>> layer.to("cpu").weight.dtype
        torch.int8

    References:
        Dettmers et al., "LLM.int8(): 8-bit Matrix Multiplication for Transformers at Scale", 2022.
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
        """Compute `x @ weight.T + bias`, in the dtype of `x`."""
        (weight, bias), state = self._weight_and_bias(), self.state
        if weight.dtype != torch.int8 and not state.has_fp16_weights:
            raise RuntimeError(NOT_MOVED)
        if bias is not None:
            follow_dtype(bias, x.dtype, weight)
        return multiply(x, weight, bias, state)

    def init_8bit_state(self) -> None:
        """Put an int8 weight's codes and scales in `state` too, as a forward pass does."""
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
