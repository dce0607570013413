"""Scales and zero points for the composable quantizers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit.qat.brevitas.functions import max_int, min_int
from kbit.qat.brevitas.restrictions import FloatRestrictValue
from kbit.qat.brevitas.ste import scalar_clamp_min_ste


class ConstScaling(nn.Module):
    """`max(abs(scaling_init), scaling_min_val) / threshold`. It is not in the state dict.

    The three restrictions apply to that range, to the threshold (by default as to the range) and
    to their quotient.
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
    """As `ConstScaling`, but learned, in the parameter `value`."""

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
    """The level that a range's end falls on. With `signed=None`, the quantizer tells it."""

    def __init__(self, narrow_range: bool, signed: bool | None = None) -> None:
        super().__init__()
        self.narrow_range, self.signed = narrow_range, signed

    def forward(self, bit_width: Tensor, signed: bool | None = None) -> Tensor:
        signed = self.signed if signed is None else signed
        if signed is None:
            raise ValueError("IntScaling needs `signed`, in its constructor or in the call")
        if signed:
            return -min_int(signed, self.narrow_range, bit_width)
        return max_int(signed, self.narrow_range, bit_width)


class ZeroZeroPoint(nn.Module):
    """The zero point of a symmetric quantizer."""

    value: Tensor

    def __init__(self, dtype: torch.dtype | None = None, device: Device = None) -> None:
        super().__init__()
        self.register_buffer("value", torch.zeros((), dtype=dtype, device=device), persistent=False)

    def forward(
        self, x: Tensor | None = None, scale: Tensor | None = None, bit_width: Tensor | None = None
    ) -> Tensor:
        return self.value
