"""What a checkpoint holds, from its files alone."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from kbit.checkpoint import gguf
from kbit.checkpoint.reader import read_checkpoint
from kbit.layouts.gguf import FLOATS
from kbit.layouts.header import dtype_name
from kbit.tree.memory import memory_key


class Item(NamedTuple):
    name: str
    format: str
    shape: tuple[int, ...]
    values: int
    nbytes: int
    quantized: bool


def inventory(path: Path) -> list[Item]:
    """Each weight with its scales, and each other tensor. One with several names counts once."""
    items = _gguf_items(path) if gguf.is_gguf(path) else _items(path)
    return sorted(items, key=lambda item: _naturally(item.name))


def _gguf_items(path: Path) -> list[Item]:
    """Under the file's own names, so also of architectures and types that kbit does not open."""
    items = []
    for name, kind, shape, *_, nbytes in gguf.open_gguf(path).tensors.values():
        format = dtype_name(FLOATS[kind]) if kind in FLOATS else kind
        sizes = shape, math.prod(shape), nbytes
        items.append(Item(name.removesuffix(".weight"), format, *sizes, kind not in FLOATS))
    return items


def _items(path: Path) -> list[Item]:
    dense, packed, _ = read_checkpoint(path, sizes_only=True)
    tensors: dict[str, Any] = {key: weight.tensor for key, weight in packed.items()} | dense
    items: dict[object, Item] = {}
    for key, tensor in tensors.items():
        format = str(getattr(tensor, "format", dtype_name(tensor.dtype)))
        sizes = tuple(tensor.shape), tensor.numel(), tensor.nbytes
        item = Item(key.removesuffix(".weight"), format, *sizes, key in packed)
        items.setdefault(memory_key(getattr(tensor, "codes", tensor)), item)
    return [*items.values()]


def _naturally(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in name.split(".")]
