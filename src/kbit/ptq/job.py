"""`Job`: where a quantization runs, how it shows progress, and what it keeps for a restart."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kbit.tree.running import Release


class Job(NamedTuple):
    device: torch.device | None = None
    """None for where the weights are."""
    track: Callable[[Sequence[Any], str], Iterable[Any]] = lambda steps, _: steps
    """Goes through the steps of a long phase, which has this name."""
    remember: Callable[[str, Callable[[], Any]], Any] = lambda _, work: work()
    """Does a piece of work, or recalls it by its name. A result is tensors in plain containers."""
    release: Release | None = None
    tokenizer: Callable[[], Any] = lambda: None
    """Gives the one that came with the model, if there is any."""

    def placed(self, weight: Tensor) -> "Job":
        return self._replace(device=self.device or weight.device)

    @property
    def where(self) -> torch.device:
        return self.device or torch.device("cpu")
