"""Quantiles, gradient-norm percentiles and histograms."""

import torch
from torch import Tensor

from kbit.functional.buffers import deliver
from kbit.ops.clipping import HISTORY, clip_at_percentile
from kbit.ops.codec import check_values


def estimate_quantiles(
    A: Tensor, out: Tensor | None = None, offset: float = 1 / 512, num_quantiles: int = 256
) -> Tensor:
    """Compute evenly spaced quantiles of a tensor of any size, exactly. They can be a codebook.

    Args:
        A: The values. As with `torch.quantile`, one NaN makes all quantiles NaN.
        out: Receives the quantiles.
        offset: The probabilities run from this to `1 - offset`. It is from 0 to 0.5.
        num_quantiles: How many to compute.

    Returns:
        The ascending float32 quantiles.

    Raises:
        ValueError: `A` is empty, or an option is out of range.
    """
    check_values(A)
    if not A.numel() or num_quantiles < 1 or not 0 <= offset <= 0.5:
        raise ValueError("quantiles need values, num_quantiles from 1 and an offset from 0 to 0.5")
    ascending = A.detach().reshape(-1).sort().values
    levels = torch.linspace(offset, 1 - offset, num_quantiles, dtype=torch.float64, device="cpu")
    ranks = levels * (A.numel() - 1)
    below, above = (ascending[at.long()].cpu().double() for at in (ranks.floor(), ranks.ceil()))
    quantiles = below.where(below == above, torch.lerp(below, above, ranks.frac()))
    quantiles = quantiles.float().to(A.device)
    return deliver(quantiles.masked_fill(ascending[-1].isnan(), torch.nan), out)


def percentile_clipping(
    grad: Tensor, gnorm_vec: Tensor, step: int, percentile: int = 5
) -> tuple[Tensor, Tensor, Tensor]:
    """Record a gradient's norm, and find the factor that clips it to a percentile of recent ones.

    Args:
        grad: The gradient. It is not changed.
        gnorm_vec: The last 100 squared norms, in float32. Step 1 fills it, and a later step
            overwrites entry `step % 100`.
        step: The number of this step, from 1.
        percentile: The percentile to clip at, from 0 to 99.

    Returns:
        The gradient's norm, the norm to clip at, and the factor to multiply the gradient by.

    Raises:
        ValueError: `gnorm_vec` is not 100 float32 values, or a number is out of range.
    """
    check_values(grad)
    if gnorm_vec.shape != (HISTORY,) or gnorm_vec.dtype != torch.float32:
        raise ValueError(f"gnorm_vec must be {HISTORY} float32 values")
    if step < 1 or not 0 <= percentile < HISTORY:
        raise ValueError(f"step counts from 1, and percentile is from 0 to {HISTORY - 1}")
    wide = torch.promote_types(grad.dtype, torch.float32)
    norm = torch.linalg.vector_norm(grad.detach(), dtype=wide).float()
    return norm, *clip_at_percentile(norm, gnorm_vec, step, percentile)


def histogram_scatter_add_2d(
    histogram: Tensor, index1: Tensor, index2: Tensor, source: Tensor
) -> None:
    """Do `histogram[index1[i], index2[i]] += source[i]` for each `i`. Repeated indices add up.

    Args:
        histogram: The matrix to add to, in place.
        index1: The row of each value, in int32 or int64.
        index2: The column of each value, likewise.
        source: The values to add.

    Raises:
        ValueError: `histogram` is not a matrix, or the other three differ in shape.
        TypeError: The indices have another dtype.
    """
    if histogram.dim() != 2 or not index1.shape == index2.shape == source.shape:
        raise ValueError("expected a 2-D histogram, and indices and a source of one shape")
    if not {index1.dtype, index2.dtype} <= {torch.int32, torch.int64}:
        raise TypeError(f"indices must be int32 or int64, not {index1.dtype} and {index2.dtype}")
    histogram.index_put_((index1, index2), source.to(histogram.dtype), accumulate=True)
