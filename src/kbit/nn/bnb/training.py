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
        """Keep only the int8 weight. Outputs stay the same, and it saves as `Linear8bitLt` does."""
        if self._recipe is None:
            raise RuntimeError('a layer in mode "off" has no int8 weight')
        if self.weight.dtype != torch.int8:
            codes, scales = quantize_operand(self.weight, self._recipe.weights)[:2]
            self.weight = Int8Params(codes, SCB=scales)


class Int8TrainingLinear(_RecipeLinear):
    """`nn.Linear`, with the matmuls that `mode` names in int8.

    Args:
        mode: `"off"`; `"forward"`; `"forward+wgrad"`, for the weight gradient too; or `"full"`.
        scaling: One scale per `"tensor"`; one per `"vector"` along the axis that is summed over;
            or `"minmax"`, which also centres each vector of the input and of the gradient.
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
    """The forward pass and input gradient in int8, and the weight gradient in floating point.

    From Wortsman et al., "Stable and low-precision training for large-scale vision-language
    models", 2023. Inputs and gradients have a scale per row.

    Args:
        vectorize: Give the weight a scale per row or column, and not one in all.
        vector_wise_quantization: A later name for `vectorize`.
        mem_efficient: Save the int8 input for the backward pass, and not the float one.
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
