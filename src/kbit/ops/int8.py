"""The steps of an int8 matmul. None synchronises, and no shape depends on the data."""

import math
from typing import Any

import torch
from torch import Tensor

from kbit.formats.tensor import check_float_type
from kbit.kernels import dispatch
from kbit.kernels.interface import Scaling
from kbit.ops.modes import is_observed, readable
from kbit.ops.registry import implement

MAX_TERMS = 2**17 - 128  # a sum of 2**17 products of -128 would overflow int32


def quantize_rows(
    x: Tensor, scales: Tensor | None = None, threshold: float = 0.0
) -> tuple[Tensor, Tensor, Tensor | None]:
    """int8 codes `round(127 * x / scale)`, each row's scale, and a bool for each outlier column.

    A scale is as given, or the row's absmax. A `threshold` other than 0 needs the latter: a
    magnitude that reaches it counts as zero, and marks its column.
    """
    x = x.detach()
    run = torch.ops.kbit.quantize_rows if is_observed(x) else _quantize_rows
    codes, found, outliers = run(x, scales, float(threshold))
    return codes, found, outliers if threshold else None


def check_threshold(threshold: float) -> None:
    if not 0 <= threshold < math.inf:
        raise ValueError(f"the outlier threshold must be positive, or 0 for none, not {threshold}")


def scaled_matmul(a: Tensor, b: Tensor, scaling: Scaling) -> Tensor:
    """`a @ b.T` for int8 matrices, as the floats that they stand for. It has no gradient."""
    run = torch.ops.kbit.scaled_int8_matmul if is_observed(a, scaling.bias) else _scaled_int8_matmul
    y: Tensor = run(a, b, *scaling)
    return y


def _check_vector(
    name: str, vector: Tensor | None, length: int, dtype: torch.dtype, like: Tensor
) -> None:
    wanted = (length,), dtype, like.device
    if vector is not None and (vector.shape, vector.dtype, vector.device) != wanted:
        raise ValueError(
            f"{name} must have shape ({length},) and be {dtype} on {like.device}, but has shape "
            f"{tuple(vector.shape)} and is {vector.dtype} on {vector.device}"
        )


def _check_matrix(x: Tensor, scales: Tensor | None, threshold: float) -> None:
    check_float_type(x.dtype)
    if x.dim() != 2:
        raise ValueError(f"expected a matrix, not shape {tuple(x.shape)}")
    _check_vector("the scales", scales, x.shape[0], torch.float32, x)
    check_threshold(threshold)
    if threshold and scales is not None:
        raise ValueError("give either scales or a threshold")


def _check_product(a: Tensor, b: Tensor) -> None:
    if a.dtype != torch.int8 or b.dtype != torch.int8:
        raise TypeError(f"expected int8 operands, not {a.dtype} and {b.dtype}")
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[1]:
        raise ValueError(
            f"cannot multiply rows of shape {tuple(a.shape)} by rows of {tuple(b.shape)}"
        )
    if a.device != b.device:
        raise ValueError(f"the operands are on {a.device} and {b.device}")


def _check_scaling(a: Tensor, b: Tensor, scaling: Scaling) -> None:
    _check_product(a, b)
    check_float_type(scaling.dtype)
    _check_vector("the input's scales", scaling.a_scales, a.shape[0], torch.float32, a)
    _check_vector("the weight's scales", scaling.b_scales, b.shape[0], torch.float32, a)
    _check_vector("the bias", scaling.bias, b.shape[0], scaling.dtype, a)
    _check_vector("the outlier mask", scaling.outliers, a.shape[1], torch.bool, a)
    x = scaling.x
    if scaling.outliers is not None and (
        x is None or (x.shape, x.dtype, x.device) != (a.shape, scaling.dtype, a.device)
    ):
        raise ValueError("outlier columns need the float matrix that was quantized")


def _quantize_rows(x: Tensor, scales: Tensor | None, threshold: float) -> tuple[Tensor, ...]:
    _check_matrix(x, scales, threshold)
    own = None if scales is None else scales.clone(memory_format=torch.contiguous_format)
    return dispatch.quantize_rows(x, own, threshold)


def _quantize_rows_for_tracing(
    x: Tensor, scales: Tensor | None, threshold: float
) -> tuple[Tensor, ...]:
    _check_matrix(x, scales, threshold)
    return (
        x.new_empty(x.shape, dtype=torch.int8),
        x.new_empty(x.shape[0], dtype=torch.float32),
        x.new_empty(x.shape[1] if threshold else 0, dtype=torch.bool),
    )


def _int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T` in int32, for int8 matrices."""
    _check_product(a, b)
    if a.shape[1] > MAX_TERMS:
        raise ValueError(
            f"a sum of {a.shape[1]} products may overflow int32; the limit is {MAX_TERMS}"
        )
    return dispatch.int8_matmul(a, b, None)


def _int8_matmul_for_tracing(a: Tensor, b: Tensor) -> Tensor:
    _check_product(a, b)
    return a.new_empty(a.shape[0], b.shape[0], dtype=torch.int32)


def _scaled_int8_matmul(a: Tensor, b: Tensor, dtype: torch.dtype, *tensors: Any) -> Tensor:
    _check_scaling(a, b, Scaling(dtype, *tensors))
    a_scales, b_scales, bias, x, outliers = tensors
    if a.shape[1] <= MAX_TERMS:
        rest = (None if each is None else readable(each) for each in (bias, x, outliers))
        return dispatch.int8_matmul(
            a, b, Scaling(dtype, a_scales.contiguous(), b_scales.contiguous(), *rest)
        )
    total = 0 if bias is None else bias.float()
    for start in range(0, a.shape[1], MAX_TERMS):  # a weight gradient over very many rows
        part = slice(start, start + MAX_TERMS)
        floats = (None, None) if outliers is None else (x[:, part].float(), outliers[part])
        total = total + _scaled_int8_matmul(
            a[:, part], b[:, part], torch.float32, a_scales, b_scales, None, *floats
        )
    return torch.as_tensor(total).to(dtype)


def _scaled_int8_matmul_for_tracing(
    a: Tensor, b: Tensor, dtype: torch.dtype, *tensors: Any
) -> Tensor:
    _check_scaling(a, b, Scaling(dtype, *tensors))
    return a.new_empty(a.shape[0], b.shape[0], dtype=dtype)


implement("quantize_rows", _quantize_rows, _quantize_rows_for_tracing)
exact_matmul = implement("int8_matmul", _int8_matmul, _int8_matmul_for_tracing)
implement("scaled_int8_matmul", _scaled_int8_matmul, _scaled_int8_matmul_for_tracing)
