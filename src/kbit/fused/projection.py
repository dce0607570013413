"""One autograd node for a frozen linear layer, its LoRA adapters, and an MLP's activation before it.

It keeps its inputs and the adapters' narrow products. The activation is computed again in the
backward pass, by the kernel that finds its gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from kbit._torch import any_autocast, dropout_by_mask, has_global_hooks, in_forward_mode
from kbit.fused import rows, weights
from kbit.fused.hooks import FLAG, is_plain
from kbit.fused.structure import Unfusable
from kbit.kernels.interface import KERNEL_TYPES
from kbit.kernels.steps import Matrix
from kbit.nn.experts import Adapter
from kbit.ops.matmul import input_gradient
from kbit.ops.modes import is_observed


class Projection(NamedTuple):
    base: nn.Module
    matrix: Matrix
    adapters: Sequence[Adapter]
    dropouts: Sequence[float]
    """For each adapter, the chance that is in force."""

    def dtypes(self, x: Tensor) -> list[torch.dtype]:
        """Those in which the base layer, and then each adapter, multiply."""
        if any_autocast() and torch.is_autocast_enabled(x.device.type):
            return [torch.get_autocast_dtype(x.device.type)] * (1 + len(self.adapters))
        own = vars(self.base).get("compute_dtype") or x.dtype
        return [own, *(adapter.down.dtype for adapter in self.adapters)]


def read_projection(layer: Any) -> Projection:
    """Raises `Unfusable` if calling the layer would run more than its matmuls."""
    base, names = (
        (layer.base_layer, weights.active(layer)) if weights.is_lora(layer) else (layer, [])
    )
    dropouts = [layer.lora_dropout[name] for name in names]
    inner = [base, *dropouts, *(each[n] for n in names for each in (layer.lora_A, layer.lora_B))]
    if has_global_hooks() or not all(map(is_plain, inner)):
        raise Unfusable("it has hooks")
    chances = [getattr(each, "p", 0.0) * each.training for each in dropouts]
    if 1 in chances or not {*map(type, dropouts)} <= {nn.Dropout, nn.Identity}:
        raise Unfusable("its adapters are not plain LoRA")
    return Projection(base, weights.matrix_of(base), weights.adapters_of(layer, names), chances)


def frozen_projection(layer: Any, x: Tensor) -> Projection | None:
    """None unless the layer is of an optimized model, and `project` can take its place for `x`."""
    if FLAG not in vars(layer._modules.get("base_layer", layer)):
        return None
    if is_observed(x) or in_forward_mode() or x.dtype not in KERNEL_TYPES or not x.numel():
        return None
    try:
        found = read_projection(layer)
    except Unfusable:
        return None
    is_trained = any(p is not None and p.requires_grad for p in found.base._parameters.values())
    return None if is_trained or x.shape[-1:] != found.matrix.shape[1:] else found


class _Branch(NamedTuple):
    """What an adapter keeps, in the dtype in which it multiplies."""

    down: Tensor
    up: Tensor
    narrow: Tensor
    mask: Tensor | None


def _branch(adapter: Adapter, dropout: float, dtype: torch.dtype, x: Tensor) -> _Branch:
    down, x, mask = adapter.down.to(dtype), rows.as_rows(x).to(dtype), None
    if dropout:
        x, mask = torch.native_dropout(x, dropout, True)
    return _Branch(down, adapter.up.to(dtype), torch.mm(x, down.T), mask)


def _add_product(total: Tensor, a: Tensor, b: Tensor, factor: float = 1.0) -> None:
    if total.dtype == a.dtype:
        total.addmm_(a, b, alpha=factor)
    else:
        total.add_(torch.mm(a, b), alpha=factor)


def project(
    layer: Projection, x: Tensor, up: Tensor | None = None, curve: rows.Curve = (0, 0)
) -> Tensor:
    """The layer's result for `x`; or with `up`, for the gated activation of the two."""
    dtype, *dtypes = layer.dtypes(x)
    with torch.no_grad():
        given = x if up is None else rows.gated(x, up, curve)
        settings = zip(layer.adapters, layer.dropouts, dtypes, strict=True)
        branches = [_branch(*each, given) for each in settings]

    def multiply() -> Tensor:
        y: Tensor = layer.base.forward(given).detach().contiguous()
        for adapter, branch in zip(layer.adapters, branches, strict=True):
            _add_product(rows.as_rows(y), branch.narrow, branch.up.T, adapter.factor)
        return y

    inputs = x, up, *(each for adapter in layer.adapters for each in adapter[:2])
    if not torch.is_grad_enabled():
        return multiply()
    if up is None:
        return _project(multiply, layer, branches, dtype, curve, *inputs)
    # A checkpoint's recomputation ends as soon as the block's last node has saved its tensors.
    # Nothing needs an MLP's result, so its matmul comes after that, and is then skipped.
    empty = x.new_empty(()).expand(*x.shape[:-1], layer.matrix.shape[0])
    return in_place_of(_project(lambda: empty, layer, branches, dtype, curve, *inputs), multiply)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Callable[[], Tensor], *given: Any) -> Tensor:
        ctx.layer, branches, ctx.dtype, ctx.curve, x, up = given[:6]
        ctx.shape, is_needed = x.shape, branches or up is not None
        ctx.save_for_backward(x if is_needed else None, up, *(t for each in branches for t in each))
        return result()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, up, *saved), layer, grad = ctx.saved_tensors, ctx.layer, rows.as_rows(grad)
        branches = [_Branch(*saved[i : i + 4]) for i in range(0, len(saved), 4)]
        grads: list[Any] = [None] * (2 + 2 * len(branches))
        narrow_grads = []
        for i, (branch, adapter) in enumerate(zip(branches, layer.adapters, strict=True)):
            own, scaled = grad.to(branch.up.dtype), {"beta": 0, "alpha": adapter.factor}
            narrow_grads.append(torch.addmm(branch.narrow, own, branch.up, **scaled))
            grads[3 + 2 * i] = torch.addmm(branch.up, own.T, branch.narrow, **scaled)

        parts = [*zip(branches, narrow_grads, layer.dropouts, strict=True)]
        if up is not None or ctx.needs_input_grad[5]:
            total = input_gradient(grad.to(ctx.dtype), *layer.matrix[:2])
            for branch, narrow_grad, dropout in parts:
                if dropout:
                    total += dropout_by_mask(narrow_grad @ branch.down, branch.mask, dropout)
                else:
                    _add_product(total, narrow_grad, branch.down)
            grads[0] = total.view(ctx.shape)
            if up is not None:
                x, *both = rows.gated_backward(x, up, ctx.curve, total.to(x.dtype))
                grads[:2] = (each.view(ctx.shape) for each in both)

        for i, (branch, narrow_grad, dropout) in enumerate(parts):
            seen = rows.as_rows(x).to(branch.down.dtype)
            seen = dropout_by_mask(seen, branch.mask, dropout) if dropout else seen
            grads[2 + 2 * i] = torch.mm(narrow_grad.T, seen)
        return None, None, None, None, None, *grads


class _InPlaceOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, result: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return result()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


_project: Callable[..., Tensor] = _Project.apply
in_place_of: Callable[[Tensor, Callable[[], Tensor]], Tensor] = _InPlaceOf.apply
"""Call the function without autograd. Its result's gradient goes to the tensor as it is."""
