"""Find out what a decoder computes, by running its own code beside the reference's steps."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kbit.fused.blocks import BlockWeights, Buffers, NormKind, Traits, Workspace, block_steps
from kbit.fused.hooks import own_forward
from kbit.fused.mixtures import gating_of, routing_of
from kbit.fused.structure import Block, Decoder, Unfusable, check_norm, read_block
from kbit.fused.surrogate import WINDOW, LowRank, noise, surrogate
from kbit.fused.weights import mixture_of
from kbit.kernels.reference.steps import run_step
from kbit.kernels.steps import NO_WINDOW, Adapt, AddNorm, Gate, Slots, Step

_TOKENS, _TOLERANCE = 5, 1e-4
_FAR = 2**20  # the probe's first position, since some models treat late tokens in another way
_NORM_KINDS = [NormKind(name, offset) for name in ("variance_epsilon", "eps") for offset in (0, 1)]
_CURVES = (1.0, 0.0), ((8 / torch.pi) ** 0.5, 0.044715 * (8 / torch.pi) ** 0.5)  # SiLU, tanh's GELU


class Ends(NamedTuple):
    """What the decoder does around its blocks."""

    embedding_factor: float
    rotaries: tuple[tuple[tuple[Any, ...], dict[str, Any]], ...]
    """For each call of `rotary_emb`, its arguments besides the input and the positions."""
    norm: NormKind
    logit_factor: float
    logit_cap: float


class Findings(NamedTuple):
    """A string is the reason why that part is not fused."""

    blocks: list[Traits | str]
    ends: Ends | str


class _Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any

    @property
    def input(self) -> Tensor:
        first: Tensor = (*self.args, *self.kwargs.values())[0]
        return first


@torch.no_grad()
def probe(model: nn.Module, decoder: Decoder) -> Findings:
    found: dict[nn.Module, Any] = {}
    for layer in decoder.body.layers:
        try:
            found[layer] = _checked(read_block(layer))
        except Unfusable as reason:
            found[layer] = str(reason)
    blocks = [block for block in found.values() if isinstance(block, Block)]
    if not blocks:
        return Findings([*found.values()], "no block is fused")
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            twin = surrogate(model, decoder, blocks, len(blocks[0].norms[0].weight))
            return _compare(twin, decoder, [found[layer] for layer in decoder.body.layers])
    except Exception as error:  # someone's own code, on weights that it does not expect
        failure = f"a trial of the model's code failed with {error!r}"
        return Findings([failure] * len(decoder.body.layers), failure)


def _checked(block: Block) -> Block:
    for norm in filter(None, block.norms):
        check_norm(norm)
    routed = [part for each in (block.router, block.experts) if each for part in each.modules()]
    parts = [block.layer, block.layer.self_attn, block.mlp, block.dense, block.activation]
    parts += [*block.norms, *routed]
    if not all(own_forward(part) for part in parts if part is not None):
        raise Unfusable("a forward method in it has been replaced")
    return block


def _compare(twin: Any, decoder: Decoder, blocks: list[Any]) -> Findings:
    body = twin.get_submodule(decoder.name)
    calls: dict[nn.Module, list[_Call]] = {}
    head = decoder.head and twin.lm_head

    def note(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        calls.setdefault(module, []).append(_Call(args, kwargs, output))

    for module in filter(None, (body.embed_tokens, body.rotary_emb, *body.layers, body.norm, head)):
        module.register_forward_hook(note, with_kwargs=True)
    ids = torch.arange(1, _TOKENS + 1)[None]
    given = {"input_ids": ids, "position_ids": ids + _FAR, "use_cache": False, "return_dict": True}
    output = (twin if head else body)(**given)

    rotaries = calls[body.rotary_emb]
    found: list[Traits | str] = []
    for index, (layer, block) in enumerate(zip(body.layers, blocks, strict=True)):
        try:
            if isinstance(block, str):
                raise Unfusable(block)
            window = getattr(decoder.body.config, "sliding_window", None)
            found.append(_traits(read_block(layer), index, calls[layer][0], rotaries, window))
        except Unfusable as reason:
            found.append(str(reason))
    try:
        check_norm(decoder.body.norm)
        if not own_forward(decoder.body.norm):
            raise Unfusable("the forward method of its last norm has been replaced")
        return Findings(found, _ends(body, head, calls, output, ids + _FAR))
    except Unfusable as reason:
        return Findings(found, str(reason))


def _agree(got: Tensor, want: Tensor) -> bool:
    return got.shape == want.shape and bool((got - want).norm() <= _TOLERANCE * want.norm())


def _norm_kind(norm: Any) -> NormKind:
    for kind in _NORM_KINDS:
        if isinstance(eps := getattr(norm, kind.eps_name, None), float) and norm.weight.dim() == 1:
            # One row is small enough for eps to count, and the mean is not zero.
            x = (noise(0, 2, len(norm.weight)) + 1) * torch.tensor([[1.0], [eps**0.5]])
            run_step(AddNorm(x, kind.of(norm), out := torch.empty_like(x)))
            if _agree(out, norm(x)):
                return kind
    raise Unfusable(f"{type(norm).__name__} is no RMSNorm")


def _curve(activation: nn.Module) -> tuple[float, float]:
    for curve in _CURVES:
        x = torch.linspace(-3, 3, 61)[None]
        run_step(Gate(x, torch.ones_like(x), curve, out := torch.empty_like(x)))
        if torch.allclose(out, activation(x), atol=1e-5):
            return curve
    raise Unfusable(f"its activation is {type(activation).__name__}")


def _traits(
    block: Block, index: int, call: _Call, rotaries: list[_Call], window: int | None
) -> Traits:
    attention = block.layer.self_attn
    size, scale = getattr(attention, "head_dim", None), getattr(attention, "scaling", None)
    widths = tuple(tuple(len(linear.up) for linear in group) for group in block.linears)
    # A norm of the queries or the keys takes a head, or all of a layer's output.
    spans = [(size, width) for width in widths[0][:2]] if len(widths[0]) == 3 else [(size,)] * 2
    pairs = zip(block.norms[4:], spans, strict=True)
    fits = all(norm is None or norm.weight.numel() in own for norm, own in pairs)
    is_clipped = getattr(getattr(attention, "config", None), "clip_qkv", None) is not None
    if not (size and scale and fits) or is_clipped or attention.layer_idx != index:
        raise Unfusable("its attention is of another kind")
    known = Traits(
        tuple(None if norm is None else _norm_kind(norm) for norm in block.norms),
        None if block.activation is None else _curve(block.activation),
        block.experts and (routing_of(block), gating_of(block.experts, [*_CURVES])),
        widths,
        size,
        block.linears[1][0].down.shape[1],
        float(scale),
        float(getattr(block.layer, "residual_multiplier", 1)),
    )
    given = call.kwargs.get("position_embeddings")
    choices = itertools.product(
        [*(place for place, each in enumerate(rotaries) if each.output is given), None],
        dict.fromkeys((float(getattr(attention, "attn_logit_softcapping", None) or 0), 0.0)),
        dict.fromkeys((None, window)),
    )
    for repeats, (rotary, softcap, reach) in itertools.product((False, True), choices):
        traits = known._replace(
            rotary=rotary, repeats_rotary=repeats, softcap=softcap, window=reach
        )
        with contextlib.suppress(RuntimeError, ValueError):  # of shapes that do not fit
            got = _by_steps(block, traits, call.input[0], [each.output for each in rotaries])
            if _agree(got - call.input[0], call.output[0] - call.input[0]):
                return traits
    raise Unfusable("it computes something else than the fused block would")


def _by_steps(block: Block, traits: Traits, x: Tensor, rotaries: list[Any]) -> Tensor:
    """The block's output, a token at a time."""

    def project(x: Tensor, layers: Sequence[LowRank], outs: Sequence[Tensor]) -> Iterator[Step]:
        for layer, out in zip(layers, outs, strict=True):
            yield Adapt(x, layer.down, layer.up, layer.factor, out.zero_())

    kv_width = (sum(traits.widths[0]) - traits.query_width) // 2
    keys, values = torch.empty(2, 1, kv_width // traits.head_size, _TOKENS, traits.head_size)
    slots, norms, result = Slots(1, x.device), traits.norms_of(block.norms), x.clone()
    slots.mask = torch.ones(1, _TOKENS, dtype=torch.bool)
    slots.layers = [(keys, values, 0, WINDOW if traits.window else NO_WINDOW)]
    weights = BlockWeights(traits, norms, block.linears, block.sinks, mixture_of(block, x.dtype))
    buffer, repeats = Buffers(x[:1]), 1 + traits.repeats_rotary
    for token, hidden in enumerate(result.split(1)):
        turns = [torch.stack([p[:, token] for p in each], 1).tile(repeats) for each in rotaries]
        space = Workspace(hidden, buffer, turns, slots, project)
        run_step(AddNorm(hidden, norms[0], buffer("normed", hidden.shape[1])))
        for step in block_steps(space, 0, weights, norms[0]):
            run_step(step)
        slots.advance()
    return result


def _factor(got: Tensor, start: Tensor) -> float:
    factor = float((got.double() * start).sum() / start.double().square().sum())
    if not _agree(got, factor * start):
        raise Unfusable("it does more around its blocks than scale")
    return 1.0 if abs(factor - 1) < 1e-6 else factor


def _ends(
    body: Any, head: Any, calls: dict[Any, list[_Call]], output: Any, positions: Tensor
) -> Ends:
    if not head:
        raise Unfusable("it has no language model's head")
    chain = [body.embed_tokens, *body.layers, body.norm, head]
    if any(len(calls.get(module, ())) != 1 for module in chain):
        raise Unfusable("it does not call each block once")
    first, *inner, last = (calls[module][0] for module in chain)
    if any(_factor(b.input, a.output) != 1 for a, b in itertools.pairwise(inner)):
        raise Unfusable("it does more between its blocks than pass a result on")
    rotaries = []
    for args, kwargs, _ in calls[body.rotary_emb]:
        own = dict(kwargs)
        if not torch.equal(own.pop("position_ids") if len(args) < 2 else args[1], positions):
            raise Unfusable("it has positions of its own")
        rotaries.append((args[2:], own))
    cap = float(getattr(body.config, "final_logit_softcapping", None) or 0)
    cap = cap if cap and _agree(output.logits, (last.output / cap).tanh() * cap) else 0.0
    if _factor(last.input, inner[-1].output) != 1:
        raise Unfusable("it scales the head's input")
    factors = (
        _factor(inner[0].input, first.output),
        1.0 if cap else _factor(output.logits, last.output),
    )
    return Ends(factors[0], tuple(rotaries), _norm_kind(body.norm), factors[1], cap)
