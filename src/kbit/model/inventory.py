"""What a checkpoint holds, from its files alone."""

import math
import os
from typing import NamedTuple

from kbit.formats.serialization import dtype_name, quantized_keys, read_tensor, state_keys
from kbit.model import files, hub


class Item(NamedTuple):
    name: str
    format: str
    shape: tuple[int, ...]
    values: int
    nbytes: int
    quantized: bool


def inventory(path: str | os.PathLike[str]) -> list[Item]:
    """Each weight with its scales, and each other tensor. One with several names counts once."""
    entries = files.read_tensors(hub.locate(path))
    packed = quantized_keys(entries)
    parts = {name for key in packed for name in state_keys(entries, key)}
    items: dict[int, Item] = {}
    for key in dict.fromkeys([*packed, *entries]):
        if key not in parts and not key.endswith(files.THRESHOLD):
            is_packed = bool(state_keys(entries, key))
            tensor = read_tensor(entries, key) if is_packed else entries[key]
            format = str(getattr(tensor, "format", dtype_name(tensor.dtype)))
            sizes = tuple(tensor.shape), math.prod(tensor.shape), tensor.nbytes
            item = Item(key.removesuffix(".weight"), format, *sizes, is_packed)
            items.setdefault(id(entries[key]), item)
    return sorted(items.values(), key=lambda item: _naturally(item.name))


def _naturally(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in name.split(".")]
