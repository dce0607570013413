"""Run one of transformers' modules of experts as two grouped matmuls.

Such a module, the holder, describes itself by a few attributes, and lets its configuration name the
function that computes it. Llama 4's does neither, so `integrations.experts` steps in there.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from kbit.kernels.reference.grouped import by_expert
from kbit.nn import QuantExperts
from kbit.ops.modes import cast

IMPLEMENTATION = "kbit"
_OWN_CONFIG = "_config_before_kbit"
_KNOWN_TRAITS = {"has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated"}


def is_llama4(holder: nn.Module) -> bool:
    return type(holder).__name__ == "Llama4TextExperts"


def is_transposed(holder: nn.Module) -> bool:
    """Whether its stacks have the shape (experts, in, out)."""
    return bool(getattr(holder, "is_transposed", False)) or is_llama4(holder)


def stack_names(holder: nn.Module) -> tuple[str, ...]:
    """Of the stacks before and after the activation, or none if it computes something else."""
    traits = {k for k, v in vars(holder).items() if k.startswith(("has_", "is_")) and v is True}
    is_described = hasattr(holder, "_apply_gate") and "has_gate" in vars(holder)
    if not (is_llama4(holder) or is_described) or traits - _KNOWN_TRAITS:
        return ()
    return _names(holder) if all(hasattr(holder, name) for name in _names(holder)) else ()


def _names(holder: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(holder, "has_gate", True) else "up_proj", "down_proj"


def bias_of(holder: nn.Module, stack: str) -> Tensor | None:
    return getattr(holder, f"{stack}_bias") if getattr(holder, "has_bias", False) else None


def activate(holder: Any, x: Tensor) -> Tensor:
    """From rows of the first product to those that the second one takes."""
    if is_llama4(holder):
        gate, up = x.chunk(2, -1)
        return up.mul(holder.act_fn(gate))
    active: Tensor = holder._apply_gate(x) if holder.has_gate else holder.act_fn(x)
    return active


def take_over(holder: Any) -> None:
    """Have `forward`, below, compute it. If that cannot, its own loop is the next best."""
    if _OWN_CONFIG in vars(holder):
        return
    if hasattr(config := getattr(holder, "config", None), "_experts_implementation_internal"):
        holder.config = copy.copy(config)  # other holders share it, and may stay float
        chosen = IMPLEMENTATION if stack_names(holder) else "eager"
        holder.config._experts_implementation_internal = chosen
    if config is not None or is_llama4(holder):
        vars(holder)[_OWN_CONFIG] = config


def hand_back(holder: Any) -> None:
    if (config := vars(holder).pop(_OWN_CONFIG, None)) is not None:
        holder.config = config


def is_taken_over(holder: nn.Module) -> bool:
    stacks = (each for each in holder.children() if isinstance(each, QuantExperts))
    is_upright = all(stack.transposed == is_transposed(holder) for stack in stacks)
    return _OWN_CONFIG in vars(holder) and is_upright


def forward(
    holder: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Nothing here waits for a GPU, unless one of the two stacks is float.

    Rows stay flat until the end, since for one token a view costs about as much as a kernel.
    """
    (first, second), ids = _names(holder), cast(top_k_index, torch.int64).reshape(-1)
    x = activate(holder, _product(holder, first, hidden_states, ids))
    y = _product(holder, second, x, ids)
    if getattr(holder, "has_post_expert_norm", False):
        y = holder._apply_post_expert_norm(y, ids.clamp_max(holder.num_experts - 1))
    y = y.reshape(*top_k_index.shape, y.shape[1])
    weighted = torch.bmm(cast(top_k_weights, y.dtype).unsqueeze(1), y)
    return cast(weighted.squeeze(1), hidden_states.dtype)


def _product(holder: nn.Module, name: str, x: Tensor, ids: Tensor) -> Tensor:
    stack, bias = getattr(holder, name), bias_of(holder, name)
    if isinstance(stack, QuantExperts):
        y: Tensor = stack(x, ids, bias)
        return y
    matrices = (stack.mT if is_transposed(holder) else stack).unbind()

    def product(rows: Tensor, expert: int) -> Tensor:
        return nn.functional.linear(rows, matrices[expert], None if bias is None else bias[expert])

    out = x.new_empty(ids.numel(), len(matrices[0]))
    return by_expert(x, ids, len(matrices), out, product)
