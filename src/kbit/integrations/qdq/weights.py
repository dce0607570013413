"""A quantized tensor as integers behind `DequantizeLinear`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kbit.formats import QuantizedTensor
from kbit.formats.blocks import as_blocks
from kbit.formats.packing import unpack
from kbit.formats.tensor import block_length, block_scales, block_zeros
from kbit.methods.codes import over

OPSET = 21  # the first with 4-bit integers
# PyTorch has no narrower dtype than a byte, so a buffer's name says how wide to store it.
LEVELS = {bits: f"kbit_{bits}bit_levels" for bits in (2, 4, 8)}


def operator(
    name: str, inputs: Sequence[Tensor | None], dtype: torch.dtype, **attributes: int
) -> Tensor:
    """One of ONNX's, whose result has the shape of its first input."""
    first = inputs[0]
    assert first is not None
    y = torch.onnx.ops.symbolic(
        name, inputs, {**attributes}, dtype=dtype, shape=first.shape, version=OPSET
    )
    return y.to(first.device)


def dequantize_linear(levels: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    inputs = [levels, scales, *([] if zeros is None else [zeros])]
    return operator(
        "DequantizeLinear", inputs, torch.float32, **{"axis": 0} if scales.dim() else {}
    )


def _fits(values: Tensor, bits: int) -> bool:
    limit = 2 ** (bits - 1)
    return torch.equal(values, values.float().round().clamp(-limit, limit - 1).to(values.dtype))


def fills_bytes(levels: Tensor) -> bool:
    """Whether two products of these with bytes can exceed 16 bits."""
    return bool(levels.min() < -64 or levels.max() > 64)


def is_per_channel(weight: QuantizedTensor) -> bool:
    """Whether it is signed integers with a positive scale for each channel, as kernels take it."""
    return (
        block_length(weight) == math.prod(weight.shape[1:])
        and (weight.codebook is None or _fits(weight.codebook, 8))
        and weight.format._parts.codes.unit == 1
        and weight.zeros is None
        and weight.columns is None
        and bool((block_scales(weight) >= 0).all())
    )


class Weight(nn.Module):
    """In its own shape if it is per channel, and else with a row for each block.

    Fractional levels go through a table. A channel under its `least` scale is rounded again: it is
    then too small to count beside its bias.
    """

    scales: Tensor
    zeros: Tensor | None
    table: Tensor | None
    offsets: Tensor | None
    places: Tensor | None

    def __init__(self, weight: QuantizedTensor, least: Tensor | None = None) -> None:
        super().__init__()
        self.shape, self.dtype = weight.shape, weight.dtype
        table, zeros, offsets = weight.codebook, block_zeros(weight), None
        if not weight.format._parts.offset.is_zero_point:
            zeros, offsets = None, zeros
        codes = unpack(weight.codes, weight.format.bits, weight.numel()).view(torch.int8)
        if table is not None and _fits(
            table, 8 if zeros is not None else max(weight.format.bits, 4)
        ):
            codes, table = table.to(torch.int8)[codes.view(torch.uint8).int()], None
        elif table is not None:
            codes = (codes.view(torch.uint8).int() - len(table) // 2).to(torch.int8)
        if zeros is not None and not _fits(zeros, 8):
            raise ValueError("ONNX has only whole zero points within the range of the levels")
        levels = as_blocks(codes, min(block_length(weight), len(codes)))
        scales = block_scales(weight) * weight.format._parts.codes.unit
        if least is not None:
            levels = (
                (levels * over(scales, larger := scales.maximum(least))[:, None]).round().char()
            )
            scales = larger
        if table is None:
            levels, scales, zeros = _with_positive_scales(levels, scales, zeros)
        if is_per_channel(weight):
            # Zero points are optional, but some of onnxruntime's rewritings rely on them.
            levels, zeros = levels.view(weight.shape), levels.new_zeros(len(levels))

        stored = [levels] if zeros is None else [levels, zeros]
        wide = (bits for bits in LEVELS if bits >= weight.format.bits)
        self._name = LEVELS[next(n for n in wide if all(_fits(part, n) for part in stored))]
        self.register_buffer(self._name, levels)
        self.register_buffer("zeros", None if zeros is None else zeros.to(torch.int8))
        self.register_buffer("scales", scales)
        self.register_buffer("table", table)
        self.register_buffer("offsets", offsets)
        self.register_buffer("places", None if weight.columns is None else weight.columns.argsort())

    def avoid_saturation(self) -> None:
        """The same values in uint8, if an integer kernel could take them and they are large.

        Without VNNI, onnxruntime saturates each pair of uint8 by int8 products at 16 bits.
        """
        levels = self.get_buffer(self._name)
        reaches_kernel = self.table is None and levels.shape == self.shape
        if reaches_kernel and levels.dtype == torch.int8 and fills_bytes(levels):
            zeros = levels.new_zeros(len(levels)) if self.zeros is None else self.zeros
            for name, signed in (self._name, levels), ("zeros", zeros):
                setattr(self, name, signed.view(torch.uint8) ^ 128)

    def forward(self) -> Tensor:
        scales = self.scales if self.table is None else self.scales.new_ones(())
        values = dequantize_linear(self.get_buffer(self._name), scales, self.zeros)
        if self.table is not None:
            values = self.table[values.long() + len(self.table) // 2] * self.scales[:, None]
        if self.offsets is not None:
            values = values + self.offsets[:, None]
        if values.numel() > self.shape.numel():
            values = values.view(-1)[: self.shape.numel()]
        values = (values if values.shape == self.shape else values.view(self.shape)).to(self.dtype)
        return values if self.places is None else values.index_select(-1, self.places)


def _with_positive_scales(
    levels: Tensor, scales: Tensor, zeros: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The same values. Inverting the bits of levels and zero point negates, and cannot overflow."""
    zeros = None if zeros is None else zeros.to(torch.int8)
    if (is_negative := scales < 0).any():
        zeros = levels.new_zeros(len(levels)) if zeros is None else zeros
        levels, zeros = (
            (~levels).where(is_negative[:, None], levels),
            (~zeros).where(is_negative, zeros),
        )
    if (is_zero := scales == 0).any():
        levels = levels.where(~is_zero[:, None], 0 if zeros is None else zeros[:, None])
    return levels, scales.abs().masked_fill(is_zero, 1), zeros
