"""The processes that train one model together, and so must agree on its activations' scales."""

from typing import Any

import torch.distributed as dist
from torch import Tensor


class Ranks:
    """A process group. A copy of the model shares it, and a pickle leaves it out."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def total(self, values: Tensor) -> Tensor:
        """The sum over the ranks, in place."""
        dist.all_reduce(values, group=self._group)
        return values

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def check_alone() -> None:
    """Only the user knows which ranks share a model, and a wrong guess would hang them."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise RuntimeError(
            "each process would fit the activations' scales to its own batches; "
            "call kbit.qat.synchronize(model) first"
        )
