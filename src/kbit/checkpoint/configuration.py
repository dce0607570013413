"""Build a transformers model's outline from a `config.json` that nobody vouches for."""

import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kbit._extras import require
from kbit.checkpoint.files import CONFIG, read_json
from kbit.checkpoint.reader import Checkpoint
from kbit.layouts.untrusted import CheckpointError

_REDIRECTS = ("configuration_files", "transformers_weights")
# Any other may be fetched from the Hub and run.
_BUILT_IN = (None, "eager", "sdpa", "flex_attention", "batched_mm", "grouped_mm")
_IMPLEMENTATION = re.compile(r"_?(attn|experts)_implementation(_internal)?")
# These name a model, which transformers or timm would look up if it were a repository or a path.
_MODEL_NAMES, _ELSEWHERE = ("backbone", "architecture"), re.compile(r"[/\\:]")
# A configuration makes a list or a dict of this length before there is any model to check.
_COUNT, _MAX_COUNT = re.compile(r".*(layers?|labels|classes|depth)"), 2**16
# Beyond these margins, a misfit is found by loading, which can name the tensor.
_SPARE_TENSORS, _SPARE_VALUES, _SPARE_BUFFER_BYTES = 1024, 2**24, 2**30


def read_config(folder: Path) -> tuple[Any, Any]:
    """The model's class and configuration. Code that comes with a checkpoint is never run."""
    if not (folder / CONFIG).is_file():
        raise CheckpointError(f"{folder} has no {CONFIG}, so it is not a transformers model")
    return parse_config(read_json(folder / CONFIG), folder)


def parse_config(settings: dict[str, Any], location: Path) -> tuple[Any, Any]:
    """Likewise, for the settings of the checkpoint at `location`."""
    transformers = require("transformers")
    try:
        with tempfile.TemporaryDirectory() as alone:
            Path(alone, CONFIG).write_text(json.dumps(_defused(settings)), "utf-8")
            config = transformers.AutoConfig.from_pretrained(alone, trust_remote_code=False)
        config.name_or_path = str(location)
        named = getattr(transformers, (config.architectures or [""])[0], None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named, config
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        kinds = causal if type(config) in causal else transformers.MODEL_MAPPING
        return kinds[type(config)], config
    except Exception as error:  # each configuration class validates in its own way
        cause = " ".join(str(error).split())
        raise CheckpointError(f"{_origin(location)} cannot be used: {cause}") from None


def _origin(location: Path) -> Path:
    """A GGUF file has its settings within it."""
    return location if location.is_file() else location / CONFIG


def _defused(settings: Any) -> Any:
    """Without the settings that would have transformers read other files or fetch code."""
    if isinstance(settings, list):
        return [*map(_defused, settings)]
    if not isinstance(settings, dict):
        return settings
    for name, value in settings.items():
        if isinstance(value, int) and value > _MAX_COUNT and _COUNT.fullmatch(name):
            raise ValueError(f"{name} is {value}, and may be at most {_MAX_COUNT}")
        names_model = name in _MODEL_NAMES and not settings.get(f"{name}_config")
        if names_model and isinstance(value, str) and _ELSEWHERE.search(value):
            raise ValueError(f"{name} is {value!r}, whose settings are not in the checkpoint")
    return {
        name: _defused(value)
        for name, value in settings.items()
        if name not in _REDIRECTS and (value in _BUILT_IN or not _IMPLEMENTATION.fullmatch(name))
    }


class _Budget(TorchFunctionMode):
    """Stops a constructor that makes far more tensors than are stored, as for endless layers."""

    def __init__(self, stored: int) -> None:
        self._stored, self._made = stored, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._made += func in (torch.empty, torch.zeros, torch.ones)
        if self._made > 8 * self._stored + _SPARE_TENSORS:  # some are split, tied or temporary
            raise ValueError(f"it has far more tensors than the {self._stored} that are stored")
        return func(*args, **kwargs or {})


def outline(build: Callable[[], Any], checkpoint: Checkpoint, folder: Path) -> Any:
    """The model on the meta device, unless it is far larger than what is stored.

    transformers would allocate and fill all that a checkpoint lacks before it reported any of it.
    """
    stored: list[Any] = [
        *checkpoint.dense.values(),
        *(w.tensor for w in checkpoint.packed.values()),
    ]
    try:
        with _Budget(len(stored)), torch.device("meta"):
            model = build()
    except Exception as error:  # each architecture fails in its own way on a bad setting
        raise CheckpointError(f"{_origin(folder)} cannot be used: {error!r}") from None
    held = sum(tensor.numel() for tensor in set(stored))
    weights = sum(parameter.numel() for parameter in model.parameters())
    buffers = sum(buffer.nbytes for buffer in model.buffers())
    if weights > 2 * held + _SPARE_VALUES or buffers > 4 * held + _SPARE_BUFFER_BYTES:
        raise CheckpointError(
            f"{_origin(folder)} describes {weights:,} weights and {buffers:,} bytes of buffers, "
            f"but {held:,} values are stored"
        )
    return model
