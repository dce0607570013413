"""The architectures that kbit reads from GGUF and writes to it, and the tensors that each has."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kbit._extras import require


class Architecture(NamedTuple):
    name: str
    """In GGUF."""
    model_types: tuple[str, ...]
    """In transformers. A file is opened as the first."""
    fixed: Mapping[str, Any]
    """Settings of transformers that llama.cpp takes for granted."""
    pairs_rows: bool = False
    """Whether the rows of q and k that RoPE turns together are neighbours in the file."""
    has_head_norms: bool = False
    has_experts: bool = False
    is_gemma: bool = False


_SILU, _NO_BIAS = {"hidden_act": "silu"}, {"attention_bias": False}
_ALL_SPARSE = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
_GEMMA = {"hidden_activation": "gelu_pytorch_tanh", "attn_logit_softcapping": None}
_GEMMA_3 = _GEMMA | _NO_BIAS | {"use_bidirectional_attention": False}
ARCHITECTURES = {
    each.name: each
    for each in (
        Architecture("llama", ("llama", "mistral"), _SILU, pairs_rows=True),
        Architecture("qwen2", ("qwen2",), _SILU),
        Architecture("qwen3", ("qwen3",), _SILU | _NO_BIAS, has_head_norms=True),
        Architecture("qwen3moe", ("qwen3_moe",), _SILU | _NO_BIAS | _ALL_SPARSE, False, True, True),
        Architecture("gemma3", ("gemma3_text",), _GEMMA_3, has_head_norms=True, is_gemma=True),
    )
}
SUPPORTED = "Llama, Mistral, Qwen2, Qwen3, Qwen3-MoE and Gemma 3"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Entry(NamedTuple):
    """A parameter of the model, and how a file stores it."""

    key: str
    shape: tuple[int, ...]
    names: tuple[str, ...]
    """In the file. The gate and up matrices of experts are one parameter and two tensors."""
    may_be_packed: bool = False
    paired_heads: int = 0
    """If not 0, it has so many heads, and the file has the two halves of each interleaved."""
    added: int = 0
    """What the file has added to each value. Gemma's norms multiply by their weight plus 1."""

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if len(self.names) == 1:
            return self.shape
        return self.shape[0], self.shape[1] // len(self.names), self.shape[2]

    def from_file(self, stored: list[Tensor]) -> Tensor:
        """Only whole rows move, so these may be values or the bytes of blocks."""
        rows = torch.cat(stored, 1) if len(stored) > 1 else stored[0]
        return self._swapped(rows, (self.paired_heads, -1, 2))

    def to_file(self, rows: Tensor) -> list[Tensor]:
        rows = self._swapped(rows, (self.paired_heads, 2, -1))
        return [*rows.chunk(len(self.names), 1)] if len(self.names) > 1 else [rows]

    def _swapped(self, rows: Tensor, sizes: tuple[int, int, int]) -> Tensor:
        return rows.unflatten(0, sizes).transpose(1, 2).flatten(0, 2) if self.paired_heads else rows


def head_size(config: Any) -> int:
    size: int = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    return size


def entries_of(architecture: Architecture, config: Any, tied: bool) -> Iterator[Entry]:
    """Every parameter of the causal language model with this configuration."""
    gguf = require("gguf")
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    name_of = gguf.get_tensor_name_map(kind, config.num_hidden_layers).get_name
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for module, shape, has_bias in _modules(architecture, config, tied):
        holder, _, own = module.rpartition(".")
        if len(shape) == 3:
            parts = [f"{holder}.{part}_proj" for part in own.removesuffix("_proj").split("_")]
            yield Entry(module, shape, tuple(f"{name_of(part)}.weight" for part in parts), True)
            continue
        paired = heads.get(own, 0) * architecture.pairs_rows
        added = int(len(shape) == 1 and architecture.is_gemma)
        is_layer = len(shape) == 2 and own != "gate"  # the router multiplies by itself
        names = (f"{name_of(module)}.weight",)
        yield Entry(f"{module}.weight", shape, names, is_layer, paired, added)
        if has_bias:
            yield Entry(f"{module}.bias", shape[:1], (f"{name_of(module)}.bias",), False, paired)


def _modules(
    architecture: Architecture, config: Any, tied: bool
) -> Iterator[tuple[str, tuple[int, ...], bool]]:
    """Each one's name, the shape of its weight, and whether it has a bias."""
    width, head = config.hidden_size, head_size(config)
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    block: dict[str, tuple[int, ...]] = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
    }
    if architecture.has_head_norms:
        block |= {f"self_attn.{which}_norm": (head,) for which in "qk"}
    if architecture.is_gemma:
        block |= {f"{when}_feedforward_layernorm": (width,) for when in ("pre", "post")}
    if architecture.has_experts:
        count, inner = config.num_experts, config.moe_intermediate_size
        block["mlp.gate"] = count, width
        block["mlp.experts.gate_up_proj"] = count, 2 * inner, width
        block["mlp.experts.down_proj"] = count, width, inner
    else:
        inner = config.intermediate_size
        block["mlp.gate_proj"] = block["mlp.up_proj"] = inner, width
        block["mlp.down_proj"] = width, inner
    biased = ["q", "k", "v"] * (architecture.name == "qwen2")
    if config.model_type == "llama":
        biased = ["q", "k", "v", "o"] * config.attention_bias
        biased += ["gate", "up", "down"] * config.mlp_bias
    endings = tuple(f".{name}_proj" for name in biased)

    yield "model.embed_tokens", (config.vocab_size, width), False
    for index in range(config.num_hidden_layers):
        for name, shape in block.items():
            yield f"model.layers.{index}.{name}", shape, name.endswith(endings)
    yield "model.norm", (width,), False
    if not tied:
        yield "lm_head", (config.vocab_size, width), False
