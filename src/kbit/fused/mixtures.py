"""Find out how a mixture of experts routes and gates, by running the code of its surrogate."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from kbit.fused.blocks import Gating
from kbit.fused.structure import Block, Unfusable
from kbit.fused.surrogate import noise
from kbit.fused.weights import mixture_of
from kbit.kernels.reference.steps import run_step
from kbit.kernels.steps import Route, Routing
from kbit.tree import grouping
from kbit.tree.running import temporarily

_TOKENS = 64  # a few would not tell one way of choosing groups from another


class _Recorder(nn.Module):
    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        self.routing = ids, weights
        return torch.zeros_like(x)


def _setting(block: Block, *names: str) -> Any:
    """Classes keep these on the router or on the module around it."""
    found = (getattr(each, name, None) for each in (block.router, block.mlp) for name in names)
    return next(filter(None, found), None)


def routing_of(block: Block) -> Routing:
    weights, recorder = mixture_of(block, torch.float32), _Recorder()
    assert weights is not None
    count, width = weights.router.shape
    x = noise(1, _TOKENS, width) * torch.linspace(0.2, 2, _TOKENS)[:, None]
    with temporarily(block.mlp, _modules=block.mlp._modules | {"experts": recorder}):
        block.mlp(x[None].clone())
    top_k = recorder.routing[0].shape[1]
    want = torch.zeros(_TOKENS, count).scatter_add(1, *recorder.routing)
    groups = _setting(block, "num_group", "n_group") or 1, _setting(block, "topk_group") or 1
    is_even = (
        count % groups[0] == 0 and groups[0] < count and groups[1] * count >= groups[0] * top_k
    )
    factors = 1.0, float(_setting(block, "routed_scaling_factor") or 1)
    kinds = itertools.product((False, True), (True, False), factors, [(1, 1), *[groups] * is_even])
    for by_sigmoid, normalized, factor, own in kinds:
        how = Routing(top_k, by_sigmoid, normalized, factor, *own)
        ids, got = torch.empty(_TOKENS, top_k, dtype=torch.int64), torch.empty(_TOKENS, top_k)
        run_step(Route(x, *weights[:3], how, ids, got))
        if torch.allclose(torch.zeros_like(want).scatter(1, ids, got), want, 1e-4, 1e-6):
            return how
    raise Unfusable("its router is of another kind")


def gating_of(holder: Any, curves: list[tuple[float, float]]) -> Gating:
    """On values of all sizes, so that a clamp shows."""
    x = noise(2, 16, 64) * torch.logspace(-1, 3, 16)[:, None]
    want, got = grouping.activate(holder, x.clone()), torch.empty(16, 32)
    own = [(float(alpha), 0.0) for alpha in [getattr(holder, "alpha", None)] if alpha]
    limit = float(getattr(holder, "limit", None) or math.inf)
    for kind in itertools.product([*curves, *own], (math.inf, limit), (0.0, 1.0), (False, True)):
        run_step(Gating(*kind).step(x, got))
        # A tail of the activation near zero is known only to within the other factor's size.
        if ((got - want).abs() <= 1e-5 * (want.abs() + x.abs().amax(1, True))).all():
            return Gating(*kind)
    raise Unfusable("its experts have another activation")
