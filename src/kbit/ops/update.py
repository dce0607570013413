"""An optimizer step on many parameters at once, and the checks that make it safe."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from kbit._torch import copy_each, overlaps_itself
from kbit.distributed import dtensor
from kbit.formats.moments import MomentCode
from kbit.formats.tensor import FLOAT_TYPES
from kbit.kernels import dispatch
from kbit.kernels.update_args import Batch, Row, Rule, row_of
from kbit.ops import rules
from kbit.ops.clipping import HISTORY, clip_at_percentile
from kbit.ops.modes import is_lazy, readable


class Work(NamedTuple):
    """Checked parameters that could be one `Batch` if they were contiguous."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    states: Sequence[Sequence[Tensor]]
    rows: Sequence[Row | None]
    """From `row_for`."""
    positions: Sequence[int]
    """They tell a parameter from its optimizer's others."""
    histories: Sequence[Tensor]
    """Of the gradients' norms, if those are clipped."""
    wholes: Sequence[Tensor] = ()
    """The `DTensor`s, all cut alike, if the parameters are their shards, which may be empty.

    All ranks then take the step together, and its norms are those of the wholes.
    """

    def select(self, indices: Sequence[int]) -> "Work":
        """The indices ascend."""
        if len(indices) == len(self.params):
            return self
        return Work._make([column[i] for i in indices] if column else () for column in self)

    def on(self, param: Tensor, grad: Tensor) -> "Work":
        """The work of one parameter, with these in the place of it and its gradient."""
        return self._replace(
            params=[param], grads=[grad], rows=[row_for(param, grad, self.states[0])]
        )


class Modifiers(NamedTuple):
    """What a step does beyond its rule."""

    lr: Tensor | None = None
    """A further factor on the learning rate, which is read on the device."""
    percentile: int = HISTORY
    max_unorm: float = 0.0
    """If not 0, a direction is scaled to this many times the norm of its parameter."""
    trust_clip: bool = True
    """It is only ever scaled down."""
    block_wise: bool = True
    stochastic: bool = False


def _check_operand(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} is {tensor.layout}; sparse tensors need a torch.optim optimizer")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.is_nested:
        raise TypeError(f"{name} is a {type(tensor).__name__}, whose memory kernels cannot read")
    if tensor.dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} is {tensor.dtype}, not float32, float16, bfloat16 or float64")


def check_operands(param: Tensor, grad: Tensor) -> None:
    _check_operand("a parameter", param)
    _check_operand("a gradient", grad)
    if overlaps_itself(param):
        raise ValueError("a parameter is an expanded view, whose values share their memory")
    if grad.shape != param.shape or grad.device != param.device:
        found, wanted = (f"shape {tuple(t.shape)} on {t.device}" for t in (grad, param))
        raise ValueError(f"a gradient has {found}, but its parameter has {wanted}")


def row_for(param: Tensor, grad: Tensor, state: Sequence[Tensor]) -> Row | None:
    """None if a kernel cannot read them where they are."""
    if not param.numel():
        return 0, b""
    direct = all(t.is_contiguous() and not is_lazy(t) for t in (param, grad))
    return row_of(param, state) if direct else None


def alone(param: Tensor, grad: Tensor, state: Sequence[Tensor], position: int = 0) -> Work:
    return Work((), (), [state], (), [position], ()).on(param, grad)


def step(
    rule: Rule, codes: tuple[MomentCode, ...], work: Work, count: int, how: Modifiers
) -> Tensor | None:
    """Take step number `count`. With `max_unorm` and one parameter, return its direction's norm."""
    params, grads, states, rows, positions, histories, wholes = work
    if None in rows:
        return _step_strided(rule, codes, work, count, how)
    batch, norms = Batch(params, grads, states, cast(Sequence[Row], rows), codes), None
    stochastic = bool(how.stochastic) and params[0].dtype == torch.bfloat16
    if stochastic or (codes and rule.slow):
        seeds = _seeds(count, positions)
        if wholes:  # a value's noise is the same in any shard
            seeds = [*map(operator.add, seeds, map(dtensor.first_index, wholes))]
        batch = batch._replace(seeds=seeds, stochastic=stochastic)
    whole_scales = bool(codes) and not how.block_wise
    if how.lr is not None or how.percentile < HISTORY or how.max_unorm or whole_scales:
        factors = params[0].new_ones(2, len(params), dtype=torch.float32)
        if how.lr is not None:
            factors[1] = how.lr.reshape(())
        if how.percentile < HISTORY:
            factors[0] = _clip(batch, histories, wholes, count, how.percentile)
        if how.max_unorm or whole_scales:
            measured = _measure(rule, batch._replace(factors=factors), wholes)
            if how.max_unorm:
                norms = measured[2]
                factors[1] *= _trust(measured[1], norms, how)
            if whole_scales:
                factors = torch.cat([factors, measured[3:]])
        batch = batch._replace(factors=factors)
    if wholes:
        batch = _without_empty(batch)[0]
        torch.autograd.graph.increment_version(wholes)
    if batch.params:
        dispatch.update(rule, batch)
    torch.autograd.graph.increment_version(params)
    return norms


