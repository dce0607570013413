"""Causal attention over a prompt on a CPU, in the place of PyTorch's.

The queries carry the mark, so the model's own code still decides on masks, scale and grouping.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kbit._torch import any_autocast, without_subclass_functions
from kbit.kernels import dispatch
from kbit.kernels.steps import Prefill
from kbit.ops.modes import is_observed

_FEWEST_TOKENS = 32
_OPTIONS = {"attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"}


def marked(q: Tensor) -> Tensor:
    """`q` is (batch, heads, tokens, head size)."""
    is_plain = q.is_cpu and q.dtype == torch.float32 and not q.requires_grad
    suits = is_plain and q.shape[2] >= _FEWEST_TOKENS
    return q.as_subclass(_Queries) if suits else q


class _Queries(Tensor):
    """Any other function of them gives a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        with without_subclass_functions():
            if func is not scaled_dot_product_attention or not _suits(args, options):
                return func(*args, **options)
            q, k, v = args
            batch, heads, tokens, size = q.shape
            scale = size**-0.5 if options.get("scale") is None else options["scale"]
            out = k.new_empty(batch, tokens, heads, size)
            dispatch.run_step(Prefill(q.detach(), k, v, scale, out))
            return out.transpose(1, 2)


def _suits(args: Any, options: dict[str, Any]) -> bool:
    if len(args) != 3 or not options.keys() <= _OPTIONS or any_autocast():
        return False
    if (
        options.get("attn_mask") is not None
        or options.get("dropout_p")
        or not options.get("is_causal")
    ):
        return False
    q, k, v = args
    if is_observed(k) or is_observed(v) or k.shape != v.shape or k.dim() != 4:
        return False
    (batch, heads, *rest), kv_heads = q.shape, k.shape[1]
    is_grouped = heads == kv_heads or (options.get("enable_gqa") and heads % kv_heads == 0)
    kinds = {(each.dtype, each.device, each.stride(3), each.requires_grad) for each in args}
    return (
        bool(is_grouped)
        and k.shape == (batch, kv_heads, *rest)
        and kinds == {(q.dtype, q.device, 1, False)}
    )
