"""Row-wise int8 codes and their matmul."""

import torch
from torch import Tensor

from kbit.formats.format import INT8_MAX
from kbit.kernels.interface import Scaling
from kbit.kernels.reference.codec import times_inverse

# A sum of this many int8 products is exact in float32, also if the factors pass through bfloat16.
_EXACT_TERMS = 1024


def outlier_columns(x: Tensor, threshold: float) -> Tensor:
    return (x.float().abs() >= threshold).any(0)


def quantize_rows(x: Tensor, scales: Tensor | None, skip: Tensor | None) -> tuple[Tensor, Tensor]:
    x = x.float() if skip is None else x.float().masked_fill(skip, 0)
    if scales is None:
        scales = x.abs().amax(1) if x.shape[1] else x.new_zeros(len(x))
    scaled = times_inverse(x, scales, INT8_MAX).nan_to_num_(0).clamp_(-INT8_MAX, INT8_MAX)
    return scaled.round_().to(torch.int8).contiguous(), scales


def int8_matmul(a: Tensor, b: Tensor, scaling: Scaling | None) -> Tensor:
    product = a.new_zeros(len(a), len(b), dtype=torch.int32)
    for left, right in zip(a.split(_EXACT_TERMS, 1), b.split(_EXACT_TERMS, 1), strict=True):
        product += float_product(left, right).to(torch.int32)
    if scaling is None:
        return product
    y = product * (scaling.a_scales * (1 / INT8_MAX))[:, None]
    if scaling.x is not None and scaling.outliers is not None:
        y += float_product(scaling.x.masked_fill(~scaling.outliers, 0), b)
    y *= scaling.b_scales * (1 / INT8_MAX)
    return (y if scaling.bias is None else y + scaling.bias).to(scaling.dtype)


def float_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T` in float32. Autocast leaves a call with `out` alone."""
    return torch.mm(a.float(), b.float().T, out=a.new_empty(len(a), len(b), dtype=torch.float32))
