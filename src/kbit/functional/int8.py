"""The int8 functions of bitsandbytes."""

import math

import torch
from torch import Tensor

from kbit.formats.presets import INT8_MAX
from kbit.formats.tensor import assemble, int8_spec
from kbit.functional.buffers import check_buffer, deliver
from kbit.ops.int8 import exact_matmul, quantize_rows


def igemm(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    transposed_A: bool = False,
    transposed_B: bool = False,
) -> Tensor:
    """Compute the exact matrix product `A @ B` of int8 tensors.

    Two 3-D operands with the same two leading sizes give a weight gradient, `bso,bsi->oi`. Other
    3-D pairs are batches of matrices.

    Args:
        A: The left operand, which may have leading dimensions.
        B: The right operand.
        out: Receives the product.
        transposed_A: Transpose the last two dimensions of `A` first.
        transposed_B: The same for `B`.

    Returns:
        The int32 product.

    Raises:
        TypeError: An operand is not int8.
        ValueError: The shapes do not match.
    """
    if min(A.dim(), B.dim()) < 2:
        raise ValueError(f"igemm needs matrices, not shapes {tuple(A.shape)} and {tuple(B.shape)}")
    A, B = A.mT if transposed_A else A, B.mT if transposed_B else B
    if B.dim() == 2:
        return int8_linear_matmul(A, B.t(), out)
    if A.dim() == B.dim() == 3 and A.shape[:2] == B.shape[:2]:
        return deliver(exact_matmul(_as_rows(A).t(), _as_rows(B).t()), out)
    return batched_igemm(A, B, out)


def batched_igemm(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    transposed_A: bool = False,
    transposed_B: bool = False,
) -> Tensor:
    """`igemm` for two batches of matrices, which it always multiplies as `torch.bmm` does."""
    if A.dim() != 3 or B.dim() != 3 or len(A) != len(B):
        raise ValueError(
            f"expected two equal batches of matrices, not {tuple(A.shape)} and {tuple(B.shape)}"
        )
    A, B = A.mT if transposed_A else A, B.mT if transposed_B else B
    product = A.new_empty(len(A), A.shape[1], B.shape[2], dtype=torch.int32)
    for index in range(len(A)):
        product[index] = exact_matmul(A[index], B[index].t())
    return deliver(product, out)


def int8_linear_matmul(
    A: Tensor, B: Tensor, out: Tensor | None = None, dtype: torch.dtype = torch.int32
) -> Tensor:
    """Compute the exact product `A @ B.T` of int8 tensors, as a linear layer does.

    Args:
        A: The input's codes, of shape `(..., in_features)`.
        B: The weight's codes, of shape `(out_features, in_features)`.
        out: Receives the product.
        dtype: Must be `torch.int32`.

    Returns:
        The int32 product, which `int8_mm_dequant` turns into floating point.

    Raises:
        TypeError: An operand is not int8.
        ValueError: The shapes do not match, or `dtype` is another.
    """
    if dtype != torch.int32:
        raise ValueError(f"the product is int32, not {dtype}")
    return deliver(exact_matmul(_as_rows(A), B).view(*A.shape[:-1], len(B)), out)


def int8_mm_dequant(
    A: Tensor,
    row_stats: Tensor,
    col_stats: Tensor,
    out: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Turn the int32 product from `int8_linear_matmul` into floating point.

    Args:
        A: The product.
        row_stats: The absmax of each row of the input.
        col_stats: The absmax of each row of the weight, which is a column of the product.
        out: Receives the result, and sets its dtype.
        bias: Added after scaling.

    Returns:
        `A * row_stats * col_stats / 127**2 + bias`, by default in float16.

    Raises:
        TypeError: `A` is not int32.
        ValueError: The scales do not fit the shape of `A`.
    """
    rows = _as_rows(A)
    if A.dtype != torch.int32:
        raise TypeError(f"expected an int32 product, not {A.dtype}")
    if (row_stats.numel(), col_stats.numel()) != rows.shape:
        counts = f"{row_stats.numel()} row and {col_stats.numel()} column statistics"
        raise ValueError(f"{counts} do not fit shape {tuple(A.shape)}")
    y = (
        rows
        * (row_stats.reshape(-1, 1).float() / INT8_MAX)
        * (col_stats.reshape(-1).float() / INT8_MAX)
    )
    y = y if bias is None else y + bias.view(rows.shape[1])
    return deliver(y.view(A.shape).to(torch.float16 if out is None else out.dtype), out)


def int8_vectorwise_quant(
    A: Tensor, threshold: float = 0.0
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Quantize to int8 with a scale for each row: per-token for inputs, per-channel for weights.

    Args:
        A: The values.
        threshold: If positive, values of this magnitude or more are outliers. They do not count
            toward a scale, and their whole columns get codes of zero. Listing those columns waits
            for the GPU.

    Returns:
        The int8 codes, each row's absmax, and the indices of the outlier columns, or None without a
            threshold.

    Raises:
        ValueError: `threshold` is negative.
    """
    codes, stats, outliers = quantize_rows(_as_rows(A), None, threshold)
    if outliers is None:
        return codes.view(A.shape), stats, None
    return codes.masked_fill_(outliers, 0).view(A.shape), stats, outliers.nonzero()[:, 0]


def int8_vectorwise_dequant(A: Tensor, stats: Tensor) -> Tensor:
    """Decode what `int8_vectorwise_quant` made.

    Args:
        A: The int8 codes.
        stats: Each row's absmax.

    Returns:
        `A * stats / 127`, in float32.

    Raises:
        TypeError: `A` is not int8.
    """
    if A.dtype != torch.int8:
        raise TypeError(f"expected int8 codes, not {A.dtype}")
    return assemble(int8_spec(A.shape), [A, stats.float()], torch.float32).dequantize()


def int8_double_quant(
    A: Tensor,
    col_stats: Tensor | None = None,
    row_stats: Tensor | None = None,
    out_col: Tensor | None = None,
    out_row: Tensor | None = None,
    threshold: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """Quantize to int8 twice: by rows, as `int8_vectorwise_quant` does, and by columns.

    This is not the double quantization of QLoRA, which quantizes scales.

    Args:
        A: The values.
        col_stats: Receives each column's absmax.
        row_stats: Receives each row's absmax.
        out_col: Receives the codes by columns.
        out_row: Receives the codes by rows.
        threshold: The outlier threshold, or 0 for none.

    Returns:
        `(out_row, out_col, row_stats, col_stats, outlier_columns)`, the last of which is None
            without a threshold.
    """
    by_row, row_absmax, outliers = int8_vectorwise_quant(A, threshold)
    by_column, column_absmax, _ = quantize_rows(_as_rows(A).t(), None, threshold)
    results = by_row, by_column.t().reshape(A.shape).contiguous(), row_absmax, column_absmax
    buffers = {
        "out_row": out_row,
        "out_col": out_col,
        "row_stats": row_stats,
        "col_stats": col_stats,
    }
    for (name, buffer), result in zip(buffers.items(), results, strict=True):
        check_buffer(name, buffer, result)
    a, b, c, d = map(deliver, results, buffers.values())
    return a, b, c, d, outliers


def _as_rows(A: Tensor) -> Tensor:
    if A.dim() == 0:
        raise ValueError("expected a tensor with at least one dimension")
    return A.reshape(math.prod(A.shape[:-1]), A.shape[-1])
