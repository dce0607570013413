"""A transformers configuration as the metadata of a GGUF file, and back."""

import math
import warnings
from typing import Any

import torch

from kbit.checkpoint.gguf import rope
from kbit.checkpoint.gguf.architectures import ARCHITECTURES, SUPPORTED, Architecture, head_size
from kbit.checkpoint.gguf.container import Contents

MAX_LAYERS, MAX_HEAD_SIZE = 2**10, 2**12
_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_EXPERT_SIZES = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_KEY_HEADS, _EPSILON = "attention.head_count_kv", "attention.layer_norm_rms_epsilon"
_HEAD_SIZES = "attention.key_length", "attention.value_length", "rope.dimension_count"
_WINDOW, _PERIOD = "attention.sliding_window", "attention.sliding_window_pattern"
_LOCAL_THETA, _CAP = "rope.freq_base_swa", "final_logit_softcapping"
_ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
# llama.cpp computes the same with and without these, unless they are read below.
_HARMLESS = "vocab_size", "rope.scaling.finetuned", _ORIGINAL_CONTEXT, _WINDOW
_NEUTRAL = {"attention.causal": True, "rope.scaling.attn_factor": 1, "expert_weights_norm": True}
_GEMMA_PERIOD, _GEMMA_27B_LAYERS, _THETA = 6, 62, 10_000.0


class _Keys:
    """An architecture's own metadata. It remembers which of them nobody has asked for."""

    def __init__(self, contents: Contents, architecture: str) -> None:
        self._contents, self._prefix = contents, f"{architecture}."
        self._unread = {key for key in contents.metadata if key.startswith(self._prefix)}

    def get(self, key: str, kind: type, *default: Any) -> Any:
        self._unread.discard(self._prefix + key)
        return self._contents.get(self._prefix + key, kind, *default)

    def positive(self, key: str, kind: type, *default: Any, most: float = math.inf) -> Any:
        if not 0 < (value := self.get(key, kind, *default)) <= most:
            bound = f"at most {most}" if value else "above 0"
            raise self.error(key, f"is {value}, but must be {bound}")
        return value

    def error(self, key: str, problem: str) -> Exception:
        return self._contents.error(self._prefix + key, problem)

    def refuse_the_rest(self) -> None:
        """Any of them might change what the model computes."""
        for name in sorted(self._unread):
            key, value = name.removeprefix(self._prefix), self._contents.metadata[name]
            if key not in _HARMLESS and value != _NEUTRAL.get(key, 0):
                raise self.error(key, f"is {value!r:.60}, a variant that kbit does not support")


def architecture_in(contents: Contents) -> Architecture:
    if (kind := contents.get("general.type", str, "model")) != "model":
        raise contents.error("general.type", f"is {kind!r:.60}; kbit opens only models")
    if (name := contents.get("general.architecture", str)) not in ARCHITECTURES:
        raise contents.error("general.architecture", f"is {name!r:.60}; kbit opens {SUPPORTED}")
    return ARCHITECTURES[name]


