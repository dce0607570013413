"""A stand-in for the dense weight, for code that reaches past a layer's `forward`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kbit._torch import (
    is_mutating,
    make_wrapper_subclass,
    tree_map_only,
    without_subclass_functions,
)

READ_ONLY = "a quantized layer's weight is read-only; load a state dict, or use kbit.merge_lora"
_MAY_COPY = (torch.ops.aten.to.dtype, torch.ops.aten.to.device, torch.ops.aten.to.dtype_layout)
_MATMULS = torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__
_TRANSPOSES = Tensor.t, torch.t, Tensor.T.__get__, Tensor.mT.__get__  # type: ignore[attr-defined]


class Shortcuts(NamedTuple):
    """How to use a matrix of shape (out, in) without decoding all of it."""

    multiply: Callable[[Tensor, Tensor | None], Tensor]
    look_up: Callable[[Tensor], Tensor] | None = None
    transposed: bool = False


class LazyWeight(Tensor):
    """Has the weight's shape, dtype and device, and dequantizes it when an operator reads it.

    Models often look only at `layer.weight.dtype`, which should cost nothing.
    """

    _decode: Callable[[], Tensor]
    _like: Tensor
    _shortcuts: Shortcuts | None
    _sources: Sequence[Tensor] = ()  # mapped from files, if it is put together from those
    _is_hf_initialized = True  # or transformers would fill it with random numbers

    @staticmethod
    def __new__(
        cls,
        decode: Callable[[], Tensor],
        like: Tensor,
        device: torch.device,
        shortcuts: Shortcuts | None = None,
    ) -> "LazyWeight":
        """`like` is a meta tensor with the shape, strides and dtype of what `decode` returns."""
        self = make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        self._decode, self._like, self._shortcuts = decode, like, shortcuts
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (product := _by_shortcut(func, args, kwargs or {})) is not None:
            return product
        name = getattr(func, "__name__", "")
        is_write = name == "__setitem__" or (name == "__set__" and args[1] is not False)
        if is_write and isinstance(args[0], LazyWeight):  # `requires_grad = False` is no change
            raise RuntimeError(READ_ONLY)
        if name in ("numpy", "tolist", "__array__", "__repr__", "__deepcopy__", "__reduce_ex__"):
            args = args[0]._decode(), *args[1:]  # these read memory, with no operator
        with without_subclass_functions():
            result = func(*args, **(kwargs or {}))
        if func in _TRANSPOSES and (known := args[0]._shortcuts):
            result._shortcuts = known._replace(transposed=not known.transposed)
        return result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Views stay read-only, or a write to one would be lost in silence.
        if func.is_view and func not in _MAY_COPY:
            base, *rest = args
            like = func(base._like, *rest, **kwargs)
            if isinstance(like, Tensor):
                with torch.inference_mode(base.is_inference()):  # a view shares its base's kind
                    return cls(lambda: func(base._decode(), *rest, **kwargs), like, base.device)
        if is_mutating(func) and isinstance(kwargs.get("out", args[0]), LazyWeight):
            raise RuntimeError(READ_ONLY)
        args, kwargs = tree_map_only(LazyWeight, lambda lazy: lazy._decode(), (args, kwargs))
        return func(*args, **kwargs)


def decoded(tensor: Tensor) -> Tensor:
    """For values that are about to be read several times."""
    return tensor._decode() if isinstance(tensor, LazyWeight) else tensor


def _by_shortcut(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    known: Shortcuts | None = getattr(args[1], "_shortcuts", None) if len(args) > 1 else None
    if known is None or isinstance(x := args[0], LazyWeight):
        return None
    if func is nn.functional.embedding:
        is_plain = not known.transposed and kwargs.get("max_norm") is None
        return known.look_up(x) if known.look_up and is_plain else None
    is_product = func in _MATMULS if known.transposed else func is nn.functional.linear
    if is_product and kwargs.keys() <= {"bias"}:
        return known.multiply(x, args[2] if len(args) > 2 else kwargs.get("bias"))
    return None