def _seeds(count: int, positions: Sequence[int]) -> Sequence[int]:
    """No generator is involved, so replicas agree and a resumed run repeats itself."""
    first, gap = count * 0x9E3779B1 % 2**32, 0x7FEB352D
    if isinstance(positions, range):  # the usual case, without a loop in Python
        return range(
            first + positions.start * gap, first + positions.stop * gap, positions.step * gap
        )
    return [first + position * gap for position in positions]


def _without_empty(batch: Batch) -> tuple[Batch, list[int] | slice]:
    """What kernels can take, and its columns in `batch`."""
    held = [index for index, (size, _) in enumerate(batch.rows) if size]
    if len(held) == len(batch.rows):
        return batch, slice(None)
    columns = {
        name: getattr(batch, name) for name in ("params", "grads", "states", "rows", "seeds")
    }
    kept: Any = {name: column and [column[i] for i in held] for name, column in columns.items()}
    factors = None if batch.factors is None else batch.factors[:, held].contiguous()
    return batch._replace(factors=factors, **kept), held


def _measure(rule: Rule, batch: Batch, wholes: Sequence[Tensor]) -> Tensor:
    """Three norms for each parameter, and with codes the extreme of each moment."""
    if not wholes:
        return dispatch.measure(rule, batch)
    own = batch.params[0].new_zeros(3 + len(batch.codes), len(wholes), dtype=torch.float64)
    batch, columns = _without_empty(batch)
    if batch.params:
        own[:, columns] = dispatch.measure(rule, batch)[: len(own)].double()
    reductions = torch.distributed.ReduceOp
    parts = [dtensor.combine(wholes[0], own[:3].square(), reductions.SUM).sqrt()]
    if batch.codes:
        parts.append(dtensor.combine(wholes[0], own[3:], reductions.MAX))
    return torch.cat(parts).float()


def _step_strided(
    rule: Rule, codes: tuple[MomentCode, ...], work: Work, count: int, how: Modifiers
) -> Tensor | None:
    """State is in row-major order, so a tensor in another goes through a copy, one at a time."""
    if work.wholes:  # strides may differ among the ranks, but their launches must not
        params, grads = ([*map(readable, column)] for column in (work.params, work.grads))
        rows = [*map(row_for, params, grads, work.states)]
        norms = step(rule, codes, work._replace(params=params, grads=grads, rows=rows), count, how)
        for param, copy in zip(work.params, params, strict=True):
            param.copy_(copy)
        return norms
    norms = None
    for index, (param, grad) in enumerate(zip(work.params, work.grads, strict=True)):
        if work.rows[index] is None:
            copy = readable(param)
            norms = step(rule, codes, work.select([index]).on(copy, readable(grad)), count, how)
            param.copy_(copy)
    if plain := [index for index, row in enumerate(work.rows) if row]:
        step(rule, codes, work.select(plain), count, how)
    return norms


def _clip(
    batch: Batch, histories: Sequence[Tensor], wholes: Sequence[Tensor], count: int, percentile: int
) -> Tensor:
    rows = [row_of(param, ()) for param in batch.params]
    stateless = Batch(batch.params, batch.grads, [()] * len(rows), rows, ())
    norms, history = _measure(rules.sgd(count, 0), stateless, wholes)[0], torch.stack([*histories])
    updated = history.clone()
    factors = clip_at_percentile(norms, updated, count, percentile)[1]
    # Zeros, as from LoRA's first step or an idle expert, would clip all later gradients to zero.
    copy_each([*histories], updated.where(norms[:, None] != 0, history).unbind())
    return factors


def _trust(param_norms: Tensor, direction_norms: Tensor, how: Modifiers) -> Tensor:
    """A parameter that is all zeros has no scale yet, and takes a plain step."""
    ratio = how.max_unorm * param_norms / direction_norms
    ratio = ratio.where((param_norms > 0) & (direction_norms > 0), 1)
    return ratio.clamp_max(1) if how.trust_clip else ratio
