"""A model's twin, in which packed layers and roundings are made of ONNX's operators."""

import copy
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kbit._torch import convolve, convolve_transposed
from kbit.formats import QuantizedTensor
from kbit.formats.grid import Grid
from kbit.formats.tensor import block_scales, int8_codes
from kbit.integrations.qdq.weights import (
    Weight,
    dequantize_linear,
    fills_bytes,
    is_per_channel,
    operator,
)
from kbit.nn import QuantEmbedding, QuantLinear
from kbit.nn.base import PackedLayer
from kbit.nn.conv_transpose import QuantConvTranspose, swap_channels
from kbit.nn.stored import StoredWeightLayer
from kbit.nn.wiring import FixedRounding
from kbit.qat.layers import TrainingLayer
from kbit.qat.quantizer import Quantizer
from kbit.qat.scheme import bits_of
from kbit.tree.memory import memory_key

_LARGEST_BIAS = 2**30  # which leaves half of int32 to the products


class _Rounding(nn.Module):
    """To uint8 and back. Fewer levels are clipped in between, so that all stays in integers."""

    scale: Tensor
    zero_point: Tensor
    top: Tensor | None

    def __init__(self, grid: Grid, device: torch.device) -> None:
        super().__init__()
        self._is_signs, span = grid.kind == "signs", int(grid.highest - grid.lowest)
        if span > 255:
            raise ValueError(f"an input is rounded to {span + 1} levels, which no byte holds")
        ends = torch.tensor([-int(grid.lowest), span], dtype=torch.uint8, device=device)
        self.register_buffer("scale", ends.new_tensor(grid.scale, dtype=torch.float32))
        self.register_buffer("zero_point", ends[0].clone())
        self.register_buffer("top", ends[1].clone() if span < 255 else None)

    def forward(self, x: Tensor) -> Tensor:
        values = torch.where(x >= 0, self.scale, -self.scale) if self._is_signs else x.float()
        codes = operator("QuantizeLinear", [values, self.scale, self.zero_point], torch.uint8)
        if self.top is not None:
            codes = operator("Clip", [codes, None, self.top], torch.uint8)
        return dequantize_linear(codes, self.scale, self.zero_point).to(x.dtype)


class _Layer(nn.Module):
    """A packed layer in standard operators, with its settings and hooks."""

    bias_levels: Tensor | None
    bias_scales: Tensor
    groups: int

    def __init__(self, layer: StoredWeightLayer, weights: dict[object, Weight]) -> None:
        super().__init__()
        own = ("_parameters", "_buffers", "_modules")
        vars(self).update({key: value for key, value in vars(layer).items() if key not in own})
        self.kind: Any = type(layer)
        packed, grid = layer.quantized_weight, layer._activations.grid
        self.bias = getattr(layer, "bias", None)
        self.rounding = grid and _Rounding(grid, packed.device)
        for name, child in layer.named_children():
            if isinstance(child, FixedRounding):
                setattr(self, name, _Rounding(child._grid, packed.device))

        bias = None if self.bias is None else self.bias.detach().double()
        self.register_buffer("bias_levels", None)
        if grid is None or bias is None or not _has_integer_bias(packed, grid, bias):
            self.decode = _shared_weight(packed, weights)
            return
        least = (bias.abs() / (grid.scale * _LARGEST_BIAS)).float()
        overflows = (least > block_scales(packed)).any()
        self.decode = Weight(packed, least) if overflows else _shared_weight(packed, weights)
        self.register_buffer("bias_scales", self.decode.scales * grid.scale)
        self.bias_levels = (bias / self.bias_scales).nan_to_num(0).round().int()

    @property
    def weight(self) -> Tensor:
        dense: Tensor = self.decode()
        is_swapped = issubclass(self.kind, QuantConvTranspose)
        return swap_channels(dense, self.groups) if is_swapped else dense

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if issubclass(self.kind, QuantEmbedding):
            return F.embedding(input, self.weight)
        is_linear = issubclass(self.kind, QuantLinear)
        # As a matrix, which gives a Gemm. onnxruntime would round a MatMul's input to int8.
        x = input.reshape(-1, input.shape[-1]) if is_linear and input.dim() != 2 else input
        settings: Any = self
        if getattr(self, "padding_mode", "zeros") != "zeros":  # a Conv must follow its rounding
            x = F.pad(x, settings._reversed_padding_repeated_twice, settings.padding_mode)
            settings = SimpleNamespace(**vars(self) | {"padding_mode": "zeros", "padding": 0})
        x = self.rounding(x) if self.rounding else x
        weight, bias, addend = self.weight.to(x.dtype), self.bias, None
        if self.bias_levels is not None:
            bias = dequantize_linear(self.bias_levels, self.bias_scales, None)
        elif self.rounding:  # as the operator's own input, onnxruntime would round it
            bias, addend = None, bias
        bias = None if bias is None else bias.to(x.dtype)
        if is_linear:
            y = F.linear(x, weight, bias)
        elif issubclass(self.kind, QuantConvTranspose):
            y = convolve_transposed(self, x, weight, bias, output_size)
        else:
            y = convolve(self.kind._twin, settings, x, weight, bias)
        if addend is not None:
            y = y + addend.to(y.dtype).view(-1, *[1] * (weight.dim() - 2))
        return y.view(*input.shape[:-1], len(weight)) if is_linear and input.dim() != 2 else y


def _shared_weight(packed: QuantizedTensor, weights: dict[object, Weight]) -> Weight:
    if (key := memory_key(packed.codes)) not in weights:
        weights[key] = Weight(packed)
    return weights[key]


def _has_integer_bias(weight: QuantizedTensor, grid: Grid, bias: Tensor) -> bool:
    """Whether it is one in the step of the sums; or that step is too fine to matter, as in W8A8."""
    if not is_per_channel(weight):
        return False
    steps = block_scales(weight).abs().double() * grid.scale
    errors = ((bias / steps).round() * steps - bias).nan_to_num(0).abs()
    is_fine = weight.codebook is None and fills_bytes(int8_codes(weight)) and bits_of(grid) == 8
    return bool(is_fine or (errors <= bias.abs() * 2**-20).all())


def standard_twin(model: nn.Module) -> nn.Module:
    """A copy, which shares all tensors that are not quantized."""
    shared: dict[int, Any] = {id(t): t for t in (*model.parameters(), *model.buffers())}
    weights: dict[object, Weight] = {}
    # An integer network keeps int8 weights, for which runtimes have their fastest convolutions.
    is_integer_network = any(isinstance(module, FixedRounding) for module in model.modules())
    for name, layer in model.named_modules():
        if isinstance(layer, TrainingLayer | Quantizer):
            raise ValueError(f"{name or 'the layer'} still trains; call kbit.qat.freeze first")
        if isinstance(layer, StoredWeightLayer):
            shared[id(layer)] = twin = _Layer(layer, weights)
            if (grid := layer._activations.grid) and bits_of(grid) == 8 and not is_integer_network:
                twin.decode.avoid_saturation()
        elif isinstance(layer, FixedRounding):
            shared[id(layer)] = _Rounding(layer._grid, layer.grid.device)
        elif isinstance(layer, PackedLayer):
            raise TypeError(f"{name} is a {type(layer).__name__}; only Quant* layers are exported")
    return copy.deepcopy(model, shared).eval()
