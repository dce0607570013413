"""Step on the shards of `DTensor` parameters.

A rank keeps plain state for its own shard, in blocks that start where the shard does.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from kbit.formats import shards
from kbit.optim.checking import Checker, Roster
from kbit.optim.storage import Entry, Policy


def rosters(
    checker: Checker,
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    positions: Sequence[int],
    entries: Sequence[Entry],
    policy: Policy,
) -> Iterator[Roster]:
    """They are the same on all ranks, empty shards included, since a launch may communicate."""
    alike: dict[Any, list[int]] = defaultdict(list)
    for index, param in enumerate(params):
        whole: shards.Sharded = param
        key = None
        if shards.is_sharded(param):
            key = whole.device_mesh, whole.placements, param.numel() >= policy.coded_from
        alike[key].append(index)
    for key, indices in alike.items():
        columns: list[Any] = [
            [column[i] for i in indices] for column in (params, grads, positions, entries)
        ]
        wholes: Sequence[Tensor] = ()
        own = policy
        if key:
            wholes = columns[0]
            shards.splits(wholes[0])  # which refuses other placements
            columns[:2] = [*map(shards.local, wholes)], [*map(_gradient_shard, wholes, columns[1])]
            own = policy._replace(coded_from=0 if key[-1] else math.inf)
        columns.append(own)
        roster = checker.recall(*columns) or checker.roster(*columns)
        yield roster._replace(work=roster.work._replace(wholes=wholes))


def _gradient_shard(param: shards.Sharded, grad: shards.Sharded) -> Tensor:
    if not shards.is_sharded(grad) or grad.device_mesh != param.device_mesh:
        raise TypeError("a parameter is a DTensor, but its gradient is none on the same mesh")
    if grad.placements != param.placements:  # such as a partial sum, in tensor parallelism
        grad = grad.redistribute(placements=param.placements)
    return shards.local(grad)
