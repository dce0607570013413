"""A fused rotary embedding within the model's own attention, which still sees to masks and caches.

Attention calls a function of its file by name. Replacing that would touch every model in the
process, so an optimized model runs the same code with another meaning for that one name.
"""

import functools
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from kbit._torch import quick_apply, version_of
from kbit.fused import prefill, rows
from kbit.fused.surrogate import noise
from kbit.kernels import dispatch
from kbit.kernels.reference.steps import run_step
from kbit.kernels.steps import Rotate
from kbit.ops.modes import is_lazy, is_observed, needs_gradient, readable

_NAME = "apply_rotary_pos_emb"


def fuse_rotary(attention: nn.Module) -> None:
    vars(attention)["forward"] = functools.partial(attend, attention)


def attend(attention: Any, /, *args: Any, **kwargs: Any) -> Any:
    forward = type(attention).forward
    if not is_compiling():
        kind = getattr(vars(attention).get("config"), "_attn_implementation", None)
        forward = _rebound(forward, kind == "sdpa")
    return forward(attention, *args, **kwargs)


def _rebound(function: Any, is_sdpa: bool) -> Any:
    """A copy that calls `_rotate`, within copies of its decorators."""
    if not isinstance(function, FunctionType):
        return function
    names, cells = function.__globals__, function.__closure__ or ()
    if inner := getattr(function, "__wrapped__", None):
        cells = tuple(
            CellType(_rebound(inner, is_sdpa)) if c == CellType(inner) else c for c in cells
        )
    elif _NAME in names:
        names = names | {_NAME: functools.partial(_rotate, names[_NAME], is_sdpa)}
    copy = FunctionType(function.__code__, names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _rotate(original: Any, is_sdpa: bool, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 4 or kwargs or not _suits(*args):
        return original(*args, **kwargs)
    q, k, cos, sin = args
    if not _agrees(original, q.shape[3], cos.shape[2]):
        return original(*args)
    tables = vars(cos).setdefault("_kbit_turns", {})  # all blocks share one
    if (key := (sin, version_of(cos), version_of(sin))) not in tables:
        tables[key] = torch.stack([cos.float(), sin.float()], 2).contiguous()
    if needs_gradient(q, k):
        q, k = _with_gradient(tables[key], q, k)
    else:
        q, k = _turned(q, tables[key], False), _turned(k, tables[key], False)
    return prefill.marked(q) if is_sdpa else q, k


def _suits(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if is_observed(cos, sin) or needs_gradient(cos, sin) or not rows.suits(q, k):
        return False
    if (q.ndim, k.ndim, cos.ndim) != (4, 4, 3):
        return False
    # Under autocast, attention would round a wider result anyway.
    is_alike = cos.dtype == q.dtype or torch.is_autocast_enabled(q.device.type)
    fits = cos.shape[:2] in {q.shape[::2], (1, q.shape[2])} and k.shape[::2] == q.shape[::2]
    return is_alike and fits and (sin.shape, sin.device) == (cos.shape, q.device)


@functools.lru_cache(64)
def _agrees(original: Any, head_size: int, size: int) -> bool:
    """Some models pair a head's values in another way."""
    x, turns = noise(0, 2, 3, 2, head_size), noise(1, 2, 3, 2, size)
    try:
        run_step(Rotate(x, turns, False, out := torch.empty_like(x)))
        both = original(*[x.transpose(1, 2)] * 2, *turns.unbind(2))
        return all(torch.allclose(each.transpose(1, 2), out, atol=1e-5) for each in both)
    except (RuntimeError, ValueError):  # of shapes that do not fit
        return False


def _turned(x: Tensor, turns: Tensor, backward: bool) -> Tensor:
    """Heads come before tokens in the shape, and after them in the result's memory."""
    x = (x if x.stride(3) == 1 and not is_lazy(x) else readable(x)).transpose(1, 2)
    dispatch.run_step(Rotate(x, turns, backward, out := x.new_empty(x.shape)))
    return out.transpose(1, 2).detach()  # or autograd would forbid changing it in place


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, turns: Tensor, *both: Tensor) -> tuple[Tensor, ...]:
        ctx.turns = turns
        return tuple(_turned(x, turns, False) for x in both)

    @staticmethod
    def backward(ctx: Any, *both: Tensor) -> tuple[Tensor | None, ...]:
        rows.refuse_second_order()
        return None, *(_turned(grad, ctx.turns, True) for grad in both)


_with_gradient: Callable[..., tuple[Tensor, Tensor]] = quick_apply(_Rotate)
