"""Step on the shards of `DTensor` parameters.

A rank keeps plain state for its own shard, in blocks that start where the shard does.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from kbit._torch import is_sharded, local
from kbit.distributed import dtensor
from kbit.optim.state.checking import Checker, Members, Roster
from kbit.optim.state.storage import Policy


def rosters(checker: Checker, members: Members, policy: Policy) -> Iterator[Roster]:
    """They are the same on all ranks, empty shards included, since a launch may communicate."""
    alike: dict[Any, list[int]] = defaultdict(list)
    for index, param in enumerate(members.params):
        whole: dtensor.Sharded = param
        key = None
        if is_sharded(param):
            key = whole.device_mesh, whole.placements, param.numel() >= policy.coded_from
        alike[key].append(index)
    for key, indices in alike.items():
        some, own = Members._make([column[i] for i in indices] for column in members), policy
        if wholes := some.params if key else ():
            dtensor.splits(wholes[0])  # which refuses other placements
            grads = [*map(_gradient_shard, wholes, some.grads)]
            some = some._replace(params=[*map(local, wholes)], grads=grads)
            own = policy._replace(coded_from=0 if key[-1] else math.inf)
        roster = checker.recall(some, own) or checker.roster(some, own)
        yield roster._replace(work=roster.work._replace(wholes=wholes))


def _gradient_shard(param: dtensor.Sharded, grad: dtensor.Sharded) -> Tensor:
    if not is_sharded(grad) or grad.device_mesh != param.device_mesh:
        raise TypeError("a parameter is a DTensor, but its gradient is none on the same mesh")
    if grad.placements != param.placements:  # such as a partial sum, in tensor parallelism
        grad = grad.redistribute(placements=param.placements)
    return local(grad)
