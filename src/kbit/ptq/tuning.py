"""Train the scales of a quantized model end to end, so that it matches the float model's output.

The packed layers themselves run, so each step sees the scales as they will be stored.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kbit.formats import QuantizedTensor
from kbit.methods.gains import gain_run, run_sums, with_gains
from kbit.nn import QuantLinear
from kbit.ptq.gradients import noting_gradients, output_of
from kbit.ptq.job import Job
from kbit.ptq.losses import Target
from kbit.tree.checks import is_finite
from kbit.tree.running import working_copy

_RATE = 5e-4  # for 4 bits. It doubles with each bit less, as the errors do.
_CHECKS = 3


def tune_scales(
    model: nn.Module,
    names: Sequence[str],
    data: Sequence[Any],
    held_out: Sequence[Any],
    targets: Sequence[Target],
    job: Job,
) -> tuple[float, float] | None:
    """In place. It returns the held-out loss before and after, if there are scales to train."""
    starts = {
        name: layer.quantized_weight.to(job.where)
        for name in names
        if isinstance(layer := model.get_submodule(name), QuantLinear)
        and layer.format.bits < 8
        and gain_run(layer.quantized_weight)
    }
    if not (starts and held_out):
        return None
    twin = working_copy(model, job.where)
    layers: dict[str, QuantLinear] = {name: twin.get_submodule(name) for name in starts}
    logs = {
        name: torch.zeros(math.ceil(start.numel() / (gain_run(start) or 1)), device=job.where)
        for name, start in starts.items()
    }
    optimizer = torch.optim.Adam(logs.values(), betas=(0.9, 0.99))

    def note(name: str, x: Tensor, gradient: Tensor) -> None:
        weight, own = layers[name].quantized_weight, logs[name]
        by_value = (gradient.T @ x.to(gradient)).float().mul_(weight.dequantize(torch.float32))
        found = run_sums(by_value, gain_run(weight) or 1).nan_to_num_(0, 0, 0) / first
        own.grad = found if own.grad is None else own.grad + found

    def loss(batch: Any, target: Target) -> Tensor:
        return output_of(twin, batch, job.where).distance(target)

    def check() -> float:
        pairs = zip(held_out, targets[len(data) :], strict=True)
        return sum(loss(*pair).item() for pair in pairs) / len(held_out)

    best: dict[str, QuantizedTensor] = {}
    with noting_gradients(twin, starts, note):
        least = first = check()
        for step in job.track(range(len(data) if 0 < first < math.inf else 0), "Tuning scales"):
            loss(data[step], targets[step]).backward()
            optimizer.param_groups[0]["lr"] = _RATE * _schedule(step, len(data))
            optimizer.step()
            optimizer.zero_grad()
            for name, start in starts.items():
                gains = (logs[name] * 2.0 ** (4 - start.format.bits)).exp()
                layers[name]._take_weight(with_gains(start, gains))
            is_due = (step + 1) * _CHECKS % len(data) < _CHECKS
            if is_due and (now := check()) < least:
                least, best = now, {name: layer.quantized_weight for name, layer in layers.items()}
    # The model's own dtype may be narrower than the one that it was trained in.
    if not all(is_finite(weight.dequantize(starts[name].dtype)) for name, weight in best.items()):
        return first, first
    for name, weight in best.items():
        own: Any = model.get_submodule(name)
        own._take_weight(weight.to(own.codes.device))
    return first, least


def _schedule(step: int, steps: int) -> float:
    """Up in the first tenth, and then down to zero."""
    return min((step + 1) / (steps / 10 + 1), 1) * (1 - step / steps)
