"""RoPE scaling. GGUF has keys for linear scaling and YaRN, and for Llama 3's a tensor."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

FACTORS = "rope_freqs.weight"  # what each frequency is divided by

_LLAMA_3_CONTEXT, _LLAMA_3_BOUNDS = 8192, (1.0, 4.0)
_ORIGINAL = "original_max_position_embeddings"
_PARAMETERS = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor", _ORIGINAL),
    "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
}
_DEFAULTS = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def rope_metadata(rope: dict[str, Any], may_have_factors: bool) -> dict[str, Any]:
    """The keys for transformers' `rope_parameters`, less the architecture's name."""
    kind = rope.get("rope_type", "default")
    if kind not in _PARAMETERS or (kind == "llama3" and not may_have_factors):
        raise ValueError(f"its RoPE scaling is {kind!r}")
    for name, value in rope.items():
        is_kept = name in ("rope_type", "type", "rope_theta", *_PARAMETERS[kind])
        is_usual = value is not None if is_kept else value in (None, _DEFAULTS.get(name))
        if not is_usual:
            raise ValueError(f"its RoPE has {name} = {value!r}")
    metadata: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"])}
    if kind in ("linear", "yarn"):
        metadata |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind == "yarn":
        metadata["rope.scaling.original_context_length"] = int(rope[_ORIGINAL])
    return metadata


def factors_of(rope: dict[str, Any], head_size: int) -> Tensor | None:
    """Llama 3 slows the low frequencies down by `factor`, keeps the high, and blends between."""
    if rope.get("rope_type") != "llama3":
        return None
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    turns = _turns(rope["rope_theta"], head_size // 2, rope[_ORIGINAL])
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    factors: Tensor = 1 / (kept + (1 - kept) / rope["factor"])
    return factors.float()


def llama_3_scaling(factors: Tensor, theta: float) -> dict[str, Any] | None:
    """Parameters for which `factors_of` gives these factors, if there are any."""
    if not (factor := float(factors.max())) > 1:
        return {} if bool((factors == 1).all()) else None
    turns = _turns(theta, len(factors), _LLAMA_3_CONTEXT).tolist()
    kept = ((factor / factors.double() - 1) / (factor - 1)).tolist()
    # The blend is linear in the turns, so two neighbours within it give its ends.
    bounds = [_LLAMA_3_BOUNDS]
    for (fast, more), (slow, less) in itertools.pairwise(zip(turns, kept, strict=True)):
        if more > less:
            span = (fast - slow) / (more - less)
            bounds.append((slow - less * span, slow + (1 - less) * span))
    for low, high in bounds:
        rope = {"rope_type": "llama3", "factor": factor, _ORIGINAL: _LLAMA_3_CONTEXT}
        rope |= {"low_freq_factor": low, "high_freq_factor": high}
        found = factors_of(rope | {"rope_theta": theta}, 2 * len(factors))
        if low > 0 and found is not None and torch.allclose(found, factors, rtol=1e-5, atol=0):
            return rope
    return None


def _turns(theta: float, count: int, context: int) -> Tensor:
    """How often each frequency goes round within the context."""
    exponents = torch.arange(count, dtype=torch.float64, device="cpu") / count
    turns: Tensor = context / (2 * math.pi) * theta**-exponents
    return turns
