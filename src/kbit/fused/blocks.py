"""A decoder block as steps. Architectures differ only in its parts, and in its `Traits`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from kbit.kernels.steps import AddNorm, Attend, Gate, Norm, Slots, Step

Projection = Callable[[Tensor, Sequence[Any], Sequence[Tensor]], Iterator[Step]]
"""Gives the steps for an input, the layers that take it, and their outputs."""


class NormKind(NamedTuple):
    eps_name: str
    offset: float

    def of(self, norm: Any) -> Norm:
        return Norm(norm._parameters["weight"], getattr(norm, self.eps_name), self.offset)


class Traits(NamedTuple):
    """What a block computes, beyond its weights."""

    norms: tuple[NormKind | None, ...]
    curve: tuple[float, float]
    widths: tuple[tuple[int, ...], ...]
    """Of the outputs of each of `Block.linears`."""
    head_size: int
    query_width: int
    scale: float
    residual_factor: float
    rotary: int | None = None
    """Which of the decoder's rotary embeddings it takes."""
    softcap: float = 0.0
    window: int | None = None

    def norms_of(self, modules: Sequence[Any]) -> list[Any]:
        return [kind and kind.of(norm) for kind, norm in zip(self.norms, modules, strict=True)]


class Workspace(NamedTuple):
    """What all blocks share. `buffer(name, width)` gives the same matrix each time."""

    hidden: Tensor
    buffer: Callable[[str, int], Tensor]
    rotaries: Sequence[Tensor]
    slots: Slots
    project: Projection


def block_steps(
    space: Workspace,
    index: int,
    traits: Traits,
    norms: Sequence[Any],
    linears: Sequence[Sequence[Any]],
    following: Norm,
) -> Iterator[Step]:
    """From the block's normed input, in the buffer "normed", to the `following` one's."""
    normed = space.buffer("normed", space.hidden.shape[1])
    _, after_attention, before_mlp, after_mlp, q_norm, k_norm = norms
    qkv, (attended,), gate_up, (fed,) = (
        [space.buffer(f"{group}.{place}", width) for place, width in enumerate(widths)]
        for group, widths in enumerate(traits.widths)
    )

    yield from space.project(normed, linears[0], qkv)
    if len(qkv) == 1:
        kv_width = (qkv[0].shape[1] - traits.query_width) // 2
        qkv = [*qkv[0].split_with_sizes([traits.query_width, kv_width, kv_width], 1)]
    mixed, (q, k, v) = space.buffer("mixed", traits.query_width), qkv
    rotary = None if traits.rotary is None else space.rotaries[traits.rotary]
    settings = traits.head_size, traits.scale, traits.softcap
    yield Attend(q, k, v, q_norm, k_norm, rotary, *settings, space.slots, index, mixed)
    yield from space.project(mixed, linears[1], [attended])
    yield AddNorm(
        space.hidden, before_mlp, normed, attended, after_attention, traits.residual_factor
    )

    yield from space.project(normed, linears[2], gate_up)
    gate, up = gate_up if len(gate_up) == 2 else gate_up[0].chunk(2, 1)
    gated = space.buffer("gated", gate.shape[1])
    yield Gate(gate, up, traits.curve, gated)
    yield from space.project(gated, linears[3], [fed])
    yield AddNorm(space.hidden, following, normed, fed, after_mlp, traits.residual_factor)
