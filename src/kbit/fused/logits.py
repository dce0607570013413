"""Logits that are computed only if someone reads them.

The model's own code goes on to scale them, shift the labels and take the cross-entropy. Those steps
are noted and then done in chunks, so that no model's loss is written again here.
"""

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kbit._torch import make_wrapper_subclass, tree_map_only, version_of, without_subclass_functions
from kbit.fused.loss import Head, cross_entropy
from kbit.fused.projection import in_place_of
from kbit.fused.rows import refuse_second_order

_METADATA = {"shape", "size", "dim", "ndim", "numel", "__len__", "__hash__", "dtype", "layout"}
_METADATA |= {"device", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_floating_point"}
_METADATA |= {"requires_grad", "grad_fn", "is_leaf", "register_hook"}
_POINTWISE = {"float", "tanh", "mul", "div", "__mul__", "__truediv__", "contiguous"}
_COPIES = {"float", "clone"}  # accelerate and DDP do these to every output of a model

_BYPASSED = (
    "the gradient of an optimized model's own loss does not pass through its logits; "
    "compute the loss yourself, without labels=, or call kbit.optimize(model, enabled=False)"
)


def _is_fsdps(hook: object) -> bool:
    return getattr(getattr(hook, "func", hook), "__module__", "").startswith("torch.distributed")


class Logits(Tensor):
    """An ordinary tensor to whoever reads it, or computes a loss from it."""

    _compute: Callable[[], Tensor] | None
    _computed: Tensor
    _size: Sequence[int]
    _viewed: "Logits | None" = None
    _head: Head | None = None
    _ended: threading.Event
    """Once the model's call has, a caller may change views in place, so they must be real."""

    @classmethod
    def of(cls, head: Head, shape: Sequence[int], like: Tensor, ended: threading.Event) -> "Logits":
        versions = [*map(version_of, head.inputs)]

        def compute() -> Tensor:
            if versions != [*map(version_of, head.inputs)]:
                raise RuntimeError(
                    "the model's head has changed since these logits were made; read them earlier"
                )
            return head.function(*head.inputs).view(shape).detach()

        logits: Logits = _recomputed(cls._blank(shape, like, compute), head.function, *head.inputs)
        logits._head, logits._ended = head, ended
        return logits

    @classmethod
    def _blank(
        cls, shape: Sequence[int], like: Tensor, compute: Callable[[], Tensor]
    ) -> Callable[[], "Logits"]:
        def make() -> Logits:
            logits: Logits = make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
            logits._compute, logits._size = compute, shape
            return logits

        return make

    def _is_pending(self) -> bool:
        return self._compute is not None and (self._viewed is None or self._viewed._is_pending())

    def _real(self) -> Tensor:
        if self._compute is not None:
            is_within = self._head is not None and not self._ended.is_set()
            with without_subclass_functions():
                is_tracked = self.requires_grad
            with torch.inference_mode(False), torch.set_grad_enabled(is_tracked):
                if self._viewed is not None and (is_within or not self._is_pending()):
                    self._computed = self._viewed._real().view(self._size)
                elif self._head and is_within:  # this saves computing it twice
                    self._computed = self._head.function(*self._head.inputs).view(self._size)
                else:
                    self._computed = in_place_of(self, self._compute)
            self._compute = self._head = self._viewed = None
        return self._computed

    def _deferred(self, name: str, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """The result of a call that needs no values."""
        head = None if self._head is None or self._ended.is_set() else self._head
        if head and func is functional.cross_entropy:
            return self._loss(head, *args, **kwargs)
        if kwargs or not all(type(each) in (int, float) for each in args):
            return None
        like, compute = torch.empty(0, dtype=self.dtype, device=self.device), self._compute
        if head and name in ("view", "reshape"):
            shape = func(torch.empty(self.shape, device="meta"), *args).shape
            if shape[-1:] != self.shape[-1:]:
                return None
            (view := self.of(head, shape, like, self._ended))._viewed = self
            return view
        if name not in (_POINTWISE if head else _COPIES) or compute is None:
            return None
        if (result := func(like, *args)) is like:
            return self
        if head:
            head = head.then(lambda x: func(x, *args), name == "float")
            return self.of(head, self.shape, result, self._ended)
        return in_place_of(self, self._blank(self.shape, result, lambda: func(compute())))

    def _loss(
        self, head: Head, labels: Tensor, ignore_index: int, reduction: str, **others: Any
    ) -> Tensor | None:
        is_usual = not others.pop("label_smoothing") and all(v is None for v in others.values())
        fits = self.ndim == 2 and (labels.shape, labels.dtype) == (self.shape[:1], torch.int64)
        if not (is_usual and fits and reduction in ("mean", "sum")):
            return None
        return cross_entropy(head, self.shape[1], labels, ignore_index, reduction == "mean")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first, kwargs = getattr(func, "__name__", ""), args and args[0], kwargs or {}
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if isinstance(first, cls):
            watches = name == "retain_grad" or (name == "register_hook" and not _is_fsdps(args[1]))
            if watches and (first._head is None or first._ended.is_set()):
                warnings.warn(_BYPASSED, stacklevel=3)
            if first._is_pending() and not watches:
                if name in _METADATA:
                    with without_subclass_functions():
                        return func(*args, **kwargs)
                if (result := first._deferred(name, func, args[1:], kwargs)) is not None:
                    return result
        args, kwargs = tree_map_only(cls, cls._real, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda each: each._real().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)


class _Recomputed(torch.autograd.Function):
    """Its backward pass runs only for a loss of the caller's own."""

    @staticmethod
    def forward(ctx: Any, result: Callable[[], Tensor], function: Any, *inputs: Tensor) -> Tensor:
        ctx.function = function
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        return result()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True)
        leaves = [each.detach().requires_grad_(need) for each, need in pairs]
        with torch.enable_grad():
            logits = ctx.function(*leaves)
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        torch.autograd.backward(logits, grad.reshape(logits.shape), inputs=wanted)
        return None, None, *(leaf.grad for leaf in leaves)


_recomputed: Callable[..., Any] = _Recomputed.apply
