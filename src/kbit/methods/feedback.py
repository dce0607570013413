"""Round under fixed scales, so that the rounding errors make up for each other.

Along a row that is GPTQ (Frantar et al., 2022). With a Hessian of the outputs, rows also make up
for each other, as in YAQA (Tseng et al., 2025). For that they take a few turns.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.blocks import chunks
from kbit.formats.levels import Levels, levels_of
from kbit.formats.tensor import block_length
from kbit.methods.codes import over, steps_of, with_positions, zeros_of
from kbit.methods.curvature import Inputs, in_groups

_PANEL = 128  # columns between two matmuls
_TURNS = 4


def rounded(
    aims: Sequence[Tensor],
    likes: Sequence[QuantizedTensor],
    inputs: Inputs,
    outputs: Sequence[Tensor],
    format: Format,
) -> list[QuantizedTensor]:
    """`likes`, with the codes of `format` for `aims`. They are rounded as one matrix."""
    coupling, order = torch.cat(list(outputs)), inputs.order
    size, levels = coupling.shape[1], levels_of(format, order.device)

    def by_column(matrices: Sequence[Tensor]) -> Tensor:
        padded = [in_groups(matrix, size).flatten(0, 1).T[order] for matrix in matrices]
        return (torch.cat(padded, 1) if len(padded) > 1 else padded[0]).float()

    columns, steps = by_column(aims), by_column([_spread(steps_of(t), t) for t in likes])
    zeros = None if likes[0].zeros is None else by_column([_spread(zeros_of(t), t) for t in likes])
    if size == 1:
        positions = _feed_back(columns, steps, zeros, levels, inputs.carry())[0]
    else:
        positions = _in_turns(columns, steps, zeros, levels, inputs.carry(), coupling)
    del columns, steps, zeros
    parts = positions[order.argsort()].split([len(each) * size for each in outputs], 1)
    flats = (part.T[: like.shape[0]].reshape(-1) for part, like in zip(parts, likes, strict=True))
    return [
        with_positions(like, (flat[some].int() for some, _ in chunks(len(flat), 1)), levels)
        for like, flat in zip(likes, flats, strict=True)
    ]


def _spread(by_block: Tensor | None, like: QuantizedTensor) -> Tensor:
    assert by_block is not None
    each = by_block.repeat_interleave(min(block_length(like), like.numel()))
    return each[: like.numel()].view(like.shape)


def _in_turns(
    columns: Tensor,
    steps: Tensor,
    zeros: Tensor | None,
    levels: Levels,
    carry: Tensor,
    coupling: Tensor,
) -> Tensor:
    """`_feed_back` for every fourth output at a time, whose aims take up the earlier errors."""
    errors, positions = torch.zeros_like(columns), torch.empty_like(columns, dtype=torch.uint8)
    whose = torch.arange(coupling.shape[1], device=coupling.device) % _TURNS
    for turn in range(_TURNS):
        own, free = (slice(None), slice(turn, None, _TURNS)), coupling[:, whose >= turn]
        taken = torch.linalg.solve(free[..., whose >= turn], free * (whose < turn))
        grouped = errors.view(len(errors), *coupling.shape[:2])
        shift = torch.einsum("grs,cgs->cgr", taken[:, :: _TURNS - turn], grouped).flatten(1)
        given = steps[own].contiguous(), None if zeros is None else zeros[own].contiguous()
        positions[own], left = _feed_back(columns[own] + shift, *given, levels, carry)
        errors[own] = left - shift
    return positions


def _feed_back(
    columns: Tensor, steps: Tensor, zeros: Tensor | None, levels: Levels, carry: Tensor
) -> tuple[Tensor, Tensor]:
    """Each value's position among the levels, and its error. All have a row for each column."""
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
    return positions, errors
