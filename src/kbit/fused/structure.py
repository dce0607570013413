"""Find the parts of a decoder and of its blocks, by the names that transformers gives them."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from kbit.tree import adapters, grouping
from kbit.tree.layers import is_pretrained

# The norms before attention, after it, before the MLP and after it.
_NORMS = (
    (
        "input_layernorm",
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    ),
    ("input_layernorm", None, "post_attention_layernorm", None),
)
_QKV = ("q_proj", "k_proj", "v_proj"), ("qkv_proj",)
_GATE_UP = ("gate_proj", "up_proj"), ("gate_up_proj",)
_ACTIVATION = ("act_fn",), ("activation_fn",)
MLP_PARTS = {"down_proj", *(name for names in (*_GATE_UP, *_ACTIVATION) for name in names)}
_HEAD_NORMS = "q_norm", "k_norm"
_HALVES = ("self_attn", "mlp"), ("self_attn", "block_sparse_moe")
_ROUTED = ("gate", "experts"), ("router", "experts")
_SHARED = "shared_expert", "shared_experts"
CORRECTION = "e_score_correction_bias"


class Unfusable(Exception):
    """Its message says why, as a clause for the report."""


class Decoder(NamedTuple):
    name: str
    body: Any
    """It has `embed_tokens`, `layers`, `rotary_emb` and the final `norm`."""
    head: nn.Module | None


class Block(NamedTuple):
    layer: Any
    norms: list[Any]
    """The four of `_NORMS`, and those of the queries and keys. One that it lacks is None."""
    linears: tuple[list[Any], ...]
    """Those for the queries, keys and values; for attention's output; for the gate and up of
    `dense`; for its down; and for the weight of a shared expert."""
    activation: nn.Module | None
    mlp: Any
    dense: Any
    """The MLP itself; or in a mixture of experts, the shared one or None."""
    router: Any = None
    experts: Any = None
    """This and the router may be within peft's wrappers."""

    @property
    def sinks(self) -> Tensor | None:
        sinks: Tensor | None = self.layer.self_attn._parameters.get("sinks")
        return sinks


def find_decoder(model: Any) -> Decoder:
    """Of a transformers model."""
    for name, body in model.named_modules():
        has_parts = {"embed_tokens", "layers", "rotary_emb", "norm"} <= body._modules.keys()
        if has_parts and is_pretrained(body) and not model.config.is_encoder_decoder:
            return Decoder(name, body, model._modules.get("lm_head"))
    raise Unfusable("it is no decoder with rotary embeddings")


def _first_present(holder: nn.Module, choices: tuple[Any, ...], what: str) -> list[Any]:
    for names in choices:
        if all(name is None or holder._modules.get(name) is not None for name in names):
            return [name and holder._modules[name] for name in names]
    raise Unfusable(f"its {what} is of another kind")


def find_parts(layer: nn.Module) -> Block:
    attention, mlp = _first_present(layer, _HALVES, "layout")
    norms = [*_first_present(layer, _NORMS, "layout"), *map(attention._modules.get, _HEAD_NORMS)]
    linears = [_first_present(attention, names, "attention") for names in (_QKV, (("o_proj",),))]
    routed = _first_present(mlp, _ROUTED, "router") if "experts" in mlp._modules else []
    dense = next(filter(None, map(mlp._modules.get, _SHARED)), None) if routed else mlp
    (activation,) = _first_present(dense, _ACTIVATION, "MLP") if dense else (None,)
    for names in _GATE_UP, (("down_proj",),):
        linears.append(_first_present(dense, names, "MLP") if dense else [])
    linears.append([*filter(None, [routed and dense and mlp._modules.get("shared_expert_gate")])])
    return Block(layer, norms, tuple(linears), activation, mlp, dense, *routed)


def read_block(layer: Any) -> Block:
    """Its parts, if it has no others."""
    _, norms, linears, _, mlp, dense, *routed = block = find_parts(layer)
    attention = layer.self_attn
    known = {attention, mlp, dense, *routed, *norms, *(each for group in linears for each in group)}
    for holder in filter(None, (layer, mlp, dense)):
        _check_nothing_else(holder, known)
    _check_nothing_else(attention, known, "sinks")
    if block.experts is not None:
        _check_routed(*map(adapters.unwrapped, routed))
    return block


def _check_routed(router: nn.Module, holder: nn.Module) -> None:
    if isinstance(router, nn.Linear) or getattr(router._parameters.get("weight"), "ndim", 0) != 2:
        raise Unfusable("its router is of another kind")
    _check_nothing_else(router, set(), "weight", "bias", CORRECTION)
    stacks = grouping.stack_names(holder)
    if "gate_up_proj" not in stacks or getattr(holder, "has_post_expert_norm", False):
        raise Unfusable("its experts are of another kind")
    biases = (f"{name}_bias" for name in stacks if grouping.bias_of(holder, name) is not None)
    _check_nothing_else(holder, set(), *stacks, *biases)


def _check_nothing_else(holder: nn.Module, known: set[Any], *allowed: str) -> None:
    """A probe cannot vouch for other weights: they may be zeros now, and be trained later."""
    children = ((n, m) for n, m in holder._modules.items() if m not in known and n not in allowed)
    others = (name for name, child in children if child and child.state_dict())
    loose = (name for name, value in vars(holder).items() if isinstance(value, Tensor))
    held = (name for name in (*holder._parameters, *holder._buffers) if name not in allowed)
    for name in (*held, *loose, *others):
        raise Unfusable(f"it also has {name}")


def check_norm(norm: nn.Module) -> None:
    held = [name for name, value in norm._parameters.items() if value is not None]
    if held != ["weight"] or norm._modules or norm._buffers:
        raise Unfusable(f"{type(norm).__name__} is no RMSNorm")
