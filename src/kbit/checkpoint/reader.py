"""The one reader: a checkpoint's entries as float tensors and checked packed weights."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kbit.checkpoint import files, foreign
from kbit.checkpoint.files import CONFIG
from kbit.formats import QuantizedTensor
from kbit.formats.activations import DEFAULT_THRESHOLD, Activations
from kbit.formats.grid import Grid
from kbit.formats.tensor import FLOAT_TYPES
from kbit.layouts import quantized_keys, read_tensor, state_keys
from kbit.layouts.header import DTYPES_BY_NAME, FOLDER_VERSION, check_version
from kbit.layouts.native import read_input_grid
from kbit.layouts.untrusted import CheckpointError

THRESHOLD = ".outlier_threshold"  # ends the key of an int8 layer's, if there is no configuration
SOURCE_DTYPE = "kbit_source_dtype"  # in a description: see `Checkpoint.dtype`
_FOREIGN_CODES = ".qweight", ".weight_packed"
_KNOWN = f"kbit reads its own, bitsandbytes, {', '.join(foreign.READERS)}"


class PackedWeight(NamedTuple):
    tensor: QuantizedTensor
    grid: Grid | None = None
    threshold: float | None = None
    is_private: bool = False
    """Whether it was made in memory, and so does not depend on a file."""

    @property
    def activations(self) -> Activations:
        threshold = DEFAULT_THRESHOLD if self.threshold is None else self.threshold
        return Activations(self.grid, threshold=threshold)


class Checkpoint(NamedTuple):
    """Unless they are private, its tensors are the entries: those of a file are mapped, unread."""

    dense: dict[str, Tensor]
    packed: dict[str, PackedWeight]
    dtype: torch.dtype | None = None
    """If it has another checkpoint's tensors as they were: the dtype in which that one loads."""


def read_checkpoint(location: Path, sizes_only: bool = False) -> Checkpoint:
    """Of a file or a folder. With `sizes_only`, what had to be repacked is on the meta device."""
    config = files.read_json(location / CONFIG) if (location / CONFIG).is_file() else {}
    description, entries = description_in(config), files.read_tensors(location)
    description = foreign.with_gptq_settings(description, location, entries)
    if isinstance(description, dict) and str(description.get("quant_method")) in foreign.READERS:
        packed = {
            key: PackedWeight(weight.to("meta") if sizes_only else weight, is_private=True)
            for key, weight in foreign.take_weights(entries, description)
        }
        return Checkpoint(entries, packed, _source_dtype(description))
    if config.get("quantization") and any(e.dtype == torch.uint32 for e in entries.values()):
        raise CheckpointError(f"this checkpoint is quantized for MLX; {_KNOWN}")
    _check_method(description, entries)
    return parse(widened(entries), description)._replace(dtype=_source_dtype(description))


def _source_dtype(description: Any) -> torch.dtype | None:
    return DTYPES_BY_NAME.get(str((description or {}).get(SOURCE_DTYPE)))


def zero_biases(checkpoint: Checkpoint) -> list[str]:
    """Their keys. AutoGPTQ gave one to each quantized layer, also if the model has none."""
    is_foreign = any(weight.is_private for weight in checkpoint.packed.values())
    biases = {k: v for k, v in checkpoint.dense.items() if is_foreign and k.endswith(".bias")}
    return [key for key, bias in biases.items() if bias.dtype in FLOAT_TYPES and not bias.any()]


def description_in(config: dict[str, Any]) -> Any:
    """A composite model may have it in its language model's settings."""
    text = config.get("text_config")
    inner = text.get("quantization_config") if isinstance(text, dict) else None
    return config.get("quantization_config", inner)


def _check_method(description: Any, entries: Mapping[str, Tensor]) -> None:
    """Another library's codes would pass for ordinary tensors."""
    if description is None:
        if key := next((key for key in entries if key.endswith(_FOREIGN_CODES)), None):
            raise CheckpointError(
                f"{key} holds another library's codes, which cannot be read without "
                f"the quantization_config of a folder's {CONFIG}"
            )
    elif not isinstance(description, dict):
        raise CheckpointError(f"quantization_config in {CONFIG} is not a JSON object")
    elif (method := description.get("quant_method")) == "kbit":
        check_version(description.get("version"), FOLDER_VERSION)
    elif not (description.get("load_in_4bit") or description.get("load_in_8bit")):
        raise CheckpointError(f"this checkpoint is quantized as {method}; {_KNOWN}")


def widened(entries: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Some tools cast a whole file to 16 bits. Its scales are then coarser, but still usable."""
    narrow = {
        key: value.float()
        for key, value in entries.items()
        if key.endswith(("weight.absmax", "weight.nested_absmax"))
        and value.dtype in (torch.float16, torch.bfloat16)
    }
    if narrow:
        warnings.warn(f"{min(narrow)} and other scales were cast to 16 bits", stacklevel=2)
    return {**entries, **narrow}


def parse(entries: Mapping[str, Tensor], description: object = None) -> Checkpoint:
    """`description` is the model's `quantization_config`."""
    keys, entries = quantized_keys(entries), dict(entries)
    for key in keys:  # a stack of experts has its codes under the name of its parameter
        if key not in entries and key.removesuffix(".weight") in entries:
            entries[key] = entries.pop(key.removesuffix(".weight"))
    dense, packed, shared = dict(entries), {}, None
    if isinstance(description, dict) and "llm_int8_threshold" in description:
        shared = checked_threshold(description["llm_int8_threshold"])
    for key in keys:
        threshold = shared
        if (own := dense.pop(key + THRESHOLD, None)) is not None:
            threshold = checked_threshold(own.item() if own.numel() == 1 else None)
        tensor, grid = read_tensor(entries, key), read_input_grid(entries, key)
        packed[key] = PackedWeight(tensor, grid, threshold)
        for name in key, *state_keys(entries, key):
            del dense[name]
    return Checkpoint(dense, packed)


def checked_threshold(value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value < 2**127:
        raise CheckpointError(f"the checkpoint's outlier threshold is {value!r}")
    return float(value)
