"""A stand-in for the dense weight, for code that reaches past a layer's `forward`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kbit.formats import QuantizedTensor

_READ_ONLY = "a quantized layer's weight is read-only; load a state dict, or quantize a new layer"


class LazyWeight(Tensor):
    """Has the weight's shape, dtype and device, and dequantizes it when an operator reads it.

    Models often look only at `layer.weight.dtype`, which should cost nothing.
    """

    _source: QuantizedTensor

    @staticmethod
    def __new__(cls, source: QuantizedTensor) -> "LazyWeight":
        self = Tensor._make_wrapper_subclass(
            cls, source.shape, dtype=source.dtype, device=source.device
        )
        self._source = source
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__setitem__", "__set__") and isinstance(args[0], cls):
            raise RuntimeError(_READ_ONLY)
        if name in ("numpy", "tolist", "__array__", "__repr__", "__deepcopy__", "__reduce_ex__"):
            args = args[0]._source.dequantize(), *args[1:]  # these read memory, with no operator
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:
            return cls(args[0]._source)
        kwargs = kwargs or {}
        if func._schema.is_mutable and isinstance(kwargs.get("out", args[0]), cls):
            raise RuntimeError(_READ_ONLY)
        args, kwargs = tree_map_only(cls, lambda lazy: lazy._source.dequantize(), (args, kwargs))
        return func(*args, **kwargs)
