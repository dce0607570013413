"""Choose each token's experts, and sum their results."""

import triton
import triton.language as tl

from kbit.formats.blocks import ceil_div
from kbit.kernels.steps import Combine, Route
from kbit.kernels.triton.adapters import narrow_product
from kbit.kernels.triton.launcher import launch, tile_for
from kbit.kernels.triton.overlap import await_previous_kernel, overlap_options

MOST_ROWS = 128  # each reads the router's weight anew
_COMBINED_AT_ONCE = 512


@triton.jit
def _in_best_groups(
    choices: tl.tensor, SIZE: tl.constexpr, KEPT: tl.constexpr, TILE_G: tl.constexpr
) -> tl.tensor:
    i, g = tl.arange(0, choices.shape[0])[None, :], tl.arange(0, TILE_G)
    is_member = i // SIZE == g[:, None]
    own = tl.where(is_member, choices[None, :], -float("inf"))
    others = tl.where(i == tl.argmax(own, 1)[:, None], -float("inf"), own)
    merits = tl.max(own, 1) + tl.max(others, 1)
    ties = (merits[None, :] == merits[:, None]) & (g[None, :] < g[:, None])
    ranks = tl.sum(((merits[None, :] > merits[:, None]) | ties).to(tl.int32), 1)
    return tl.max(tl.where(ranks[:, None] < KEPT, own, -float("inf")), 0)


@triton.jit
def route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    correction: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    factor: tl.tensor,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    BY_SIGMOID: tl.constexpr,
    NORMALIZED: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    TILE: tl.constexpr,
    TILE_G: tl.constexpr,
    TILE_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    row, i, k = tl.program_id(0), tl.arange(0, TILE), tl.arange(0, TILE_K)
    scores = tl.load(logits + row * COUNT + i, i < COUNT, other=-float("inf"))
    if bias is not None:
        scores += tl.load(bias + i, i < COUNT, other=0).to(tl.float32)
    if BY_SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    choices = tl.where(i < COUNT, scores, -float("inf"))
    if correction is not None:
        choices += tl.load(correction + i, i < COUNT, other=0)
    if KEPT < GROUPS:
        choices = _in_best_groups(choices, COUNT // GROUPS, KEPT, TILE_G)
    chosen, weights = tl.zeros((TILE_K,), tl.int32), tl.zeros((TILE_K,), tl.float32)
    for place in tl.static_range(TOP_K):
        best = tl.argmax(choices, 0)
        chosen = tl.where(k == place, best, chosen)
        weights = tl.where(k == place, tl.sum(tl.where(i == best, scores, 0)), weights)
        choices = tl.where(i == best, -float("inf"), choices)
    if NORMALIZED:
        weights /= tl.sum(weights) + 1e-20
    tl.store(ids + row * TOP_K + k, chosen, k < TOP_K)
    tl.store(out + row * TOP_K + k, weights * factor, k < TOP_K)


def route(step: Route) -> None:
    how, count = step.how, len(step.weight)
    launch(
        route_kernel,
        (len(step.x),),
        [narrow_product(step.x, step.weight), step.bias, step.correction, step.ids, step.out],
        float(how.factor),
        COUNT=count,
        TOP_K=how.top_k,
        BY_SIGMOID=how.by_sigmoid,
        NORMALIZED=how.normalized,
        GROUPS=how.groups,
        KEPT=how.kept_groups,
        TILE=tile_for(count),
        TILE_G=tile_for(how.groups),
        TILE_K=tile_for(how.top_k),
        num_warps=1,
        **overlap_options(step.x.device),
    )


@triton.jit
def combine_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    if shared is not None:
        total = tl.load(shared + row * WIDTH + i, i < WIDTH).to(tl.float32)
    if shared_gate is not None:
        total *= tl.sigmoid(tl.load(shared_gate + row).to(tl.float32))
    for k in tl.static_range(TOP_K):
        own = tl.load(x + (row * TOP_K + k) * WIDTH + i, i < WIDTH).to(tl.float32)
        total += own * tl.load(weights + row * TOP_K + k)
    tl.store(out + row * WIDTH + i, total.to(out.dtype.element_ty), i < WIDTH)


def combine(step: Combine) -> None:
    rows, width = step.out.shape
    launch(
        combine_kernel,
        (rows, ceil_div(width, _COMBINED_AT_ONCE)),
        [step.x, step.weights, step.shared, step.shared_gate, step.out],
        WIDTH=width,
        TOP_K=step.weights.shape[1],
        TILE=_COMBINED_AT_ONCE,
        **overlap_options(step.x.device),
    )
