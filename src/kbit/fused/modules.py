"""Fused forward methods for norms and MLPs, which serve prompts, training and any other call.

The model's own code calls them, so hooks, hidden states and any cache or mask still work.
"""

import functools
import inspect
from typing import Any

from torch import Tensor, nn

from kbit.fused import rows
from kbit.fused.blocks import NormKind
from kbit.fused.hooks import is_fused, is_plain
from kbit.fused.projection import frozen_projection, project
from kbit.fused.structure import MLP_PARTS
from kbit.ops.modes import is_observed, needs_gradient


def fuse_norm(norm: nn.Module, kind: NormKind) -> None:
    vars(norm)["forward"] = functools.partial(_norm, norm, type(norm).forward, *kind)


def fuse_mlp(mlp: nn.Module, activation: nn.Module, curve: tuple[float, float]) -> None:
    vars(mlp)["forward"] = functools.partial(_mlp, mlp, type(mlp).forward, activation, curve)


def unfuse(module: nn.Module) -> None:
    if is_fused(vars(module).get("forward")):
        del module.forward


def knows_of_training(module: nn.Module) -> bool:
    """The probe ran in evaluation mode, and so saw no dropout."""
    is_asked = "training" in inspect.unwrap(type(module).forward).__code__.co_names
    return is_asked or not MLP_PARTS.issuperset(module._modules)


def _input(module: Any, probed: object, args: Any, kwargs: Any) -> Tensor | None:
    """None unless it is the usual call, and the class still has the method that was probed."""
    if type(module).forward is not probed or (module.training and knows_of_training(module)):
        return None
    return args[0] if len(args) == 1 and not kwargs else None


def _norm(
    module: Any, probed: Any, eps_name: str, offset: float, /, *args: Any, **kwargs: Any
) -> Any:
    x, weight = _input(module, probed, args, kwargs), module._parameters.get("weight")
    if x is None or weight is None or not rows.suits(x, weight) or needs_gradient(weight, None):
        return type(module).forward(module, *args, **kwargs)
    return rows.normed(x, NormKind(eps_name, offset).of(module))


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
    down = children["down_proj"]
    if rows.suits(gate, up) and is_plain(activation):
        if not needs_gradient(gate, up):
            return down(rows.gated(gate, up, curve))
        if is_plain(down) and (projection := frozen_projection(down, gate)):
            return project(projection, gate, up, curve)
    return down(activation(gate) * up)
