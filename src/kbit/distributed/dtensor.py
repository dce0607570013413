"""A `DTensor` as the plain shard that this process holds."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kbit._torch import is_sharded, local, make_dtensor
from kbit.formats.blocks import ceil_div

Sharded = Any
"""A `DTensor`."""


def splits(whole: Sharded) -> list[tuple[int, int]]:
    """Each axis of the mesh along which ranks hold different values, and the dimension it cuts."""
    from torch.distributed.tensor import Replicate, Shard

    if not {*map(type, whole.placements)} <= {Shard, Replicate}:
        raise TypeError(f"a DTensor is placed as {whole.placements}; only Shard and Replicate work")
    return [(axis, how.dim) for axis, how in enumerate(whole.placements) if type(how) is Shard]


def region(whole: Sharded) -> tuple[slice, ...]:
    """Where this rank's shard lies. Shards are those of `torch.chunk`, so the last may be empty."""
    spans, mesh = [range(size) for size in whole.shape], whole.device_mesh
    for axis, dim in splits(whole):
        size = ceil_div(len(spans[dim]), mesh.size(axis))
        spans[dim] = spans[dim][size * mesh.get_local_rank(axis) :][:size]
    return tuple(slice(span.start, span.stop) for span in spans)


def first_index(whole: Sharded) -> int:
    """Of this rank's shard, in the row-major order of the whole."""
    shape = whole.shape
    return sum(span.start * math.prod(shape[dim + 1 :]) for dim, span in enumerate(region(whole)))


def spread_like(whole: Sharded, shard: Tensor, shape: Sequence[int], stacked: int = 0) -> Sharded:
    """`shard` as this rank's part of `shape`, cut as `whole` is but `stacked` dimensions later."""
    from torch.distributed.tensor import Shard

    placements = [*whole.placements]
    for axis, dim in splits(whole):
        placements[axis] = Shard(dim + stacked)
    return make_dtensor(shard, whole.device_mesh, placements, shape)


def shard_of(saved: Tensor, whole: Sharded, stacked: int = 0) -> Tensor:
    """This rank's part of `saved`, which is either all there, or cut as by `spread_like`."""
    if not is_sharded(saved):
        spans = region(whole)[: max((dim + 1 for _, dim in splits(whole)), default=0)]
        return saved[(slice(None),) * stacked + spans]
    other: Sharded = saved
    cuts = [(axis, dim + stacked) for axis, dim in splits(whole)]
    if splits(other) != cuts or other.device_mesh.shape != whole.device_mesh.shape:
        found, wanted = (f"{t.placements} on {t.device_mesh.shape} ranks" for t in (other, whole))
        raise ValueError(f"is placed as {found}, but its parameter as {wanted}")
    return local(saved)


def gather(whole: Sharded, shard: Tensor) -> Tensor:
    """All ranks' `shard`, which has the shape of `whole`'s, put together on its device."""
    spread = spread_like(whole, shard.to(whole.device_mesh.device_type), whole.shape)
    gathered: Tensor = spread.full_tensor()
    return gathered.to(shard.device)


def combine(whole: Sharded, values: Tensor, how: Any) -> Tensor:
    """`values`, reduced by the `ReduceOp` over the ranks that hold different shards of `whole`."""
    mesh = whole.device_mesh
    result = values.to(mesh.device_type, copy=True)
    for axis, _ in splits(whole):
        torch.distributed.all_reduce(result, how, mesh.get_group(axis))
    return result.to(values.device)
