"""One autograd node for a frozen linear layer, its LoRA adapters, and an activation before it.

It keeps its inputs and the adapters' narrow products. The activation is computed again in the
backward pass, by the kernel that finds its gradient. A short step is bound by this file's Python,
in which even a cast that does nothing counts.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from kbit._torch import dropout_by_mask, has_global_hooks, in_forward_mode, quick_apply, version_of
from kbit.fused import rows, weights
from kbit.fused.hooks import FLAG, is_plain
from kbit.fused.structure import Unfusable
from kbit.kernels.interface import KERNEL_TYPES
from kbit.kernels.steps import Matrix
from kbit.nn.experts import Adapter
from kbit.ops.matmul import input_gradient
from kbit.ops.modes import cast, is_observed


class Projection(NamedTuple):
    base: nn.Module
    matrix: Matrix
    adapters: Sequence[Adapter]
    dropouts: Sequence[float]
    """For each adapter, the chance that is in force."""

    def dtypes(self, x: Tensor) -> list[torch.dtype]:
        """Those in which the base layer, and then each adapter, multiply."""
        if torch.is_autocast_enabled(kind := x.device.type):
            return [torch.get_autocast_dtype(kind)] * (1 + len(self.adapters))
        own = vars(self.base).get("compute_dtype") or x.dtype
        return [own, *(adapter.down.dtype for adapter in self.adapters)]


def read_projection(layer: Any) -> Projection:
    """Raises `Unfusable` if calling the layer would run more than its matmuls."""
    parts, chances = layer._modules, []
    base, names = (
        (parts["base_layer"], weights.active(layer)) if weights.is_lora(layer) else (layer, [])
    )
    inner = [base]
    for name in names:
        dropout = parts["lora_dropout"]._modules[name]
        inner += dropout, parts["lora_A"]._modules[name], parts["lora_B"]._modules[name]
        chances.append(dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0)
        if chances[-1] == 1 or type(dropout) not in (nn.Dropout, nn.Identity):
            raise Unfusable("its adapters are not plain LoRA")
    if has_global_hooks() or not all(map(is_plain, inner)):
        raise Unfusable("it has hooks")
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
    for parameter in found.base._parameters.values():
        if parameter is not None and parameter.requires_grad:
            return None
    return found if x.shape[-1:] == found.matrix.shape[1:] else None


def project(
    layer: Projection, x: Tensor, up: Tensor | None = None, curve: rows.Curve = (0, 0)
) -> Tensor:
    """The layer's result for `x`; or with `up`, for the gated activation of the two."""
    call = _Call(layer, x, curve)
    if not torch.is_grad_enabled():
        return call.finish(*call.begin(x, up)[1:])
    inputs = x, up, *call.adapters.matrices
    if up is None:
        return _project(call, None, *inputs)
    # A checkpoint's recomputation ends as soon as the block's last node has saved its tensors.
    # Nothing needs an MLP's result, so its matmul comes after that, and is then skipped.
    begun: list[Any] = []
    return in_place_of(_project(call, begun, *inputs), lambda: call.finish(*begun))


def _add_product(total: Tensor, a: Tensor, b: Tensor, factor: float = 1.0) -> None:
    if total.dtype is a.dtype:
        total.addmm_(a, b, alpha=factor)
    else:
        total.add_(torch.mm(a, b), alpha=factor)


class Adapters:
    """Autograd does not save their matrices, so that no hook copies or offloads them."""

    def __init__(self, adapters: Iterable[Adapter]) -> None:
        self.matrices = [matrix for adapter in adapters for matrix in adapter[:2]]
        self._versions = [*map(version_of, self.matrices)]

    def check_unchanged(self) -> None:
        if self._versions != [*map(version_of, self.matrices)]:
            raise RuntimeError("an adapter was modified in place before the backward pass")


