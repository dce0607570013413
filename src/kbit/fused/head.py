"""Have a language model's head give `Logits` when the model is called with labels."""

import functools
import itertools
import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from kbit._torch import in_forward_mode, is_managed_by_fsdp
from kbit.formats.activations import WEIGHT_ONLY
from kbit.fused.hooks import FLAG, is_plain
from kbit.fused.logits import Logits
from kbit.fused.loss import Head
from kbit.fused.projection import Projection, read_projection
from kbit.fused.rows import as_rows
from kbit.fused.structure import Unfusable
from kbit.kernels.interface import KERNEL_TYPES
from kbit.ops.matmul import linear_on_parts
from kbit.ops.modes import is_observed


def wrap_forward(kind: Any) -> None:
    """In the class: peft bypasses a model's hooks, and accelerate rebinds its own `forward`."""
    if hasattr(original := kind.forward, FLAG):
        return

    @functools.wraps(original)
    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or kwargs.get("labels") is None or FLAG not in vars(model):
            return original(model, *args, **kwargs)
        try:
            deferral = _Deferral(*read_head(model))
        except Unfusable:
            return original(model, *args, **kwargs)
        with (
            deferral.layer.register_forward_pre_hook(deferral.withhold),
            deferral.layer.register_forward_hook(deferral.replace),
        ):
            output = original(model, *args, **kwargs)
        deferral.ended.set()
        return output

    vars(forward)[FLAG] = True
    kind.forward = forward


def read_head(model: Any) -> tuple[nn.Module, Projection]:
    """The module that the model calls, and what that computes."""
    outer = inner = model.get_output_embeddings()
    if outer is None:
        raise Unfusable("it has no language model's head")
    if type(outer).__name__ == "ModulesToSaveWrapper":
        copies, names = outer.modules_to_save, outer.active_adapters
        is_copy = names and not outer.disable_adapters and all(name in copies for name in names)
        inner = copies[names[0]] if is_copy else outer.original_module
    if not all(map(is_plain, outer.modules())):
        raise Unfusable("its head has hooks")
    if any((projection := read_projection(inner)).dropouts):
        raise Unfusable("an adapter on its head has dropout")
    return outer, projection


class _Deferral:
    """The head runs on no rows, which shows the dtype of its result."""

    def __init__(self, layer: nn.Module, projection: Projection) -> None:
        self.layer, self._projection, self.ended = layer, projection, threading.Event()
        self._thread, self._inputs = threading.get_ident(), list[Tensor]()

    def withhold(self, _: nn.Module, args: tuple[Any, ...]) -> Tensor | None:
        if threading.get_ident() != self._thread or len(args) != 1 or in_forward_mode():
            return None
        x = args[0]
        if is_observed(x) or x.dtype not in KERNEL_TYPES or x.dim() < 2 or not x.numel():
            return None
        self._inputs.append(x)
        return as_rows(x.detach())[:0]

    def replace(self, _: nn.Module, args: tuple[Any, ...], like: Tensor) -> Tensor | None:
        if threading.get_ident() != self._thread or not self._inputs:
            return None
        x, like = self._inputs.pop(), like.detach()
        head = _head(self._projection, as_rows(x), like.dtype)
        return Logits.of(head, (*x.shape[:-1], like.shape[-1]), like, self.ended)


def _head(layer: Projection, hidden: Tensor, result_dtype: torch.dtype) -> Head:
    """It has copies of the weights that a step of training, or FSDP, would change under it."""
    (spec, parts, bias), (dtype, *dtypes) = layer.matrix, layer.dtypes(hidden)
    is_fleeting, factors = is_managed_by_fsdp(layer.base), [each.factor for each in layer.adapters]
    how = getattr(layer.base, "_activations", WEIGHT_ONLY)
    how = how if how.int8 == "fp8" else WEIGHT_ONLY

    def kept(tensor: Tensor, dtype: torch.dtype, is_merged_into: bool = False) -> Tensor:
        if tensor.requires_grad:
            return tensor.to(dtype, copy=True)
        return tensor.detach().to(dtype, copy=is_fleeting or is_merged_into)

    pairs = zip(layer.adapters, dtypes, strict=True)
    adapters = [kept(matrix, own) for adapter, own in pairs for matrix in adapter[:2]]
    weight = [kept(p, p.dtype) if spec else kept(p, dtype, bool(adapters)) for p in parts]
    biases = [] if bias is None else [kept(bias, dtype)]
    count = len(weight)

    def function(x: Tensor, *tensors: Tensor) -> Tensor:
        given = iter(tensors)
        branches = [(factor, next(given), next(given)) for factor in factors]
        own, bias = [*itertools.islice(given, count)], next(given, None)
        with torch.autocast(x.device.type, enabled=False):
            if spec:
                y = linear_on_parts(x.to(dtype), spec, own, bias, how)
            else:
                y = nn.functional.linear(x.to(dtype), own[0], bias)
            for factor, down, up in branches:
                y = y + x.to(down.dtype) @ down.T @ up.T * factor
        return y.to(result_dtype)

    return Head(function, [hidden, *adapters, *weight, *biases])
