"""Quantize or run a checkpoint on disk, without ever holding its float weights in memory."""

import functools
import operator
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kbit.checkpoint import gguf
from kbit.checkpoint.pages import MappedFiles
from kbit.checkpoint.pretrained import load_pretrained, open_float_model
from kbit.checkpoint.reader import read_checkpoint
from kbit.layouts.gguf import FLOATS
from kbit.layouts.untrusted import CheckpointError
from kbit.model.quantization import Progress, follow_recipe
from kbit.nn.base import PackedLayer
from kbit.nn.lazy_weight import LazyWeight, decoded
from kbit.ptq.job import Job
from kbit.ptq.recipe import Recipe
from kbit.ptq.report import Report
from kbit.tree import experts, layers
from kbit.tree.heap import trim_heap
from kbit.tree.running import streamed_copy


def open_float(path: Path) -> Any:
    """That of a folder stays on disk, and that of a GGUF file is read."""
    if not gguf.is_gguf(path):
        return open_float_model(path)
    if any(each.type not in FLOATS for each in gguf.open_gguf(path).tensors.values()):
        raise CheckpointError(f"{path} is quantized already; start from the float model")
    return open_mapped(path)


def quantize_and_release(
    model: Any, recipe: Recipe, data: Iterable[Any] | None, job: Job, progress: Progress
) -> Report:
    """`quantize` for a model from `open_float`, whose float weights nobody else holds."""
    weights = {name: m.weight for name, m in model.named_modules() if layers.is_replaceable(m)}
    weights |= experts.all_stacks(model)
    job = releasing(job)

    def advance(name: str, done: int, total: int) -> None:
        is_packed = isinstance(operator.attrgetter(name)(model), PackedLayer)
        assert job.release
        job.release(weights.pop(name) if is_packed else weights[name])
        trim_heap()
        progress(name, done, total)

    return follow_recipe(model, recipe, data, job, advance)


def releasing(job: Job) -> Job:
    """For the models that are open now."""
    return job._replace(release=functools.partial(_release, MappedFiles()))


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


def open_streamed(folder: Path, device: torch.device) -> Any:
    """For inference. Each large float weight stays on disk, and is fetched anew for each use."""
    model = open_mapped(folder)
    return streamed_copy(model, device, releasing(Job()).release, in_pieces=True)
