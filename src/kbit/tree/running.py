"""Run a model on batches, in evaluation mode or as a copy on another device."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kbit._torch import tree_map_only
from kbit.nn.lazy_weight import LazyWeight, Shortcuts, decoded
from kbit.nn.stored import StoredWeightLayer
from kbit.tree import experts, layers

Release = Callable[[Tensor], None]
"""Drops the pages of a weight that is mapped from a file, and that nobody has changed."""

_STREAMED_FROM, _VALUES_AT_ONCE = 2**18, 2**22


def call(model: nn.Module, batch: Any) -> Any:
    """A batch is an input, a mapping of keyword arguments, or a sequence with the input first."""
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(batch[0] if isinstance(batch, tuple | list) else batch)


def run_without_cache(model: Any, batch: Any) -> Any:
    if layers.is_pretrained(model) and getattr(model.config.get_text_config(), "use_cache", False):
        given = batch[0] if isinstance(batch, tuple | list) else batch
        given = given if isinstance(given, Mapping) else {model.main_input_name: given}
        batch = {**given, "use_cache": False}
    return call(model, batch)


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


def working_copy(
    module: nn.Module, device: torch.device, stand_ins: Mapping[int, Tensor] | None = None
) -> Any:
    """In evaluation mode and frozen. It shares the weights that need no move or cast.

    `stand_ins` go in the place of the tensors with these ids.
    """
    memo: dict[int, Any] = dict(stand_ins or {})
    for tensor in *module.parameters(), *module.buffers():
        if id(tensor) not in memo and type(tensor) in (Tensor, nn.Parameter, LazyWeight):
            value = moved(decoded(tensor).detach(), device, working_dtype(device))
            memo[id(tensor)] = value if type(tensor) is Tensor else nn.Parameter(value, False)
    twin = copy.deepcopy(module, memo).eval()
    for layer in twin.modules():
        if isinstance(layer, StoredWeightLayer):
            layer._dtype = working_dtype(device) or layer._dtype
    return twin


def streamed_copy(
    module: nn.Module, device: torch.device, release: Release | None, in_pieces: bool = False
) -> Any:
    """A `working_copy` whose large weights stay where they are, and are fetched for each use.

    The backward pass fetches them again. `in_pieces` takes less memory, but is only for inference.
    """
    stand_ins = {}
    for layer in module.modules():
        for name in ["weight"] if layers.is_replaceable(layer) else experts.stacks_of(layer):
            weight: Any = layer._parameters[name]
            dtype, is_lazy = working_dtype(device) or weight.dtype, type(weight) is LazyWeight
            is_elsewhere = release or (weight.device, weight.dtype) != (device, dtype)
            if is_lazy or (is_elsewhere and weight.numel() >= _STREAMED_FROM):
                stored = weight if is_lazy else weight.detach()
                stand_ins[id(weight)] = _streamed(stored, device, dtype, release, in_pieces)
    return working_copy(module, device, stand_ins)


def _streamed(
    stored: Tensor,
    device: torch.device,
    dtype: torch.dtype,
    release: Release | None,
    in_pieces: bool,
) -> Tensor:
    def fetch(rows: Tensor) -> Tensor:
        values = decoded(rows).to(device, dtype, copy=type(rows) is not LazyWeight)
        if release:
            release(rows)
        return values

    def multiply(x: Tensor, bias: Tensor | None) -> Tensor:
        y = x.new_empty(*x.shape[:-1], len(stored))
        step = max(_VALUES_AT_ONCE // stored.shape[1], 1)
        for start in range(0, len(stored), step):
            own = slice(start, start + step)
            y[..., own] = nn.functional.linear(x, fetch(stored[own]))
        return y if bias is None else y.add_(bias)

    def look_up(ids: Tensor) -> Tensor:
        rows = stored[ids.to(stored.device)].to(device, dtype)
        if release:
            release(stored)
        return rows

    like = torch.empty_like(getattr(stored, "_like", stored), dtype=dtype, device="meta")
    shortcuts = Shortcuts(multiply, look_up) if in_pieces and stored.dim() == 2 else None
    return LazyWeight(lambda: fetch(stored), like, device, shortcuts)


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
