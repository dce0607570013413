"""Choose codes and scales together, for an error that is weighed by both of `curvature`'s Hessians.

This is ADMM (Boyd et al., 2011). It takes turns at a step downhill in floats and at quantizing the
result, while a rising penalty draws the two together. Unlike in GPTQ, no choice is final, so each
value makes up for the errors of all others, in any row or column.
"""

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.methods.codes import with_codes
from kbit.methods.curvature import Inputs, across_rows
from kbit.methods.rtn import round_to_nearest
from kbit.methods.search import with_searched_scales

_ROUNDS = 20
_FIRST_PENALTY, _LAST_PENALTY = 0.7, 1.6  # under less, the codes never settle
_STRIDE = 1.6  # the preconditioner overrates the curvature. From 2 on, it would diverge.


def negotiated(
    aim: Tensor, format: Format, dtype: torch.dtype, inputs: Inputs, outputs: Tensor
) -> QuantizedTensor:
    """The best tensor of all rounds."""
    by_column, column_inverse = _preconditioner(inputs.damped())
    by_row, row_inverse = _preconditioner(outputs.clone())
    by_row, importance = by_row.view(-1, 1)[: len(aim)], by_column / by_column.mean()
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    wanted, best, least, before = aim.float(), None, torch.inf, _FIRST_PENALTY
    for penalty in _penalties():
        start = round_to_nearest(wanted.to(dtype), format)
        tensor = with_codes(wanted, with_searched_scales(start, wanted, importance))
        values = tensor.dequantize(torch.float32)
        downhill = across_rows(outputs, inputs.times(error := aim - values))
        if (cost := error.mul_(downhill).sum().item()) < least or best is None:
            best, least = tensor, cost
        # What rounding has cut off so far is asked for again. It is the scaled dual variable.
        owed, before = (wanted - values).mul_(before / penalty), penalty
        downhill.addcmul_(owed * by_row, by_column, value=-penalty)
        step = across_rows(row_inverse, downhill @ column_inverse).nan_to_num_(0, 0, 0)
        wanted = owed.add_(values).add_(step, alpha=_STRIDE).clamp_(-largest, largest)
    assert best is not None
    return best


def _penalties() -> list[float]:
    growth = _LAST_PENALTY / _FIRST_PENALTY
    return [_FIRST_PENALTY * growth ** (done / _ROUNDS) for done in range(1, _ROUNDS + 1)]


def _preconditioner(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """The penalty's weights, and the inverse of `hessian` with them added. It is overwritten.

    They are its diagonal, scaled to the same determinant. An inverse for each side stands in for
    that of the whole problem, which would take eigendecompositions.
    """
    diagonal = hessian.diagonal(0, -2, -1)
    shares = torch.linalg.cholesky_ex(hessian)[0].diagonal(0, -2, -1).square() / diagonal
    weights = diagonal * shares.log().mean(-1, keepdim=True).exp().nan_to_num(1)
    diagonal.add_(weights)
    return weights, torch.linalg.inv_ex(hessian)[0]