def read_settings(contents: Contents, architecture: Architecture) -> dict[str, Any]:
    """What `config.json` would have, but for the special tokens."""
    keys, tensors = _Keys(contents, architecture.name), contents.tensors
    if not architecture.has_experts and keys.get("expert_count", int, 0):
        raise keys.error("expert_count", "makes it a mixture of experts other than Qwen3-MoE")
    if "token_embd.weight" not in tensors:
        raise contents.error("token_embd.weight", "is missing")
    keys.positive("block_count", int, most=MAX_LAYERS)
    settings = {name: keys.positive(key, int) for key, name in _sizes(architecture).items()}
    if architecture.has_experts:
        keys.positive("expert_used_count", int, most=settings["num_experts"])
    heads = settings["num_attention_heads"]
    if heads % (key_heads := keys.positive(_KEY_HEADS, int, heads)):
        raise keys.error(_KEY_HEADS, f"is {key_heads}, which does not divide the {heads} heads")
    size = keys.positive(_HEAD_SIZES[0], int, settings["hidden_size"] // heads, most=MAX_HEAD_SIZE)
    for key in _HEAD_SIZES:
        if (own := keys.get(key, int, size)) != size or size % 2:
            raise keys.error(key, f"is {own}, but must be even and the size of a head, {size}")
    settings |= {
        "model_type": architecture.model_types[0],
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "num_key_value_heads": key_heads,
        "head_dim": size,
        "rms_norm_eps": _as_written(keys.positive(_EPSILON, float)),
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_parameters": _read_rope(keys, contents, architecture, size),
    }
    if architecture.name == "llama":
        settings["attention_bias"] = "blk.0.attn_q.bias" in tensors
        settings["mlp_bias"] = "blk.0.ffn_up.bias" in tensors
    if architecture.is_gemma:
        settings |= _read_gemma(keys, settings)
    keys.refuse_the_rest()
    return settings | dict(architecture.fixed)


def _sizes(architecture: Architecture) -> dict[str, str]:
    return _SIZES | (_EXPERT_SIZES if architecture.has_experts else {})


def _as_written(number: float) -> float:
    """The shortest decimal for a float32: 1e-05, and not 9.999999747378752e-06."""
    return float(str(torch.tensor(number, dtype=torch.float32, device="cpu").numpy()))


def _read_rope(
    keys: _Keys, contents: Contents, architecture: Architecture, size: int
) -> dict[str, Any]:
    theta = _as_written(keys.positive("rope.freq_base", float, _THETA))
    if theta <= 1:
        raise keys.error("rope.freq_base", f"is {theta}, but must be above 1")
    parameters: dict[str, Any] = {"rope_type": "default", "rope_theta": theta}
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0.0))
    if kind not in ("none", "linear", "yarn"):
        raise keys.error("rope.scaling.type", f"is {kind!r:.60}, which kbit does not support")
    if kind != "none" and factor not in (0, 1):
        parameters |= {"rope_type": kind, "factor": _as_written(factor)}
    if parameters["rope_type"] == "yarn":
        context = keys.positive(_ORIGINAL_CONTEXT, int, keys.get("context_length", int))
        parameters["original_max_position_embeddings"] = context
    if (stored := contents.tensors.get(rope.FACTORS)) is None:
        return parameters
    is_usual = (stored.type, stored.shape, architecture.name) == ("f32", (size // 2,), "llama")
    scaling = rope.llama_3_scaling(stored.read().view(torch.float32), theta) if is_usual else None
    if scaling is None or "factor" in parameters:
        raise contents.error(rope.FACTORS, "is not the RoPE scaling of Llama 3")
    return parameters | scaling


def _read_gemma(keys: _Keys, settings: dict[str, Any]) -> dict[str, Any]:
    count, window = settings["num_hidden_layers"], keys.get(_WINDOW, int, 0)
    period = keys.positive(_PERIOD, int, _GEMMA_PERIOD)
    local = {"rope_type": "default", "rope_theta": keys.positive(_LOCAL_THETA, float, _THETA)}
    ropes = {"full_attention": settings["rope_parameters"], "sliding_attention": local}
    scalar = _gemma_scalar(count, settings["hidden_size"], settings["num_attention_heads"])
    return {
        "sliding_window": window or settings["max_position_embeddings"],
        "layer_types": _layer_types(count, period if window else 1),
        "rope_parameters": ropes,
        "query_pre_attn_scalar": scalar or settings["head_dim"],
        _CAP: keys.get(_CAP, float, 0.0) or None,
    }


def _layer_types(count: int, period: int) -> list[str]:
    return ["sliding_attention" if (i + 1) % period else "full_attention" for i in range(count)]


def _gemma_scalar(layers: int, width: int, heads: int) -> int | None:
    """No key has it. llama.cpp takes the size of a head, except at the depth of the 27B model."""
    return width // heads if layers == _GEMMA_27B_LAYERS else None


def architecture_of(config: Any) -> Architecture:
    for architecture in ARCHITECTURES.values():
        if config.model_type in architecture.model_types:
            return architecture
    raise ValueError(f"it is a {config.model_type} model, and kbit writes {SUPPORTED}")


def metadata_of(config: Any, architecture: Architecture) -> dict[str, Any]:
    """A ValueError names the setting with which llama.cpp would compute something else."""
    for name, needed in architecture.fixed.items():
        if (own := getattr(config, name)) != needed and (own or needed):
            raise ValueError(f"its {name} is {own!r}, and llama.cpp takes it to be {needed!r}")
    width = config.num_attention_heads * head_size(config)
    if architecture.name == "qwen2" and width != config.hidden_size:
        raise ValueError(f"its heads are {width} wide, and llama.cpp takes that to be hidden_size")
    metadata = {key: getattr(config, name) for key, name in _sizes(architecture).items()}
    metadata |= dict.fromkeys(_HEAD_SIZES, head_size(config))
    metadata |= {"vocab_size": config.vocab_size, _KEY_HEADS: config.num_key_value_heads}
    metadata[_EPSILON] = float(config.rms_norm_eps)
    if architecture.is_gemma:
        metadata |= _gemma_metadata(config)
    else:
        metadata |= rope.rope_metadata(config.rope_parameters, architecture.name == "llama")
        metadata["context_length"] = _context_without_window(config)
    return {f"{architecture.name}.{key}": value for key, value in metadata.items()}


def _context_without_window(config: Any) -> int:
    context: int = config.max_position_embeddings
    window = getattr(config, "sliding_window", None) or context
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    if config.model_type == "llama" or window >= context or "sliding_attention" not in kinds:
        return context
    warnings.warn(
        f"llama.cpp has no sliding window for a {config.model_type} model, so the file's context "
        f"length is the window's {window} tokens, and not {context}",
        stacklevel=2,
    )
    return window


def _gemma_metadata(config: Any) -> dict[str, Any]:
    count, kinds, ropes = config.num_hidden_layers, [*config.layer_types], config.rope_parameters
    needed = _gemma_scalar(count, config.hidden_size, config.num_attention_heads) or config.head_dim
    if (own := config.query_pre_attn_scalar) != needed:
        raise ValueError(
            f"its query_pre_attn_scalar is {own}, and llama.cpp takes it to be {needed}"
        )
    if "full_attention" not in kinds:
        raise ValueError("it has no layer with full attention, and llama.cpp needs one")
    period = kinds.index("full_attention") + 1
    if kinds != _layer_types(count, period):
        raise ValueError("its layers with full attention are not evenly spaced")
    local = rope.rope_metadata(ropes["sliding_attention"], False)
    if len(local) > 1:
        raise ValueError("its sliding-window layers have RoPE scaling")
    metadata = rope.rope_metadata(ropes["full_attention"], False)
    if period > 1:  # llama.cpp aborts if there is a window, and no layer has it
        metadata |= {_WINDOW: config.sliding_window, _LOCAL_THETA: local["rope.freq_base"]}
    if period not in (1, _GEMMA_PERIOD):
        metadata[_PERIOD] = period
    if config.final_logit_softcapping:
        metadata[_CAP] = float(config.final_logit_softcapping)
    return metadata
