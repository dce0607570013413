"""Bit widths for the composable quantizers. Each is called with nothing and gives a scalar."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit.qat.brevitas.restrictions import IntRestrictValue
from kbit.qat.brevitas.ste import abs_binary_sign_grad, scalar_clamp_ste


def _check_width(name: str, width: int) -> None:
    if not isinstance(width, int) or isinstance(width, bool):
        raise TypeError(f"{name} must be an int, not {width!r}")
    if width < 1:
        raise ValueError(f"{name} must be at least 1, not {width}")


class BitWidthConst(nn.Module):
    """A fixed bit width. It is not in the state dict.

    Args:
        bit_width: The number of bits.
        dtype: The dtype of the tensor that holds it.
        device: That tensor's device.

    Raises:
        TypeError: `bit_width` is not an int.
        ValueError: It is below 1.
    """

    value: Tensor

    def __init__(
        self, bit_width: int, dtype: torch.dtype | None = None, device: Device = None
    ) -> None:
        super().__init__()
        _check_width("bit_width", bit_width)
        value = torch.tensor(float(bit_width), dtype=dtype, device=device)
        self.register_buffer("value", value, persistent=False)

    def forward(self) -> Tensor:
        """Return the bit width, as a scalar tensor."""
        return self.value


class BitWidthParameter(nn.Module):
    """A learned bit width: `round(abs(bit_width_offset) + min_bit_width)`.

    A checkpoint may have the parameter `bit_width_offset`, or the width itself as `bit_width`.

    Args:
        bit_width: The initial width.
        min_bit_width: The width at an offset of zero.
        restrict_bit_width_impl: Rounds the width. The default is `IntRestrictValue`.
        bit_width_offset_min_val: A lower limit on the final width.
        bit_width_offset_max_val: An upper limit on the final width.
        override_pretrained_bit_width: Ignore the width in a checkpoint that is loaded.
        dtype: The parameter's dtype.
        device: The parameter's device.

    Raises:
        RuntimeError: `bit_width` is below `min_bit_width`.
        ValueError: No width lies between the limits.
    """

    def __init__(
        self,
        bit_width: int,
        min_bit_width: int = 2,
        restrict_bit_width_impl: nn.Module | None = None,
        bit_width_offset_min_val: float | None = None,
        bit_width_offset_max_val: float | None = None,
        override_pretrained_bit_width: bool = False,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        _check_width("min_bit_width", min_bit_width)
        if bit_width < min_bit_width:
            raise RuntimeError(f"bit_width is {bit_width}, below min_bit_width of {min_bit_width}")
        least, most = bit_width_offset_min_val, bit_width_offset_max_val
        self._limits = 0.0 if least is None else least, torch.inf if most is None else most
        if self._limits[1] < max(self._limits[0], 1):
            raise ValueError(f"no bit width lies between {least} and {most}")
        offset = torch.tensor(float(int(bit_width) - min_bit_width), dtype=dtype, device=device)
        self.bit_width_base, self.bit_width_offset = min_bit_width, nn.Parameter(offset)
        self.restrict_bit_width_impl = restrict_bit_width_impl or IntRestrictValue()
        self.override_pretrained = override_pretrained_bit_width

    def forward(self) -> Tensor:
        """Return the bit width, as a scalar tensor with a gradient."""
        width = abs_binary_sign_grad(self.bit_width_offset) + self.bit_width_base
        return scalar_clamp_ste(self.restrict_bit_width_impl(width), *self._limits)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if (width := state_dict.pop(prefix + "bit_width", None)) is not None:
            state_dict[prefix + "bit_width_offset"] = width - self.bit_width_base
        if self.override_pretrained:
            state_dict[prefix + "bit_width_offset"] = self.bit_width_offset.detach()
        super()._load_from_state_dict(state_dict, prefix, *args)
