"""Quantize or run a checkpoint on disk, without ever holding its float weights in memory."""

import operator
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kbit.checkpoint import gguf
from kbit.checkpoint.pages import MappedFiles, trim_heap
from kbit.checkpoint.pretrained import load_pretrained
from kbit.checkpoint.reader import read_checkpoint
from kbit.model.quantization import Progress, follow_recipe
from kbit.nn.base import PackedLayer
from kbit.nn.lazy_weight import LazyWeight, Shortcuts, decoded
from kbit.ptq.recipe import Recipe
from kbit.ptq.report import Report
from kbit.tree import experts, layers

_STREAMED_FROM, _VALUES_AT_ONCE = 2**18, 2**22


def quantize_and_release(
    model: Any, recipe: Recipe, data: Iterable[Any] | None, device: torch.device, progress: Progress
) -> Report:
    """`quantize` for a model from `open_float_model`, whose float weights nobody else holds."""
    weights = {name: m.weight for name, m in model.named_modules() if layers.is_replaceable(m)}
    weights |= experts.all_stacks(model)
    mapped = MappedFiles()

    def release(name: str, done: int, total: int) -> None:
        if isinstance(operator.attrgetter(name)(model), PackedLayer):
            _release(mapped, weights.pop(name))
        trim_heap()
        progress(name, done, total)

    return follow_recipe(model, recipe, data, device, release)


def _release(mapped: MappedFiles, weight: Tensor) -> None:
    for each in weight._sources if isinstance(weight, LazyWeight) else [weight]:
        mapped.release(each)


def open_mapped(folder: Path) -> Any:
    """The model on the CPU and in its own dtype. Its float weights are read as they are used."""
    if gguf.is_gguf(folder):
        return gguf.load(folder, None, torch.device("cpu"))
    return load_pretrained(folder, read_checkpoint(folder), None, lazy=True)


def open_resident(folder: Path, device: torch.device, dtype: torch.dtype | None, most: int) -> Any:
    """At full speed; or None if more than `most` bytes would have to be put together in RAM."""
    model = open_mapped(folder)
    lazy = {n: each for n, each in experts.all_stacks(model).items() if type(each) is LazyWeight}
    if device.type == "cpu" and sum(each.nbytes for each in lazy.values()) > most:
        return None
    for name, stack in lazy.items():
        setattr(*experts.holder_of(model, name), nn.Parameter(decoded(stack).to(device, dtype)))
    return model.to(device, dtype)


def open_streamed(folder: Path, device: torch.device, dtype: torch.dtype | None) -> Any:
    """For inference. Each large float weight stays on disk, and is fetched anew for each use."""
    model = open_mapped(folder)
    mapped, large = MappedFiles(), {}
    for module in model.modules():
        for name in ["weight"] if layers.is_replaceable(module) else experts.stacks_of(module):
            if type(weight := module._parameters[name]) is LazyWeight:
                large[module, name], module._parameters[name] = weight, None
            elif weight.numel() >= _STREAMED_FROM:
                large[module, name], module._parameters[name] = weight.detach(), None
    model.to(device, dtype)
    for (module, name), weight in large.items():
        module._parameters[name] = _streamed(weight, mapped, device, dtype or weight.dtype)
    return model


def _streamed(stored: Tensor, mapped: MappedFiles, device: torch.device, dtype: torch.dtype) -> Any:
    def fetch(rows: Tensor) -> Tensor:
        values = decoded(rows).to(device, dtype, copy=type(rows) is not LazyWeight)
        _release(mapped, rows)
        return values

    def multiply(x: Tensor, bias: Tensor | None) -> Tensor:
        y = x.new_empty(*x.shape[:-1], len(stored))
        step = max(_VALUES_AT_ONCE // stored.shape[1], 1)
        for start in range(0, len(stored), step):
            own = slice(start, start + step)
            y[..., own] = nn.functional.linear(x, fetch(stored[own]))
        return y if bias is None else y.add_(bias)

    def look_up(ids: Tensor) -> Tensor:
        rows = stored[ids.cpu()].to(device, dtype)
        mapped.release(stored)
        return rows

    like = torch.empty(stored.shape, dtype=dtype, device="meta")
    shortcuts = Shortcuts(multiply, look_up) if stored.dim() == 2 else None
    return LazyWeight(lambda: fetch(stored), like, device, shortcuts)
