"""Which values a scale or a bit width may take. Each maps a stored number to the value."""

from torch import Tensor, nn

from kbit.qat.brevitas.wrappers import RoundSte


class FloatRestrictValue(nn.Module):
    """Any value, stored as it is."""

    def _stored(self, value: Tensor) -> Tensor:
        return value

    def forward(self, x: Tensor) -> Tensor:
        return x


class IntRestrictValue(FloatRestrictValue):
    """Whole numbers."""

    def __init__(self, restrict_value_float_to_int_impl: nn.Module | None = None) -> None:
        super().__init__()
        self.float_to_int_impl = restrict_value_float_to_int_impl or RoundSte()

    def forward(self, x: Tensor) -> Tensor:
        whole: Tensor = self.float_to_int_impl(x)
        return whole


class LogFloatRestrictValue(FloatRestrictValue):
    """Positive values, stored as their base-2 logarithms."""

    def _stored(self, value: Tensor) -> Tensor:
        return value.log2()

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).exp2()


class PowerOfTwoRestrictValue(LogFloatRestrictValue, IntRestrictValue):
    """Powers of two: the logarithm is stored, and rounded."""
