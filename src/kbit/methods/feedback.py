"""Round under fixed scales, so that a row's errors cancel: GPTQ (Frantar et al., 2022)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.blocks import chunks
from kbit.formats.levels import Levels, levels_of
from kbit.formats.tensor import block_length
from kbit.methods.codes import over, steps_of, with_positions, zeros_of
from kbit.methods.curvature import Inputs

_PANEL = 128  # columns between two matmuls


def rounded(
    aims: Sequence[Tensor],
    likes: Sequence[QuantizedTensor],
    inputs: Inputs,
    format: Format,
) -> list[QuantizedTensor]:
    """`likes`, with the codes of `format` for `aims`. They are rounded as one matrix."""
    order, levels = inputs.order, levels_of(format, inputs.order.device)

    def by_column(matrices: Sequence[Tensor]) -> Tensor:
        turned = [matrix.T[order] for matrix in matrices]
        return (torch.cat(turned, 1) if len(turned) > 1 else turned[0]).float()

    columns, steps = by_column(aims), by_column([_spread(steps_of(t), t) for t in likes])
    zeros = None if likes[0].zeros is None else by_column([_spread(zeros_of(t), t) for t in likes])
    positions = _feed_back(columns, steps, zeros, levels, inputs.carry())
    del columns, steps, zeros
    parts = positions[order.argsort()].split([len(aim) for aim in aims], 1)
    flats = (part.T.reshape(-1) for part in parts)
    return [
        with_positions(like, (flat[some].int() for some, _ in chunks(len(flat), 1)), levels)
        for like, flat in zip(likes, flats, strict=True)
    ]


def _spread(by_block: Tensor | None, like: QuantizedTensor) -> Tensor:
    assert by_block is not None
    each = by_block.repeat_interleave(min(block_length(like), like.numel()))
    return each[: like.numel()].view(like.shape)


def _feed_back(
    columns: Tensor, steps: Tensor, zeros: Tensor | None, levels: Levels, carry: Tensor
) -> Tensor:
    """Each value's position among the levels. All have a row for each column."""
    errors = torch.empty_like(steps)
    positions = torch.empty_like(steps, dtype=torch.uint8)
    for first in range(0, len(columns), _PANEL):
        panel = slice(first, first + _PANEL)
        aims = torch.addmm(columns[panel], carry[panel, :first], errors[:first])
        inverses = over(torch.ones_like(aims), steps[panel])
        for j, (aim, inverse) in enumerate(zip(aims, inverses, strict=True), first):
            scaled = aim.addmv_(errors[first:j].T, carry[j, first:j]).mul_(inverse)
            positions[j] = at = levels.nearest(scaled if zeros is None else scaled + zeros[j])
            level = levels.values.index_select(0, at)
            level = level if zeros is None else level - zeros[j]
            torch.addcmul(columns[j], level, steps[j], value=-1, out=errors[j])
    return positions
