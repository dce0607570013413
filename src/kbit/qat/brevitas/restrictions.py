"""Which values a scale or a bit width may take. Each maps a stored number to the value."""

from torch import Tensor, nn

from kbit.qat.brevitas.wrappers import RoundSte


class FloatRestrictValue(nn.Module):
    """Lets a scale or a bit width take any value, and stores it as it is."""

    def _stored(self, value: Tensor) -> Tensor:
        return value

    def forward(self, x: Tensor) -> Tensor:
        """Return the value that the stored number `x` stands for."""
        return x


class IntRestrictValue(FloatRestrictValue):
    """Restricts a scale or a bit width to whole numbers.

    Args:
        restrict_value_float_to_int_impl: The rounding. The default is `RoundSte`.
    """

    def __init__(self, restrict_value_float_to_int_impl: nn.Module | None = None) -> None:
        super().__init__()
        self.float_to_int_impl = restrict_value_float_to_int_impl or RoundSte()

    def forward(self, x: Tensor) -> Tensor:
        """Round the stored number `x`."""
        whole: Tensor = self.float_to_int_impl(x)
        return whole


class LogFloatRestrictValue(FloatRestrictValue):
    """Restricts a scale to positive values, by storing its base-2 logarithm."""

    def _stored(self, value: Tensor) -> Tensor:
        return value.log2()

    def forward(self, x: Tensor) -> Tensor:
        """Return the value whose stored logarithm is `x`."""
        return super().forward(x).exp2()


class PowerOfTwoRestrictValue(LogFloatRestrictValue, IntRestrictValue):
    """Restricts a scale to powers of two: its logarithm is rounded as by `IntRestrictValue`."""
