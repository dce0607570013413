"""The steps of fused blocks that lie between their matmuls."""

import functools

from kbit.kernels.steps import AddNorm, Attend, Gate, Run, Step
from kbit.kernels.triton import attention, rows


def plan_step(step: Step) -> Run | None:
    if isinstance(step, AddNorm) and step.x.shape[1] <= rows.WIDEST_NORM:
        return functools.partial(rows.add_norm, step)
    if isinstance(step, Attend) and step.head_size <= attention.LARGEST_HEAD:
        return functools.partial(attention.attend, step)
    return functools.partial(rows.gate, step) if isinstance(step, Gate) else None
