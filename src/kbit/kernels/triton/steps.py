"""The steps of fused blocks that lie between their matmuls."""

import functools

from kbit.kernels.steps import (
    Adapt,
    AddNorm,
    Attend,
    Combine,
    Gate,
    GateGradient,
    NormGradient,
    Rotate,
    RoundToFp8,
    Route,
    Run,
    Step,
)
from kbit.kernels.triton import adapters, attention, fp8_codec, routing, rows, training


def plan_step(step: Step) -> Run | None:
    if isinstance(step, AddNorm) and step.x.shape[1] <= rows.WIDEST_NORM:
        return functools.partial(rows.add_norm, step)
    if isinstance(step, NormGradient) and step.x.shape[1] <= rows.WIDEST_NORM:
        return functools.partial(training.norm_gradient, step)
    if isinstance(step, GateGradient):
        return functools.partial(training.gate_gradient, step)
    if isinstance(step, Rotate):
        return functools.partial(training.rotate, step)
    if isinstance(step, Attend) and step.head_size <= attention.LARGEST_HEAD:
        return functools.partial(attention.attend, step)
    if isinstance(step, Route) and len(step.x) <= routing.MOST_ROWS:
        return functools.partial(routing.route, step)
    if isinstance(step, RoundToFp8):
        return functools.partial(fp8_codec.fill_with_fp8, step.x, step.out)
    if isinstance(step, Combine):
        return functools.partial(routing.combine, step)
    if isinstance(step, Adapt) and step.ids is None and len(step.x) <= adapters.MOST_ROWS:
        is_low_rank = len(step.down) <= adapters.HIGHEST_RANK
        return functools.partial(adapters.adapt, step) if is_low_rank else None
    return functools.partial(rows.gate, step) if isinstance(step, Gate) else None
