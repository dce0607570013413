"""Row-wise int8 codes and their matmul."""

import torch
from torch import Tensor

from kbit.formats.presets import INT8_MAX
from kbit.kernels.interface import Scaling
from kbit.kernels.reference.codec import times_inverse

# A sum of this many int8 products is exact in float32, also if the factors pass through bfloat16.
_EXACT_TERMS = 1024


def quantize_rows(
    x: Tensor, scales: Tensor | None, threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    x, outliers = x.float(), x.new_empty(0, dtype=torch.bool)
    if threshold:
        large = x.abs() >= threshold
        x, outliers = x.masked_fill(large, 0), large.any(0)
    if scales is None:
        scales = x.abs().amax(1) if x.shape[1] else x.new_zeros(len(x))
    scaled = times_inverse(x, scales, INT8_MAX).nan_to_num_(0).clamp_(-INT8_MAX, INT8_MAX)
    return scaled.round_().to(torch.int8).contiguous(), scales, outliers


def int8_matmul(a: Tensor, b: Tensor, scaling: Scaling | None) -> Tensor:
    product = a.new_zeros(len(a), len(b), dtype=torch.int32)
    for left, right in zip(a.split(_EXACT_TERMS, 1), b.split(_EXACT_TERMS, 1), strict=True):
        product += float_product(left, right).to(torch.int32)
    if scaling is None:
        return product
    y = product * (scaling.a_scales * (1 / INT8_MAX))[:, None]
    if scaling.x is not None and scaling.outliers is not None:
        y += outlier_product(scaling.x, a, scaling.a_scales, b, scaling.outliers)
    y *= scaling.b_scales * (1 / INT8_MAX)
    return (y if scaling.bias is None else y + scaling.bias).to(scaling.dtype)


def outlier_product(x: Tensor, a: Tensor, a_scales: Tensor, b: Tensor, outliers: Tensor) -> Tensor:
    """What quantizing `x` to `a` lost in the marked columns, times `b.T`."""
    lost = x.float() - a * (a_scales * (1 / INT8_MAX))[:, None]
    return float_product(lost.masked_fill_(~outliers, 0), b)


def float_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T` in float32. Autocast leaves a call with `out` alone."""
    b = b.detach()  # a compiled graph may hand over an `Int8Params`, which casts leave as it is
    return torch.mm(a.float(), b.float().T, out=a.new_empty(len(a), len(b), dtype=torch.float32))
