"""Fused forward methods for norms and MLPs, which serve prompts and any other call of the model.

The model's own code calls them, so hooks, hidden states and any cache or mask still work.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kbit.fused.blocks import NormKind
from kbit.kernels import dispatch
from kbit.kernels.interface import KERNEL_TYPES
from kbit.kernels.steps import AddNorm, Gate, Step
from kbit.ops.modes import is_observed, needs_gradient


def fuse_norm(norm: nn.Module, kind: NormKind) -> None:
    vars(norm)["forward"] = functools.partial(_norm, norm, type(norm).forward, *kind)


def fuse_mlp(mlp: nn.Module, activation: nn.Module, curve: tuple[float, float]) -> None:
    vars(mlp)["forward"] = functools.partial(_mlp, mlp, type(mlp).forward, activation, curve)


def _is_fused(forward: object) -> bool:
    return getattr(forward, "func", None) in (_norm, _mlp)


def unfuse(module: nn.Module) -> None:
    if _is_fused(vars(module).get("forward")):
        del module.forward


def own_forward(module: nn.Module) -> bool:
    """Whether its forward method is that of its class, or a fused one that does the same."""
    forward = vars(module).get("forward")
    return forward is None or _is_fused(forward)


def has_hooks(module: nn.Module) -> bool:
    """Not those that transformers leaves behind when it has been asked for hidden states."""
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    return any(getattr(h, "__module__", "") != "transformers.utils.output_capturing" for h in hooks)


def _suits(x: Tensor, other: Tensor) -> bool:
    if is_observed(x, other) or needs_gradient(x, other) or not x.numel():
        return False
    alike = (x.dtype, x.device, x.shape[-1]) == (other.dtype, other.device, other.shape[-1])
    return alike and x.dtype in KERNEL_TYPES and x.stride(-1) == other.stride(-1) == 1


def _result(x: Tensor, step: Callable[[Tensor], Step]) -> Tensor:
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    planned = step(out.view(-1, x.shape[-1]))
    for run in dispatch.plan_step(planned):
        run()
    return out


def _input(module: Any, probed: object, args: Any, kwargs: Any) -> Tensor | None:
    """None unless it is the usual call, and the class still has the method that was probed."""
    return args[0] if len(args) == 1 and not kwargs and type(module).forward is probed else None


def _norm(
    module: Any, probed: Any, eps_name: str, offset: float, /, *args: Any, **kwargs: Any
) -> Any:
    x = _input(module, probed, args, kwargs)
    if x is None or "weight" not in module._parameters or not _suits(x, module.weight):
        return type(module).forward(module, *args, **kwargs)
    norm = NormKind(eps_name, offset).of(module)
    return _result(x, lambda out: AddNorm(x.contiguous().view(out.shape), norm, out))


def _mlp(
    module: Any, probed: Any, activation: Any, curve: Any, /, *args: Any, **kwargs: Any
) -> Any:
    x, children = _input(module, probed, args, kwargs), module._modules
    if x is None or is_observed(x) or activation not in children.values():
        return type(module).forward(module, *args, **kwargs)
    if "gate_up_proj" in children:
        gate, up = children["gate_up_proj"](x).chunk(2, -1)
    else:
        gate, up = children["gate_proj"](x), children["up_proj"](x)
    if _suits(gate, up) and own_forward(activation) and not has_hooks(activation):
        rows = gate.reshape(-1, gate.shape[-1]), up.reshape(-1, gate.shape[-1])
        return children["down_proj"](_result(gate, lambda out: Gate(*rows, curve, out)))
    return children["down_proj"](activation(gate) * up)
