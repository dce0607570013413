"""The parts of `distill` that run the whole model: one before it is quantized, and one after."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from kbit.ptq.data import hold_out
from kbit.ptq.job import Job
from kbit.ptq.sensitivity import Sensitivity, measure
from kbit.ptq.tuning import tune_scales
from kbit.tree import experts, layers


class Distiller:
    """Make it while the model is float."""

    def __init__(
        self, model: nn.Module, sharers: Mapping[str, Sequence[str]], data: list[Any], job: Job
    ) -> None:
        self._model, self._job = model, job
        self._names = [
            name
            for name, tied in sharers.items()
            if len(tied) == 1
            and not experts.is_stack(model, name)
            and layers.is_linear(model.get_submodule(name))
        ]
        self.data, self._held_out = hold_out(data)
        given = model, self._names, self.data, self._held_out, job
        fields = job.remember("sensitivity", lambda: _if_it_fits(measure, *given))
        self.sensitivity = Sensitivity(*fields or ())

    def tune_scales(self) -> tuple[float, float] | None:
        if not (targets := self.sensitivity.targets):
            return None
        given = self._model, self._names, self.data, self._held_out, targets, self._job
        return _if_it_fits(tune_scales, *given)  # type: ignore[no-any-return]


def _if_it_fits(work: Callable[..., Any], *args: Any) -> Any:
    try:
        return work(*args)
    except torch.OutOfMemoryError:
        message = "a backward pass of the whole model does not fit, so distill goes by blocks alone"
        warnings.warn(message, stacklevel=2)
        return None
