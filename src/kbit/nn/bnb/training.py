"""Linear layers that train a float weight through int8 matmuls."""

from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit.nn.bnb.int8params import Int8Layer, Int8Params
from kbit.ops.int8_linear import Granularity, Int8Recipe, Operand, int8_linear, quantize_operand

Mode = Literal["off", "forward", "forward+wgrad", "full"]


class _RecipeLinear(Int8Layer, nn.Linear):
    _recipe: Int8Recipe | None

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer to `input`."""
        weight, recipe = self.weight, self._recipe
        if weight.dtype == torch.int8:
            return int8_linear(
                input, None, Operand(weight, weight.SCB), self.bias, recipe or Int8Recipe()
            )[0]
        if recipe is None:
            return nn.functional.linear(input, weight, self.bias)
        return int8_linear(
            input, weight, quantize_operand(weight, recipe.weights), self.bias, recipe
        )[0]

    def prepare_for_eval(self) -> None:
        """Replace the trainable weight by its int8 form, to save memory once training is over.

        Outputs stay the same, and the state dict becomes that of a `Linear8bitLt`.

        Raises:
            RuntimeError: The layer has `mode="off"`.
        """
        if self._recipe is None:
            raise RuntimeError('a layer in mode "off" has no int8 weight')
        if self.weight.dtype != torch.int8:
            codes, scales = quantize_operand(self.weight, self._recipe.weights)[:2]
            self.weight = Int8Params(codes, SCB=scales)


class Int8TrainingLinear(_RecipeLinear):
    """`torch.nn.Linear` that trains a floating-point weight through int8 matmuls.

    Args:
        mode: Which matmuls run in int8: none (`"off"`), the `"forward"` pass, the weight gradient
            too (`"forward+wgrad"`), or also the input gradient (`"full"`).
        scaling: One scale per `"tensor"`; one per `"vector"` along the axis that is summed over; or
            `"minmax"`, which also centres each vector of the input and of the gradient.

    Raises:
        ValueError: `mode` or `scaling` is unknown.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        mode: Mode = "forward",
        scaling: Granularity = "vector",
    ) -> None:
        for name, value, kind in (("mode", mode, Mode), ("scaling", scaling, Granularity)):
            if value not in get_args(kind):
                raise ValueError(f"{name} must be one of {get_args(kind)}, not {value!r}")
        super().__init__(in_features, out_features, bias, device, dtype)
        recipe = Int8Recipe(
            activations=scaling,
            weights="tensor" if scaling == "tensor" else "vector",
            int8_input_grad=mode == "full",
            int8_weight_grad=mode != "forward",
        )
        self._recipe = None if mode == "off" else recipe


class SwitchBackLinear(_RecipeLinear):
    """`torch.nn.Linear` that trains with the forward pass and the input gradient in int8.

    The weight and its gradient stay in floating point. Inputs and gradients have per-token scales.

    Args:
        vectorize: Give the weight a scale per row or column, and not one per tensor.
        mem_efficient: Save the int8 input for the backward pass, and not the floating-point one.
        vector_wise_quantization: Another name for `vectorize`.

    References:
        Wortsman et al., "Stable and low-precision training for large-scale vision-language models",
        2023.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        vectorize: bool = False,
        mem_efficient: bool = False,
        *,
        vector_wise_quantization: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._recipe = Int8Recipe(
            weights="vector" if vectorize or vector_wise_quantization else "tensor",
            int8_input_grad=True,
            keep_int8_input=mem_efficient,
        )
