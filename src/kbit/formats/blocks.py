"""Flat values as the blocks that share a scale."""

from collections.abc import Iterator

import torch
from torch import Tensor

CHUNK = 2**20  # values at a time, to bound temporaries; every power-of-two block size divides it


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def as_blocks(values: Tensor, block_size: int) -> Tensor:
    padding = -len(values) % block_size
    return (torch.nn.functional.pad(values, (0, padding)) if padding else values).view(
        -1, block_size
    )


def chunks(count: int, block_size: int, size: int = 4 * CHUNK) -> Iterator[tuple[slice, slice]]:
    """Runs of about `size` values, in whole blocks that end on a byte: in values and in blocks."""
    step = ceil_div(size, 8 * block_size) * 8
    for first in range(0, ceil_div(count, block_size), step):
        yield slice(first * block_size, (first + step) * block_size), slice(first, first + step)
