"""Round a weight so that its layer's outputs change least.

Each column's rounding error is made up for by the columns after it (Frantar et al., "GPTQ", 2022).
The aim is the float model's output, so a layer also makes up for errors in the layers before it.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.blocks import chunks
from kbit.formats.levels import Levels, levels_of
from kbit.formats.packing import pack, unpack
from kbit.formats.rows import rows_of
from kbit.formats.tensor import block_length
from kbit.methods.codes import over, steps_of, with_codes, with_positions, zeros_of
from kbit.methods.rtn import round_to_nearest
from kbit.methods.search import with_searched_scales

# Far more than the usual 0.01: with that, SmolLM2 fitted the quirks of its calibration text.
_DAMPING = 0.25
_DRIFT_SHARE = 0.6  # of earlier layers' error that is made up for
_PANEL = 128  # columns between two matmuls

ExpertInputs = Callable[[int], tuple[Tensor, Tensor | None]]
"""Gives an expert's inputs, and the same in the float model if that differs."""


class Gptq:
    """Gathers the Hessian of a layer's squared output error: the second moments of its input."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.rows = 0
        self.hessian = torch.zeros(width, width, dtype=torch.float32, device=device)
        self.drift: Tensor | None = None

    def add(self, x: Tensor, in_float: Tensor | None = None) -> None:
        """`in_float` is the same input in the float model."""
        rows = x.reshape(-1, x.shape[-1]).to(self.hessian)
        self.rows += len(rows)
        self.hessian.addmm_(rows.T, rows)
        if in_float is not None:
            if self.drift is None:
                self.drift = torch.zeros_like(self.hessian)
            self.drift.addmm_((in_float.reshape(rows.shape).to(rows) - rows).T, rows)

    def quantize(
        self, weights: Sequence[Tensor], formats: Sequence[Format]
    ) -> list[QuantizedTensor]:
        """On the inputs that were seen, none is worse than by `rtn`."""
        if not self._is_usable():
            return []
        order, factor = _factorize(self)
        nearest = [round_to_nearest(w, format) for w, format in zip(weights, formats, strict=True)]
        limits = [self.error(tensor, w) for tensor, w in zip(nearest, weights, strict=True)]
        results, pending = list(nearest), list(range(len(weights)))
        for share in self._shares():
            for format in dict.fromkeys(formats[i] for i in pending):
                alike = [i for i in pending if formats[i] == format]
                aims = [_aim(weights[i], self, share, order, factor) for i in alike]
                for i, found in zip(alike, _round(aims, format, self, order, factor), strict=True):
                    if self.error(found, weights[i]) < limits[i]:
                        results[i] = found
                        pending.remove(i)
        return results

    @classmethod
    def quantize_stack(
        cls, weight: Tensor, format: Format, count: int, inputs: ExpertInputs
    ) -> QuantizedTensor:
        """Scales come first and for all experts, since double quantization ties them together."""
        energies = torch.stack([inputs(each)[0].float().square().sum(0) for each in range(count)])
        importance = _importance(energies).nan_to_num(1, 1)
        nearest = round_to_nearest(weight, format)
        start = with_codes(weight, with_searched_scales(nearest, weight, importance))
        codes, height = weight.new_empty(weight.shape, dtype=torch.uint8), len(weight) // count
        for expert in range(count):
            (observer := cls(weight.shape[1], weight.device)).add(*inputs(expert))
            begin, end = expert * height, (expert + 1) * height
            found = observer._improved(rows_of(start, begin, end), weight[begin:end], format)
            codes[begin:end] = unpack(found.codes, format.bits, found.numel()).view(found.shape)
        pieces = (codes.view(-1)[some] for some, _ in chunks(codes.numel(), 1))
        return dataclasses.replace(start, codes=torch.cat([pack(p, format.bits) for p in pieces]))

    def _improved(self, start: QuantizedTensor, weight: Tensor, format: Format) -> QuantizedTensor:
        """`start` with better codes under the same scales, if there are such."""
        if not self._is_usable():
            return start
        (order, factor), limit = _factorize(self), self.error(start, weight)
        for share in self._shares():
            aim = _aim(weight, self, share, order, factor)
            (positions,) = _positions([aim], [start], format, order, factor)
            codes = levels_of(format, start.device).codes.to(torch.uint8)[positions]
            found = dataclasses.replace(start, codes=pack(codes, format.bits))
            if self.error(found, weight) < limit:
                return found
        return start

    def _is_usable(self) -> bool:
        sums = [self.hessian] if self.drift is None else [self.hessian, self.drift]
        return bool(self.hessian.any()) and all(each.isfinite().all() for each in sums)

    def _shares(self) -> Sequence[float]:
        """Undoing the drift of earlier layers can cost more than it gains; then less is undone."""
        return (0,) if self.drift is None else (_DRIFT_SHARE, _DRIFT_SHARE / 3, 0)

    def error(self, tensor: QuantizedTensor, weight: Tensor) -> Tensor:
        """The squared error of the outputs."""
        difference = tensor.dequantize().float() - weight
        return (difference @ self.hessian * difference).sum()


def _factorize(inputs: Gptq) -> tuple[Tensor, Tensor]:
    """The columns by falling importance, and in that order `H = U @ U.T` with `U` upper."""
    diagonal = inputs.hessian.diagonal()
    order = diagonal.argsort(descending=True, stable=True)
    backward = order.flip(0)
    hessian = inputs.hessian[backward][:, backward]
    # Fewer rows say less about how columns go together. A dead column is given a typical weight.
    damping = _DAMPING + 0.1 * len(order) / inputs.rows
    floor = diagonal[backward] + diagonal[diagonal > 0].median()
    while True:
        lower, failed = torch.linalg.cholesky_ex(hessian + torch.diag(floor * damping))
        if not failed:
            return order, lower.flip(0, 1)
        damping *= 10


def _aim(weight: Tensor, inputs: Gptq, share: float, order: Tensor, factor: Tensor) -> Tensor:
    """The float weight that brings the outputs closest to those of the float model."""
    if not share or inputs.drift is None:
        return weight
    pull = (weight.float() @ inputs.drift)[:, order]
    shift = torch.cholesky_solve(pull.flip(1).T, factor.flip(0, 1)).T.flip(1)
    return (weight + share * shift[:, order.argsort()]).to(weight.dtype)


def _round(
    weights: Sequence[Tensor], format: Format, inputs: Gptq, order: Tensor, factor: Tensor
) -> list[QuantizedTensor]:
    importance = _importance(inputs.hessian.diagonal())
    starts = [with_searched_scales(round_to_nearest(w, format), w, importance) for w in weights]
    found = _positions(weights, starts, format, order, factor)
    return [
        with_positions(start, (flat[some] for some, _ in chunks(len(flat), 1)))
        for start, flat in zip(starts, found, strict=True)
    ]


def _importance(energies: Tensor) -> Tensor:
    return energies / energies.mean(-1, keepdim=True) + 1e-3


def _positions(
    weights: Sequence[Tensor],
    starts: Sequence[QuantizedTensor],
    format: Format,
    order: Tensor,
    factor: Tensor,
) -> list[Tensor]:
    """For each weight, flat positions among the format's levels, under the scales of its start."""

    def by_column(matrices: Sequence[Tensor]) -> Tensor:
        return torch.cat([matrix.T[order] for matrix in matrices], 1).float()

    def spread(values: Tensor | None, like: QuantizedTensor) -> Tensor:
        assert values is not None
        each = values.repeat_interleave(min(block_length(like), like.numel()))
        return each[: like.numel()].view(like.shape)

    steps = by_column([spread(steps_of(start), start) for start in starts])
    zeros = None if starts[0].zeros is None else by_column([spread(zeros_of(s), s) for s in starts])
    levels = levels_of(format, factor.device)
    found = _feed_back(by_column(weights), steps, zeros, levels, factor / factor.diagonal())
    return [part.T.reshape(-1) for part in found[order.argsort()].split([*map(len, weights)], 1)]


def _feed_back(
    columns: Tensor, steps: Tensor, zeros: Tensor | None, levels: Levels, carry: Tensor
) -> Tensor:
    """Each value's position among the levels. All but `carry` have a row for each column."""
    errors, carry = torch.empty_like(columns), carry.T.contiguous()
    positions = torch.empty_like(columns, dtype=torch.int32)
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