class _Call:
    """It holds no activation, so that a checkpoint can free them all."""

    def __init__(self, layer: Projection, x: Tensor, curve: rows.Curve) -> None:
        self.layer, self.shape, self.curve = layer, x.shape, curve
        self.dtype, *dtypes = layer.dtypes(x)
        self.branches = [*zip(layer.adapters, layer.dropouts, dtypes, strict=True)]
        self.adapters = Adapters(layer.adapters)

    def begin(self, x: Tensor, up: Tensor | None) -> tuple[list[Any], Tensor, list[Any]]:
        """What the backward pass needs, and the two arguments of `finish`."""
        given = rows.as_rows(x if up is None else rows.gated(x, up, self.curve))
        branches: list[Tensor | None] = []
        for adapter, dropout, dtype in self.branches:
            seen, mask = cast(given, dtype), None
            if dropout:
                seen, mask = torch.native_dropout(seen, dropout, True)
            branches += linear(seen, cast(adapter.down, dtype)), mask
        inputs = [x, up] if up is not None else [given if branches else None, None]
        return inputs + branches, given, branches[::2]

    def finish(self, given: Tensor, narrows: list[Tensor]) -> Tensor:
        y: Tensor = self.layer.base.forward(given)
        for adapter, narrow in zip(self.layer.adapters, narrows, strict=True):
            _add_product(y, narrow, cast(adapter.up, narrow.dtype).t(), adapter.factor)
        return y.view(*self.shape[:-1], -1).detach()  # or a change in place would be forbidden

    def backward(self, grad: Tensor, saved: Sequence[Any], needs_input: bool) -> list[Any]:
        """The gradients of `x`, of `up`, and of each adapter's two matrices."""
        self.adapters.check_unchanged()
        x, up, *kept = saved
        grad, total, up_grad = rows.as_rows(grad), None, None
        if needs_input or up is not None:
            total = input_gradient(cast(grad, self.dtype), *self.layer.matrix[:2])
        waiting = []  # for `x`, which is known again only after the activation's gradient
        for branch, narrow, mask in zip(self.branches, kept[::2], kept[1::2], strict=True):
            (a, b, factor), dropout, dtype = branch
            own_grad, b = cast(grad, dtype), cast(b, dtype)
            # With a beta of 0, the first operand only gives the shape.
            b_grad = torch.addmm(b, own_grad.t(), narrow, beta=0, alpha=factor)
            narrow_grad = torch.addmm(narrow, own_grad, b, beta=0, alpha=factor)
            waiting.append((narrow_grad, mask, dropout, b_grad))
            if total is not None and dropout:
                total += dropout_by_mask(torch.mm(narrow_grad, cast(a, dtype)), mask, dropout)
            elif total is not None:
                _add_product(total, narrow_grad, cast(a, dtype))
        if total is not None and up is not None:
            x, total, up_grad = rows.gated_backward(x, up, self.curve, cast(total, x.dtype))
        grads = [None if each is None else each.view(self.shape) for each in (total, up_grad)]
        for narrow_grad, mask, dropout, b_grad in waiting:
            seen = cast(x, narrow_grad.dtype)
            seen = dropout_by_mask(seen, mask, dropout) if dropout else seen
            grads += torch.mm(narrow_grad.t(), seen), b_grad
        return grads


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, begun: Any, x: Tensor, up: Any, *_: Tensor) -> Tensor:
        """If `begun` is a list, it gets the arguments for `finish`, and the result is a blank."""
        ctx.call, (kept, given, narrows) = call, call.begin(x, up)
        ctx.save_for_backward(*kept)
        if begun is None:
            return call.finish(given, narrows)
        begun += given, narrows
        return x.new_empty_strided((*x.shape[:-1], call.layer.matrix.shape[0]), [0] * x.dim())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows.refuse_second_order()
        return None, None, *ctx.call.backward(grad, ctx.saved_tensors, ctx.needs_input_grad[2])


class _InPlaceOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, result: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return result()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


_project: Callable[..., Tensor] = quick_apply(_Project)
in_place_of: Callable[[Tensor, Callable[[], Tensor]], Tensor] = quick_apply(_InPlaceOf)
"""Call the function without autograd. Its result's gradient goes to the tensor as it is."""
