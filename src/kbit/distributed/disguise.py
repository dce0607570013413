"""Get integer parameters through the FSDP2 of PyTorch before 2.13.

That cannot shard one, and its mixed precision casts every parameter. So each passes for float32,
and gives its true bytes to FSDP2's all-gather extension. In a forward pass it is plain again.
"""

from typing import Any

import torch
from torch import Tensor

from kbit._torch import (
    FSDP_SHARDS_INTEGERS,
    is_sharded,
    local,
    make_wrapper_subclass,
    no_torch_function,
    tree_map_only,
)
from kbit.distributed import dtensor
from kbit.formats.blocks import ceil_div

NEEDED = not FSDP_SHARDS_INTEGERS

# What FSDP2 and `nn.Module` do to a parameter. None of it computes with the values.
_MOVES = frozenset(
    {"alias", "as_strided", "detach", "slice", "split", "view", "new_empty", "new_zeros"}
    | {"_pin_memory", "_to_copy", "clone", "copy_", "empty_like", "is_pinned"}
)
_OWN_DTYPE = None, torch.float32


class Disguised(Tensor):
    _bits: Tensor
    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls, bits: Tensor) -> "Disguised":
        layout = bits.shape, bits.stride(), bits.storage_offset()
        self = make_wrapper_subclass(cls, *layout, dtype=torch.float32, device=bits.device)
        self._bits = bits
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, dict(kwargs or {})
        casts = func is torch.ops.aten.view.dtype or kwargs.pop("dtype", None) not in _OWN_DTYPE
        plain = tree_map_only(cls, reveal, args)
        if name not in _MOVES or casts or (name == "copy_" and plain[0].dtype != plain[1].dtype):
            raise RuntimeError(
                f"{name} cannot take a packed weight that awaits FSDP2; "
                "after kbit.make_shardable, call fully_shard before using the model"
            )
        result = func(*plain, **kwargs)
        return args[0] if name == "copy_" else tree_map_only(Tensor, cls, result)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "data":  # which is how a parameter is moved
            self._bits = value._bits

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Disguised({self._bits})"

    def fsdp_pre_all_gather(
        self, mesh: Any, size: torch.Size, stride: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor], None]:
        short = ceil_div(size[0], mesh.size()) - len(self._bits)
        return (torch.nn.functional.pad(self._bits, (0, short)) if short else self._bits,), None

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], metadata: None, dtype: torch.dtype, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[()]]:
        """A later call's `out` is a view of `gathered`, and so is filled already."""
        return gathered[0], ()


def is_disguised(tensor: Tensor) -> bool:
    return isinstance(local(tensor), Disguised)


def disguise(tensor: Tensor) -> Tensor:
    return _with_shard(tensor, Disguised(local(reveal(tensor)).detach()))


def reveal(tensor: Tensor) -> Tensor:
    """The integers, in the same memory. Any other tensor is returned as it is."""
    shard = local(tensor)
    return _with_shard(tensor, shard._bits) if isinstance(shard, Disguised) else tensor


def _with_shard(tensor: Tensor, shard: Tensor) -> Tensor:
    return dtensor.spread_like(tensor, shard, tensor.shape) if is_sharded(tensor) else shard
