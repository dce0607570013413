"""A decoder block as steps. Architectures differ only in its parts, and in its `Traits`."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kbit.fused.weights import MixtureWeights, Weights
from kbit.kernels.steps import (
    Adapt,
    AddNorm,
    Attend,
    Combine,
    Experts,
    Gate,
    Norm,
    RoundToFp8,
    Route,
    Routing,
    Slots,
    Step,
)

Projection = Callable[[Tensor, Sequence[Any], Sequence[Tensor]], Iterator[Step]]
"""Gives the steps for an input, the layers that take it, and their outputs."""


class NormKind(NamedTuple):
    eps_name: str
    offset: float

    def of(self, norm: Any) -> Norm:
        return Norm(norm._parameters["weight"], getattr(norm, self.eps_name), self.offset)


class Gating(NamedTuple):
    """The activation of experts, in the terms of `Gate`."""

    curve: tuple[float, float]
    limit: float = math.inf
    shift: float = 0.0
    interleaved: bool = False

    def step(self, both: Tensor, out: Tensor) -> Gate:
        gate, up = (both[:, ::2], both[:, 1::2]) if self.interleaved else both.chunk(2, 1)
        return Gate(gate, up, self.curve, out, self.limit, self.shift)


class Traits(NamedTuple):
    """What a block computes, beyond its weights."""

    norms: tuple[NormKind | None, ...]
    curve: tuple[float, float] | None
    """Of its MLP or its shared expert."""
    mixture: tuple[Routing, Gating] | None
    widths: tuple[tuple[int, ...], ...]
    """Of the outputs of each of `Block.linears`."""
    head_size: int
    query_width: int
    scale: float
    residual_factor: float
    rotary: int | None = None
    """Which of the decoder's rotary embeddings it takes."""
    repeats_rotary: bool = False
    """Whether that gives each angle once, and not for both halves of a head."""
    softcap: float = 0.0
    window: int | None = None

    def norms_of(self, modules: Sequence[Any]) -> list[Any]:
        return [kind and kind.of(norm) for kind, norm in zip(self.norms, modules, strict=True)]


class BlockWeights(NamedTuple):
    traits: Traits
    norms: Sequence[Any]
    linears: Sequence[Sequence[Any]]
    sinks: Tensor | None
    mixture: MixtureWeights | None


class Buffers:
    """Matrices with `repeat` rows for each token. A name and a size give the same one each time."""

    def __init__(self, like: Tensor) -> None:
        self._like, self._made = like, dict[object, Tensor]()

    def __call__(
        self, name: str, width: int, repeat: int = 1, dtype: torch.dtype | None = None
    ) -> Tensor:
        if (key := (name, width, repeat)) not in self._made:
            self._made[key] = self._like.new_zeros(len(self._like) * repeat, width, dtype=dtype)
        return self._made[key]


class Workspace(NamedTuple):
    """What all blocks share."""

    hidden: Tensor
    buffer: Buffers
    rotaries: Sequence[Tensor]
    slots: Slots
    project: Projection
    in_int8: bool = False


def block_steps(
    space: Workspace, index: int, block: BlockWeights, following: Norm
) -> Iterator[Step]:
    """From the block's normed input, in the buffer "normed", to the `following` one's."""
    normed, factor = space.buffer("normed", space.hidden.shape[1]), block.traits.residual_factor
    _, after_attention, before_mlp, after_mlp, *_ = block.norms
    outs = [
        [space.buffer(f"{group}.{place}", width) for place, width in enumerate(widths)]
        for group, widths in enumerate(block.traits.widths)
    ]
    yield from _attention(space, index, block, normed, outs[0], outs[1])
    yield AddNorm(space.hidden, before_mlp, normed, outs[1][0], after_attention, factor)

    fed = None
    if block.traits.curve:
        yield from space.project(normed, block.linears[2], outs[2])
        gate, up = outs[2] if len(outs[2]) == 2 else outs[2][0].chunk(2, 1)
        gated, (fed,) = space.buffer("gated", gate.shape[1]), outs[3]
        yield Gate(gate, up, block.traits.curve, gated)
        yield from space.project(gated, block.linears[3], [fed])
    if block.mixture:
        if outs[4]:
            yield from space.project(normed, block.linears[4], outs[4])
        shared, fed = (fed, next(iter(outs[4]), None)), space.buffer("combined", normed.shape[1])
        yield from _mixture(space, block, normed, shared, fed)
    yield AddNorm(space.hidden, following, normed, fed, after_mlp, factor)


def _attention(
    space: Workspace, index: int, block: BlockWeights, x: Tensor, qkv: list[Tensor], outs: Any
) -> Iterator[Step]:
    traits, head_norms = block.traits, [*block.norms[4:]]
    yield from space.project(x, block.linears[0], tuple(qkv))
    if len(qkv) == 1:
        kv_width = (qkv[0].shape[1] - traits.query_width) // 2
        qkv = [*qkv[0].split_with_sizes([traits.query_width, kv_width, kv_width], 1)]
    for place, norm in enumerate(head_norms):
        if norm and len(norm.weight) != traits.head_size:  # it spans all heads
            out = space.buffer(f"normed.{place}", len(norm.weight))
            yield AddNorm(qkv[place], norm, out)
            qkv[place], head_norms[place] = out, None
    mixed, (q, k, v), (q_norm, k_norm) = space.buffer("mixed", traits.query_width), qkv, head_norms
    rotary = None if traits.rotary is None else space.rotaries[traits.rotary]
    settings = traits.head_size, traits.scale, traits.softcap
    yield Attend(q, k, v, q_norm, k_norm, rotary, *settings, space.slots, index, mixed, block.sinks)
    yield from space.project(mixed, block.linears[1], outs)


def _mixture(
    space: Workspace, block: BlockWeights, x: Tensor, shared: tuple[Any, Any], out: Tensor
) -> Iterator[Step]:
    assert block.traits.mixture is not None
    assert block.mixture is not None
    (routing, gating), (router, bias, correction, first, second) = (
        block.traits.mixture,
        block.mixture,
    )
    top_k, count = routing.top_k, len(router)
    ids = space.buffer("ids", top_k, dtype=torch.int64)
    weights = space.buffer("weights", top_k, dtype=torch.float32)

    def multiply(x: Tensor, stack: Weights, out: Tensor) -> Iterator[Step]:
        given = space.buffer("rounded", x.shape[1], len(x) // len(ids)) if stack.in_fp8 else x
        yield from [RoundToFp8(x, given)] * stack.in_fp8
        yield Experts(given, ids.view(-1), stack.matrix, count, out, space.in_int8)
        yield from (Adapt(x, *adapter, out, ids.view(-1)) for adapter in stack.adapters)

    inner = second.matrix.shape[-1]
    both, gated = space.buffer("both", 2 * inner, top_k), space.buffer("active", inner, top_k)
    results = space.buffer("results", x.shape[1], top_k)
    yield Route(x, router, bias, correction, routing, ids, weights)
    yield from multiply(x, first, both)
    yield gating.step(both, gated)
    yield from multiply(gated, second, results)
    yield Combine(results, weights, *shared, out)
