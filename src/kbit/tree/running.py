"""Run a model on batches, in evaluation mode or as a copy on another device."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kbit._torch import tree_map_only
from kbit.nn.lazy_weight import LazyWeight, decoded


def call(model: nn.Module, batch: Any) -> Any:
    """A batch is an input, a mapping of keyword arguments, or a sequence with the input first."""
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(batch[0] if isinstance(batch, tuple | list) else batch)


def listed(batches: Iterable[Any]) -> Iterable[Any]:
    if isinstance(batches, str | bytes):
        raise TypeError("expected batches of the model's inputs, not text; tokenize it first")
    return [batches] if isinstance(batches, Tensor | Mapping) else batches


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No gradients, and evaluation mode. Afterwards, whatever has a module's name has its mode."""
    modes = {name: module.training for name, module in model.named_modules()}
    for module in model.modules():
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for name, module in model.named_modules():
            module.training = modes.get(name, modes[""])


def moved(value: Any, device: torch.device | None, dtype: torch.dtype | None) -> Any:
    """All tensors within `value` on `device`, and the floating-point ones in `dtype`."""
    value = dict(value) if isinstance(value, Mapping) else value
    return tree_map_only(
        Tensor, lambda t: t.to(device, dtype if t.is_floating_point() else None), value
    )


def working_dtype(device: torch.device) -> torch.dtype | None:
    """16-bit matmuls are several times slower on most CPUs."""
    return torch.float32 if device.type == "cpu" else None


def working_copy(module: nn.Module, device: torch.device) -> Any:
    """In evaluation mode and frozen. It shares the weights that need no move or cast."""
    memo: dict[int, Any] = {}
    for tensor in *module.parameters(), *module.buffers():
        value = moved(decoded(tensor).detach(), device, working_dtype(device))
        if type(tensor) in (Tensor, nn.Parameter, LazyWeight):
            memo[id(tensor)] = value if type(tensor) is Tensor else nn.Parameter(value, False)
    return copy.deepcopy(module, memo).eval()


@contextlib.contextmanager
def temporarily(holder: object, **attributes: Any) -> Iterator[None]:
    own = vars(holder)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
