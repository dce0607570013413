"""Quantize a weight so that its layer's outputs change least.

The aim is the float model's output, so a layer also makes up for errors in the layers before it.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.blocks import chunks
from kbit.formats.packing import pack, unpack
from kbit.formats.rows import rows_of
from kbit.methods.admm import negotiated
from kbit.methods.codes import with_codes
from kbit.methods.curvature import Inputs, across_rows, damped_outputs
from kbit.methods.feedback import rounded
from kbit.methods.gains import refitted
from kbit.methods.rtn import round_to_nearest
from kbit.methods.search import with_searched_scales

# Of earlier layers' error, what is made up for. If that costs more than it gains, the next.
_DRIFT_SHARES = 0.85, 0.3, 0.0
# Far more than the usual 0.01, with which a model fits the quirks of its calibration text.
_DAMPING = 0.25
# More is added for each column per row of data. Most of earlier layers' error is noise that no
# weight can undo, so making up for it takes a far stronger ridge.
_PER_COLUMN, _PER_COLUMN_FOR_DRIFT = 0.1, 30
_STRIP = 512  # rows of a Hessian that one matmul adds to

ExpertInputs = Callable[[int], tuple[Tensor, Tensor | None]]
"""Gives an expert's inputs, and the same in the float model if that differs."""


class Gptq:
    """Gathers the Hessian of a layer's squared output error: the second moments of its input."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.rows = 0
        self._hessian = torch.zeros(width, width, dtype=torch.float32, device=device)
        self._drift: Tensor | None = None

    def add(self, x: Tensor, in_float: Tensor | None = None) -> None:
        """`in_float` is the same input in the float model."""
        rows = x.reshape(-1, x.shape[-1]).to(self._hessian)
        self.rows += len(rows)
        for at in range(0, rows.shape[1], _STRIP):  # it is symmetric, so the upper half will do
            self._hessian[at : at + _STRIP, at:].addmm_(rows[:, at : at + _STRIP].T, rows[:, at:])
        if in_float is not None:
            if self._drift is None:
                self._drift = torch.zeros_like(self._hessian)
            self._drift.addmm_((in_float.reshape(rows.shape).to(rows) - rows).T, rows)

    def quantize(
        self,
        weights: Sequence[Tensor],
        formats: Sequence[Format],
        outputs: Sequence[Tensor | None] = (),
    ) -> list[QuantizedTensor]:
        """On the inputs that were seen, none is worse than by `rtn`."""
        nearest = [round_to_nearest(w, format) for w, format in zip(weights, formats, strict=True)]
        return self._improved(weights, nearest, outputs or [None] * len(weights))

    @classmethod
    def quantize_stack(
        cls, weight: Tensor, format: Format, count: int, inputs: ExpertInputs
    ) -> QuantizedTensor:
        """Scales come first and for all experts, since double quantization ties them together."""
        energies = torch.stack([inputs(each)[0].float().square().sum(0) for each in range(count)])
        importance = (energies / energies.mean(1, keepdim=True) + 1e-3).nan_to_num(1, 1)
        nearest = round_to_nearest(weight, format)
        start = with_codes(weight, with_searched_scales(nearest, weight, importance))
        codes, height = weight.new_empty(weight.shape, dtype=torch.uint8), len(weight) // count
        for expert in range(count):
            (observer := cls(weight.shape[1], weight.device)).add(*inputs(expert))
            begin, end = expert * height, (expert + 1) * height
            own = [rows_of(start, begin, end)]
            (found,) = observer._improved([weight[begin:end]], own, [None], format) or own
            codes[begin:end] = unpack(found.codes, format.bits, found.numel()).view(found.shape)
        pieces = (codes.view(-1)[some] for some, _ in chunks(codes.numel(), 1))
        return dataclasses.replace(start, codes=torch.cat([pack(p, format.bits) for p in pieces]))

    def _improved(
        self,
        weights: Sequence[Tensor],
        starts: Sequence[QuantizedTensor],
        given: Sequence[Tensor | None],
        piece_of: Format | None = None,
    ) -> list[QuantizedTensor]:
        """Each start, or a better one; none if the inputs are of no use.

        One that is a `piece_of` a tensor in that format keeps its scales.
        """
        if not (self._hessian.any() and self._hessian.sum().isfinite()):
            return []
        self._hessian.triu_().add_(self._hessian.triu(1).T)
        drift, self._drift = self._drift, None
        pulls = [] if drift is None else [weight.float() @ drift for weight in weights]
        del drift
        shifts, scarcity = [], len(self._hessian) / self.rows
        if pulls:
            inputs = Inputs(self._hessian, _DAMPING + _PER_COLUMN_FOR_DRIFT * scarcity)
            shifts = [inputs.under(pulls.pop(0)).nan_to_num_(0, 0, 0) for _ in range(len(pulls))]
            del inputs
        inputs = Inputs(self._hessian, _DAMPING + _PER_COLUMN * scarcity)
        outputs = [damped_outputs(*pair) for pair in zip(given, weights, strict=True)]

        def error(tensor: QuantizedTensor, i: int) -> Tensor:
            difference = tensor.dequantize().float().sub_(weights[i])
            return across_rows(outputs[i], difference @ self._hessian).mul_(difference).sum()

        results, limits = list(starts), {i: error(start, i) for i, start in enumerate(starts)}
        kinds = [(start.format, own.shape[1]) for start, own in zip(starts, outputs, strict=True)]
        for share in _DRIFT_SHARES if shifts else (0,):
            for kind in dict.fromkeys(kinds[i] for i in limits):
                alike = [i for i in limits if kinds[i] == kind]
                aims = [
                    weights[i].add(shifts[i], alpha=share) if share else weights[i] for i in alike
                ]
                own = [outputs[i] for i in alike]
                if piece_of:
                    found = rounded(aims, [starts[i] for i in alike], inputs, piece_of)
                else:
                    found = _fitted(aims, kind[0], weights[alike[0]].dtype, inputs, own)
                for i, tensor in zip(alike, found, strict=True):
                    if error(tensor, i) < limits[i]:
                        results[i] = tensor
                        del limits[i]
        return results


def _fitted(
    aims: Sequence[Tensor],
    format: Format,
    dtype: torch.dtype,
    inputs: Inputs,
    outputs: Sequence[Tensor],
) -> list[QuantizedTensor]:
    """Choose codes and scales, and then fit the scales to those codes."""
    if outputs[0].shape[1] > 1:  # GPTQ cannot make up for an error in another row
        pairs = zip(aims, outputs, strict=True)
        found = [negotiated(aim, format, dtype, inputs, own) for aim, own in pairs]
    else:
        importance = inputs.diagonal / inputs.diagonal.mean()
        starts = [
            with_searched_scales(round_to_nearest(aim.to(dtype), format), aim, importance)
            for aim in aims
        ]
        found = rounded(aims, starts, inputs, format)
    return [_refit(*each, inputs) for each in zip(found, aims, outputs, strict=True)]


def _refit(
    tensor: QuantizedTensor, aim: Tensor, outputs: Tensor, inputs: Inputs
) -> QuantizedTensor:
    diagonal = outputs.diagonal(0, 1, 2).reshape(-1, 1)[: len(aim)] * inputs.diagonal
    return refitted(tensor, aim, lambda error: across_rows(outputs, inputs.times(error)), diagonal)
