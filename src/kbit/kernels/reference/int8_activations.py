"""The matmul of a 4-bit weight with int8 activations: both factors are rounded to bytes."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.presets import INT8_MAX
from kbit.formats.tensor import assemble, block_length, parts_of, spec_of
from kbit.kernels.interface import LinearKernel
from kbit.kernels.reference.codec import plan_dequantize
from kbit.kernels.reference.int8 import float_product, quantize_rows

GROUP = 32  # values of x that share a scale, unless the weight's blocks are shorter
# The level of a codebook's largest magnitude. Unlike 127, it leaves int4 and E2M1 exact.
TOP_LEVEL = 120


def plan_int8_activations(x: Tensor, weight: QuantizedTensor) -> LinearKernel:
    spec, group = spec_of(weight), min(GROUP, block_length(weight))
    dequantize = plan_dequantize(weight, torch.float32)

    def kernel(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        codes, scales, _ = quantize_rows(x.view(-1, group), None, 0)
        rows = (codes * (scales * (1 / INT8_MAX))[:, None]).view(-1, x.shape[-1])
        weight = _with_whole_levels(assemble(spec, parts, torch.float32))
        y = float_product(rows, dequantize(parts_of(weight)))
        return (y if bias is None else y + bias).to(x.dtype).view(*x.shape[:-1], -1)

    return kernel


def _with_whole_levels(weight: QuantizedTensor) -> QuantizedTensor:
    assert weight.codebook is not None
    largest = weight.codebook.abs().amax()
    levels = (weight.codebook / largest * TOP_LEVEL).nan_to_num(0).round()
    return dataclasses.replace(weight, codebook=levels * (largest / TOP_LEVEL))
