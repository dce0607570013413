"""The steps of fused blocks that lie between their matmuls."""

import functools
from collections.abc import Callable
from typing import Any

from kbit.kernels import steps
from kbit.kernels.triton import adapters, attention, fp8_codec, merging, routing, rows, training

_KERNELS: dict[type, Callable[[Any], None]] = {
    steps.AddNorm: rows.add_norm,
    steps.Gate: rows.gate,
    steps.Reorder: rows.reorder,
    steps.Attend: attention.attend,
    steps.Adapt: adapters.adapt,
    steps.RoundToFp8: lambda step: fp8_codec.fill_with_fp8(step.x, step.out),
    steps.Route: routing.route,
    steps.Combine: routing.combine,
    steps.Rotate: training.rotate,
    steps.NormGradient: training.norm_gradient,
    steps.GateGradient: training.gate_gradient,
    steps.CrossEntropy: training.cross_entropy,
    steps.Merge: merging.merge,
    steps.AdapterGradient: merging.adapter_gradient,
}


def _fits(step: steps.Step) -> bool:
    if isinstance(step, (steps.AddNorm, steps.NormGradient)):
        return step.x.shape[1] <= rows.WIDEST_NORM
    if isinstance(step, steps.Attend):
        return step.head_size <= attention.LARGEST_HEAD
    if isinstance(step, steps.Route):
        return len(step.x) <= routing.MOST_ROWS
    if isinstance(step, steps.Adapt):
        is_small = len(step.x) <= adapters.MOST_ROWS and len(step.down) <= adapters.HIGHEST_RANK
        return is_small and step.ids is None
    return type(step) in _KERNELS


def plan_step(step: steps.Step) -> steps.Run | None:
    return functools.partial(_KERNELS[type(step)], step) if _fits(step) else None
