"""Find the parts of a decoder and of its blocks, by the names that transformers gives them."""

from typing import Any, NamedTuple

from torch import Tensor, nn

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
_HEAD_NORMS = "q_norm", "k_norm"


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
    """Those for the queries, keys and values; for attention's output; for gate and up; and down."""
    activation: nn.Module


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


def read_block(layer: nn.Module) -> Block:
    attention, mlp = _first_present(layer, (("self_attn", "mlp"),), "layout")
    norms = [*_first_present(layer, _NORMS, "layout"), *map(attention._modules.get, _HEAD_NORMS)]
    linears = (
        _first_present(attention, _QKV, "attention"),
        _first_present(attention, (("o_proj",),), "attention"),
        _first_present(mlp, _GATE_UP, "MLP"),
        _first_present(mlp, (("down_proj",),), "MLP"),
    )
    (activation,) = _first_present(mlp, _ACTIVATION, "MLP")
    # A probe cannot vouch for other weights: they may be zeros now, and be trained later.
    known = {attention, mlp, *norms, *(linear for group in linears for linear in group)}
    for holder in layer, attention, mlp:
        others = (n for n, m in holder._modules.items() if m not in known and m and m.state_dict())
        loose = (name for name, value in vars(holder).items() if isinstance(value, Tensor))
        for name in (*holder._parameters, *holder._buffers, *loose, *others):
            raise Unfusable(f"it also has {name}")
    return Block(layer, norms, linears, activation)


def check_norm(norm: nn.Module) -> None:
    held = [name for name, value in norm._parameters.items() if value is not None]
    if held != ["weight"] or norm._modules or norm._buffers:
        raise Unfusable(f"{type(norm).__name__} is no RMSNorm")
