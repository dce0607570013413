"""Scales and zero points for the composable quantizers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit.qat.brevitas.functions import max_int, min_int
from kbit.qat.brevitas.restrictions import FloatRestrictValue
from kbit.qat.brevitas.ste import scalar_clamp_min_ste


class ConstScaling(nn.Module):
    """A fixed scale for a quantizer. It is not in the state dict.

    Args:
        scaling_init: The largest magnitude that the quantizer is to cover: its range.
        restrict_scaling_impl: Restricts the range, as `PowerOfTwoRestrictValue` does.
        restrict_threshold_impl: Restricts the `threshold` of a call. By default, as the range.
        restrict_scale_threshold_impl: Restricts their quotient, the scale.
        scaling_min_val: A lower limit on the range.
        dtype: The dtype of the tensor that holds the range.
        device: That tensor's device.

    Raises:
        ValueError: `scaling_init` is not finite, or its restriction cannot hold it.
    """

    value: Tensor

    def __init__(
        self,
        scaling_init: float | Tensor,
        restrict_scaling_impl: FloatRestrictValue | None = None,
        restrict_threshold_impl: FloatRestrictValue | None = None,
        restrict_scale_threshold_impl: FloatRestrictValue | None = None,
        scaling_min_val: float | None = None,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.restrict_scaling_impl = restrict_scaling_impl or FloatRestrictValue()
        self.restrict_threshold_impl = restrict_threshold_impl or self.restrict_scaling_impl
        self.restrict_scale_threshold_impl = restrict_scale_threshold_impl or FloatRestrictValue()
        self.scaling_min_val = scaling_min_val
        start = torch.as_tensor(scaling_init, dtype=dtype, device=device).detach() * 1.0
        stored = self.restrict_scaling_impl._stored(start)
        if not stored.is_meta and not stored.isfinite().all():
            raise ValueError(f"{self.restrict_scaling_impl} cannot hold a scale of {scaling_init}")
        self.register_buffer("value", stored, persistent=False)

    def forward(self, x: Tensor | None = None, threshold: Tensor | None = None) -> Tensor:
        """Compute the scale.

        Args:
            x: The values to quantize, which are ignored.
            threshold: The integer level at the end of the range. The default is 1.

        Returns:
            `max(abs(range), scaling_min_val) / threshold`.
        """
        scale = self.restrict_scaling_impl(self.value).abs()
        if self.scaling_min_val is not None:
            scale = scalar_clamp_min_ste(scale, self.scaling_min_val)
        if threshold is None:
            threshold = scale.new_ones(1)
        scale = scale / _restricted(threshold, self.restrict_threshold_impl)
        return _restricted(scale, self.restrict_scale_threshold_impl)


def _restricted(value: Tensor, restriction: FloatRestrictValue) -> Tensor:
    nearest: Tensor = restriction(restriction._stored(value))
    return nearest


class ParameterScaling(ConstScaling):
    """`ConstScaling` with a range that is learned, in the parameter `value`.

    Args:
        scaling_shape: The parameter's shape, such as `(channels, 1)` for per-channel scales. By
            default, that of `scaling_init`.

    Raises:
        RuntimeError: `scaling_init` is neither a scalar nor of that shape.
    """

    def __init__(
        self,
        scaling_init: float | Tensor,
        scaling_shape: Sequence[int] | None = None,
        restrict_scaling_impl: FloatRestrictValue | None = None,
        restrict_threshold_impl: FloatRestrictValue | None = None,
        restrict_scale_threshold_impl: FloatRestrictValue | None = None,
        scaling_min_val: float | None = None,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        restrictions = restrict_scaling_impl, restrict_threshold_impl, restrict_scale_threshold_impl
        super().__init__(scaling_init, *restrictions, scaling_min_val, dtype, device)
        start = self.value
        shape = start.shape if scaling_shape is None else tuple(scaling_shape)
        if start.dim() and start.shape != shape:
            raise RuntimeError(f"scaling_init has shape {tuple(start.shape)}, not {shape}")
        del self.value
        self.value = nn.Parameter(start.expand(shape).clone())


class IntScaling(nn.Module):
    """Gives the integer level at the end of a quantizer's range, such as 128 for 8 signed bits.

    Args:
        narrow_range: Whether the quantizer gives up one level, as in `IntQuant`.
        signed: Whether it has negative levels. With None, each call must say so, as those of
            `RescalingIntQuant` do.
    """

    def __init__(self, narrow_range: bool, signed: bool | None = None) -> None:
        super().__init__()
        self.narrow_range, self.signed = narrow_range, signed

    def forward(self, bit_width: Tensor, signed: bool | None = None) -> Tensor:
        """Return that level for `bit_width`. A `signed` here replaces the constructor's."""
        signed = self.signed if signed is None else signed
        if signed is None:
            raise ValueError("IntScaling needs `signed`, in its constructor or in the call")
        if signed:
            return -min_int(signed, self.narrow_range, bit_width)
        return max_int(signed, self.narrow_range, bit_width)


class ZeroZeroPoint(nn.Module):
    """The zero point of a symmetric quantizer: a scalar 0 of `dtype` on `device`."""

    value: Tensor

    def __init__(self, dtype: torch.dtype | None = None, device: Device = None) -> None:
        super().__init__()
        self.register_buffer("value", torch.zeros((), dtype=dtype, device=device), persistent=False)

    def forward(
        self, x: Tensor | None = None, scale: Tensor | None = None, bit_width: Tensor | None = None
    ) -> Tensor:
        """Return the zero, whatever `x`, `scale` and `bit_width` are."""
        return self.value
