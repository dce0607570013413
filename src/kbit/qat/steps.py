"""Tell one training step from the next, however often a module runs in it."""

import torch
from torch import Tensor

from kbit._torch import disable_dynamo, in_backward, in_custom_function


def is_recomputing() -> bool:
    """Whether gradient checkpointing is repeating a call, which must then change no state."""
    return not torch.compiler.is_compiling() and in_backward()


class Step:
    """It lasts until a backward pass. What changes only between steps is safe to recompute."""

    def __init__(self) -> None:
        self._is_open = False

    def begins(self) -> bool:
        return not self._is_open and not is_recomputing()

    @disable_dynamo
    def watch(self, y: Tensor) -> None:
        if not is_recomputing():  # reentrant checkpointing makes its first pass without gradients
            self._is_open = y.requires_grad or in_custom_function()
        if y.requires_grad:
            y.register_hook(self._close)

    def _close(self, gradient: Tensor) -> None:
        self._is_open = False
