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
    """The exact int32 product `A @ B` of int8 tensors; `A` may have leading dimensions.

    Two 3-D operands with the same two leading sizes give a weight gradient, `bso,bsi->oi`. Other
    3-D pairs are batches of matrices. The flags transpose an operand's last two dimensions first.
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
    """`torch.bmm` for int8 tensors, exact in int32."""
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
    """The exact int32 product `A @ B.T` of int8 tensors; `A` may have leading dimensions."""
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
    """Scale an int32 product by its operands' absmax values, to `out`'s dtype or else float16."""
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
    """int8 codes, each row's absmax, and with a `threshold` the indices of the outlier columns.

    Those columns' codes are zero, and outliers do not count toward an absmax. Listing the columns
    synchronises a GPU.
    """
    codes, stats, outliers = quantize_rows(_as_rows(A), None, threshold)
    if outliers is None:
        return codes.view(A.shape), stats, None
    return codes.masked_fill_(outliers, 0).view(A.shape), stats, outliers.nonzero()[:, 0]


def int8_vectorwise_dequant(A: Tensor, stats: Tensor) -> Tensor:
    """Decode row-wise int8 codes to float32."""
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
    """Quantize by rows and by columns: both codes, both statistics, and the outlier columns.

    The four optional tensors receive the results of the same names.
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
