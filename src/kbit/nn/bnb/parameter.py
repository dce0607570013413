"""What `Params4bit` and `Int8Params` share: they quantize when moved, and casts spare them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit._torch import parse_to

_Self = TypeVar("_Self", bound="QuantizingParameter")


class QuantizingParameter(nn.Parameter):
    """Libraries rebuild one as `type(p)(data, **p.__dict__)`, so attributes are arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`__new__` has done it all."""

    def _is_packed(self) -> bool:
        raise NotImplementedError

    def _quantize(self, device: torch.device) -> bool:
        """Become packed codes on `device`, in place, unless this one is to stay float."""
        raise NotImplementedError

    def _map_state(self, fn: Callable[[Tensor], Tensor]) -> None:
        """Replace each tensor that goes with the codes by `fn` of it."""
        raise NotImplementedError

    def _adopt(self, other: Any) -> None:
        """Take the state of `other`, whose data this one has just taken."""
        raise NotImplementedError

    def _holding(self: _Self, data: Tensor, fn: Callable[[Tensor], Tensor]) -> _Self:
        """A parameter like this one, with other data, and its state passed through `fn`."""
        other = type(self)(data, self.requires_grad)
        vars(other).update(vars(self))
        other._map_state(fn)
        return other

    def to(self, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
        """Move the parameter. The first move to a real device quantizes it, in place."""
        device, dtype, non_blocking, _ = parse_to(*args, **kwargs)
        packed = self._is_packed()
        if (
            not packed
            and device
            and device.type != "meta"
            and not self.is_meta
            and self._quantize(device)
        ):
            return self
        if device is None and self.requires_grad and torch.is_grad_enabled() and not packed:
            return super().to(dtype, non_blocking, copy)  # a cast within a differentiable function
        data = self.detach()
        moved = data.to(device, None if packed else dtype, non_blocking, copy)
        return (
            self if moved is data else self._holding(moved, lambda t: t.to(moved.device, copy=copy))
        )

    def cuda(self, device: Device = None, non_blocking: bool = False) -> Any:  # type: ignore[override]
        target = torch.device("cuda", device) if isinstance(device, int) else device or "cuda"
        return self.to(target, non_blocking=non_blocking)

    def xpu(self, device: Device = None, non_blocking: bool = False) -> Any:  # type: ignore[override]
        target = torch.device("xpu", device) if isinstance(device, int) else device or "xpu"
        return self.to(target, non_blocking=non_blocking)

    def cpu(self) -> Any:  # type: ignore[override]
        return self.to("cpu")

    # Packed codes may be stored as floats, which these would otherwise convert.
    def half(self) -> Any:
        return self.to(torch.float16)

    def bfloat16(self) -> Any:
        return self.to(torch.bfloat16)

    def float(self) -> Any:
        return self.to(torch.float32)

    def double(self) -> Any:
        return self.to(torch.float64)

    def type(self, dtype: Any = None, non_blocking: bool = False) -> Any:
        if dtype is None or not self._is_packed():
            return super().type(dtype, non_blocking)
        return self.to(torch.empty(0, device=self.device).type(dtype).device)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # `nn.Module` moves a parameter by `p.data = p.to(device)`; the state must come along.
        if name == "data" and type(value) is type(self) and value._is_packed():
            self._adopt(value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        other = memo[id(self)] = self._holding(self.detach().clone(), Tensor.clone)
        if "module" in vars(self):  # the copy belongs to the copy of the layer, or to none
            vars(other)["module"] = memo.get(id(vars(self)["module"]))
        return other

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self.detach(), self.requires_grad), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
