"""The one reader: a checkpoint's entries as float tensors and checked packed weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from kbit.checkpoint import files
from kbit.checkpoint.files import CONFIG
from kbit.formats import QuantizedTensor
from kbit.formats.activations import DEFAULT_THRESHOLD, Activations
from kbit.formats.grid import Grid
from kbit.layouts import quantized_keys, read_tensor, state_keys
from kbit.layouts.native import read_input_grid
from kbit.layouts.untrusted import CheckpointError

THRESHOLD = ".outlier_threshold"  # ends the key of an int8 layer's, if there is no configuration


class PackedWeight(NamedTuple):
    tensor: QuantizedTensor
    grid: Grid | None = None
    threshold: float | None = None

    @property
    def activations(self) -> Activations:
        threshold = DEFAULT_THRESHOLD if self.threshold is None else self.threshold
        return Activations(self.grid, threshold=threshold)


class Checkpoint(NamedTuple):
    """Its tensors are the entries themselves, so those of a file are mapped and unread."""

    dense: dict[str, Tensor]
    packed: dict[str, PackedWeight]


def read_checkpoint(location: Path) -> Checkpoint:
    """Of a file or a folder."""
    config = files.read_json(location / CONFIG) if (location / CONFIG).is_file() else {}
    return parse(files.read_tensors(location), config.get("quantization_config"))


def parse(entries: Mapping[str, Tensor], description: object = None) -> Checkpoint:
    """`description` is the model's `quantization_config`."""
    dense, packed, shared = dict(entries), {}, None
    if isinstance(description, dict) and "llm_int8_threshold" in description:
        shared = checked_threshold(description["llm_int8_threshold"])
    for key in quantized_keys(entries):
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
