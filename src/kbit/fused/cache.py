"""Lend the tensors of transformers' `DynamicCache` to a stack, with room to grow in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kbit._extras import require
from kbit.kernels.steps import NO_WINDOW, Slots


def is_plain(cache: Any) -> bool:
    kinds = require("transformers.cache_utils")
    if type(cache) is not kinds.DynamicCache or cache.offloading:
        return False
    known = kinds.DynamicLayer, kinds.DynamicSlidingWindowLayer
    return all(type(each) in known and not getattr(each, "record_past", 0) for each in cache.layers)


def lend(
    cache: Any, mask: Tensor | None, windows: Sequence[int | None], room: int, slots: Slots
) -> None:
    """Layers move one at a time, so the cache is never there twice, and is whole after an error."""
    length = int(cache.get_seq_length())
    slots.clear()
    for layer, window in zip(cache.layers, windows, strict=True):
        rows, heads, held, size = layer.keys.shape
        keys, values = (layer.keys.new_empty(rows, heads, held + room, size) for _ in range(2))
        layer.keys = keys[:, :, :held].copy_(layer.keys)
        layer.values = values[:, :, :held].copy_(layer.values)
        # The model's mask may end before its cache does, or the other way round.
        reach = min(window or NO_WINDOW, getattr(layer, "sliding_window", NO_WINDOW))
        slots.layers.append((keys, values, length - held, reach))
    slots.length = length
    slots.mask = torch.ones(rows, length + room, dtype=torch.bool, device=keys.device)
    if mask is not None:
        slots.mask[:, : min(mask.shape[1], length)] = mask[:, :length]
    slots.publish()


def give_back(cache: Any, slots: Slots, length: int) -> None:
    """With its first `length` tokens, as transformers itself would have left it."""
    for layer, (keys, values, first, _) in zip(cache.layers, slots.layers, strict=False):
        begin = max(length + 1 - getattr(layer, "sliding_window", NO_WINDOW), first)
        held = slice(begin - first, length - first)
        layer.keys, layer.values = keys[:, :, held], values[:, :, held]
        if layer.is_sliding:
            layer.cumulative_length = length
    slots.clear()
