"""`Params4bit`, the parameter that quantizes itself when it is moved."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit.formats import Format
from kbit.functional import QuantState, quantize_4bit
from kbit.functional.quant_state import join, map_state


class Params4bit(nn.Parameter):
    """A float weight until it is moved to a device, even from CPU to CPU; then packed codes.

    Once packed, no cast changes it. Libraries rebuild one as `Params4bit(data, **old.__dict__)`,
    so each attribute is also an argument, and unknown arguments are ignored.
    """

    blocksize: int
    compress_statistics: bool
    quant_type: str
    quant_state: QuantState | None
    quant_storage: torch.dtype
    bnb_quantized: bool
    module: Any

    def __new__(
        cls,
        data: Tensor | None = None,
        requires_grad: bool = False,
        quant_state: QuantState | None = None,
        blocksize: int | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        module: nn.Module | None = None,
        bnb_quantized: bool = False,
        **kwargs: Any,
    ) -> "Params4bit":
        data = torch.empty(0) if data is None else data.detach()
        self = Tensor._make_subclass(cls, data, requires_grad)
        self.blocksize = Format(quant_type, blocksize).block_size
        self.compress_statistics = compress_statistics
        self.quant_type = quant_type
        self.quant_state = quant_state
        self.quant_storage = quant_storage
        # A state may be stale and the data float again, so only integer data implies the flag.
        self.bnb_quantized = bnb_quantized or bool(quant_state and not data.is_floating_point())
        self.module = module
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`__new__` has done it all."""

    @classmethod
    def from_prequantized(
        cls,
        data: Tensor,
        quantized_stats: Mapping[str, Any],
        requires_grad: bool = False,
        device: Device = "cuda",
        module: nn.Module | None = None,
        **kwargs: Any,
    ) -> "Params4bit":
        """Wrap a checkpoint's packed codes and the entries that go with them."""
        data, state = data.to(device), QuantState.from_dict(quantized_stats, device)
        join(data, state)  # raises if the two do not fit
        self = cls(data, requires_grad, module=module)
        self._describe(state)
        return self

    def _describe(self, state: QuantState) -> None:
        """Record that the data is now the packed codes of `state`."""
        self.quant_state, self.bnb_quantized, self.quant_storage = state, True, self.dtype
        self.blocksize = state.blocksize or self.blocksize
        self.quant_type = state.quant_type or self.quant_type
        self.compress_statistics = state.nested
        if self.module is not None:
            self.module.quant_state = state

    def _holding(self, data: Tensor, **changes: Any) -> "Params4bit":
        """A parameter with the same attributes and other data."""
        other = type(self)(data, self.requires_grad and data.is_floating_point())
        vars(other).update(vars(self), **changes)
        return other

    def _quantize(self, device: torch.device) -> "Params4bit":
        packed, state = quantize_4bit(
            self.detach().to(device),
            blocksize=self.blocksize,
            compress_statistics=self.compress_statistics,
            quant_type=self.quant_type,
            quant_storage=self.quant_storage,
        )
        self.requires_grad_(False)
        self.data = packed
        self._describe(state)
        return self

    def to(self, *args: Any, copy: bool = False, **kwargs: Any) -> "Params4bit":
        """Move the parameter. The first move to a real device quantizes it, in place."""
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if not self.bnb_quantized and device and device.type != "meta" and not self.is_meta:
            return self._quantize(device)
        data = self.detach()
        moved = data.to(device, None if self.bnb_quantized else dtype, non_blocking, copy)
        if moved is data:
            return self
        state = self.quant_state
        if state:
            state = map_state(state, lambda tensor: tensor.to(moved.device, copy=copy))
        return self._holding(moved, quant_state=state)

    def cuda(self, device: Device = None, non_blocking: bool = False) -> "Params4bit":  # type: ignore[override]
        target = torch.device("cuda", device) if isinstance(device, int) else device or "cuda"
        return self.to(target, non_blocking=non_blocking)

    def cpu(self) -> "Params4bit":  # type: ignore[override]
        return self.to("cpu")

    # Packed codes may be stored as floats, which these would otherwise convert.
    def half(self) -> "Params4bit":
        return self.to(torch.float16)

    def bfloat16(self) -> "Params4bit":
        return self.to(torch.bfloat16)

    def float(self) -> "Params4bit":
        return self.to(torch.float32)

    def double(self) -> "Params4bit":
        return self.to(torch.float64)

    def type(self, dtype: Any = None, non_blocking: bool = False) -> Any:
        if dtype is None or not self.bnb_quantized:
            return super().type(dtype, non_blocking)
        return self.to(torch.empty(0, device=self.device).type(dtype).device)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # `nn.Module` moves a parameter by `p.data = p.to(device)`; the state must come along.
        if name == "data" and getattr(value, "bnb_quantized", False) and value.quant_state:
            self._describe(value.quant_state)

    def __getattr__(self, name: str) -> Tensor:
        # FSDP resolves each state-dict key, `weight.absmax` too, by getattr.
        state = vars(self).get("quant_state")
        if state and name in ("absmax", "quant_map", "nested_absmax", "nested_quant_map"):
            owner = state.state2 if name.startswith("nested") else state
            if owner:
                tensor: Tensor = owner.absmax if name.endswith("absmax") else owner.code
                return tensor
        raise AttributeError(f"'Params4bit' object has no attribute {name!r}")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Params4bit":
        # The copy belongs to the copy of the layer, or to none.
        other = memo[id(self)] = self._holding(
            self.detach().clone(),
            quant_state=copy.deepcopy(self.quant_state, memo),
            module=memo.get(id(self.module)),
        )
        return other

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self.detach(), self.requires_grad), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
