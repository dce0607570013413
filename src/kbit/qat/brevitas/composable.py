"""Quantizers that are put together from a scale, a rounding and a bit width, as in Brevitas.

All keep the dtype of `x`. With `quant_delay_steps`, that many first calls return `x` unrounded.
"""

import torch
from torch import Tensor, nn

from kbit.qat.brevitas.bit_width import BitWidthConst
from kbit.qat.brevitas.functions import max_int, min_int
from kbit.qat.brevitas.scaling import IntScaling, ZeroZeroPoint
from kbit.qat.brevitas.ste import binary_sign_ste, ternary_sign_ste
from kbit.qat.brevitas.wrappers import Identity, RoundSte, TensorClamp

Quantized = tuple[Tensor, Tensor, Tensor, Tensor]
"""The rounded values in floating point, the scale, the zero point and the bit width."""


class _Delayed(nn.Module):
    _calls: Tensor

    def __init__(self, quant_delay_steps: int | None) -> None:
        super().__init__()
        self.quant_delay_steps = quant_delay_steps or 0
        if self.quant_delay_steps < 0:
            raise ValueError(f"quant_delay_steps must not be negative, not {quant_delay_steps}")
        # A tensor, or each call would be compiled afresh.
        self.register_buffer("_calls", torch.zeros((), dtype=torch.int64), persistent=False)

    def _result(self, x: Tensor, y: Tensor) -> Tensor:
        y = y.to(x.dtype) if x.is_floating_point() else y
        y = y.view_as(x) if y.numel() == x.numel() else y
        if not self.quant_delay_steps:
            return y
        self._calls += 1
        return torch.where(self._calls > self.quant_delay_steps, y, x)


class _SignQuant(_Delayed):
    def __init__(self, scaling_impl: nn.Module, bits: int, quant_delay_steps: int | None) -> None:
        super().__init__(quant_delay_steps)
        self.scaling_impl = scaling_impl
        self.bit_width, self.zero_point = BitWidthConst(bits), ZeroZeroPoint()

    def _levels(self, x: Tensor, scale: Tensor) -> Tensor:
        return binary_sign_ste(x)

    def forward(self, x: Tensor) -> Quantized:
        """Return `x` fake-quantized in its own dtype, the scale, the zero point and the width."""
        scale = self.scaling_impl(x)
        y = self._result(x, self._levels(x, scale) * scale)
        return y, scale, self.zero_point(), self.bit_width()


class BinaryQuant(_SignQuant):
    """A 1-bit quantizer: `scale * binary_sign(x)`. The gradient of `x` is multiplied by the scale.

    Args:
        scaling_impl: Gives the scale when called with `x`, as `ConstScaling` does.
        signed: Must be True.
        quant_delay_steps: This many first calls return `x` unrounded.

    Raises:
        ValueError: `signed` is False, or `quant_delay_steps` is negative.
    """

    def __init__(
        self, scaling_impl: nn.Module, signed: bool = True, quant_delay_steps: int = 0
    ) -> None:
        if not signed:
            raise ValueError("BinaryQuant has the levels -1 and 1, so it cannot be unsigned")
        super().__init__(scaling_impl, 1, quant_delay_steps)


class ClampedBinaryQuant(_SignQuant):
    """`BinaryQuant` after a clamp to the scale, which stops the gradient beyond it.

    Args:
        tensor_clamp_impl: The clamp. The default is `TensorClamp`.
    """

    def __init__(
        self,
        scaling_impl: nn.Module,
        tensor_clamp_impl: nn.Module | None = None,
        quant_delay_steps: int = 0,
    ) -> None:
        super().__init__(scaling_impl, 1, quant_delay_steps)
        self.tensor_clamp_impl = tensor_clamp_impl or TensorClamp()

    def _levels(self, x: Tensor, scale: Tensor) -> Tensor:
        return binary_sign_ste(self.tensor_clamp_impl(x, -scale, scale))


class TernaryQuant(_SignQuant):
    """A quantizer to the levels -1, 0 and 1, times a scale.

    The other arguments are those of `BinaryQuant`.

    Args:
        threshold: Values with `abs(x) <= threshold * scale` become 0, and get no gradient.

    Raises:
        ValueError: `threshold` is negative.
    """

    def __init__(
        self, scaling_impl: nn.Module, threshold: float, quant_delay_steps: int | None = None
    ) -> None:
        if not threshold >= 0:
            raise ValueError(f"threshold must not be negative, not {threshold}")
        super().__init__(scaling_impl, 2, quant_delay_steps)
        self.threshold = threshold

    def _levels(self, x: Tensor, scale: Tensor) -> Tensor:
        return ternary_sign_ste(x) * (x.abs() > self.threshold * scale)


class IntQuant(_Delayed):
    """A uniform integer quantizer, which is given its scale, zero point and bit width in each call.

    Args:
        narrow_range: Give up one level: the lowest if signed, and otherwise the highest.
        signed: Whether there are negative levels.
        input_view_impl: Reshapes the input first, for example into groups.
        float_to_int_impl: The rounding. The default is `RoundSte`.
        tensor_clamp_impl: The clamp to the range of levels. The default is `TensorClamp`.
        quant_delay_steps: This many first calls return the input unrounded.
    """

    def __init__(
        self,
        narrow_range: bool,
        signed: bool,
        input_view_impl: nn.Module | None = None,
        float_to_int_impl: nn.Module | None = None,
        tensor_clamp_impl: nn.Module | None = None,
        quant_delay_steps: int = 0,
    ) -> None:
        super().__init__(quant_delay_steps)
        self.narrow_range, self.signed = narrow_range, signed
        self.input_view_impl = input_view_impl or Identity()
        self.float_to_int_impl = float_to_int_impl or RoundSte()
        self.tensor_clamp_impl = tensor_clamp_impl or TensorClamp()

    def min_int(self, bit_width: Tensor) -> Tensor:
        """Return the lowest level at `bit_width`."""
        return min_int(self.signed, self.narrow_range, _wide(bit_width))

    def max_int(self, bit_width: Tensor) -> Tensor:
        """Return the highest level at `bit_width`."""
        return max_int(self.signed, self.narrow_range, _wide(bit_width))

    def to_int(self, scale: Tensor, zero_point: Tensor, bit_width: Tensor, x: Tensor) -> Tensor:
        """Quantize to integer levels, without scaling them back.

        Args:
            scale: The step between two levels.
            zero_point: The level that stands for zero.
            bit_width: The number of bits.
            x: The values.

        Returns:
            `clamp(round(x / scale + zero_point))`, in float32 or wider.
        """
        scaled = _wide(self.input_view_impl(x)) / (scale + (scale == 0)) + zero_point
        bounds = self.min_int(bit_width), self.max_int(bit_width)
        levels: Tensor = self.tensor_clamp_impl(self.float_to_int_impl(scaled), *bounds)
        return levels

    def forward(self, scale: Tensor, zero_point: Tensor, bit_width: Tensor, x: Tensor) -> Tensor:
        """Fake-quantize: `(levels - zero_point) * scale`, with the arguments of `to_int`."""
        return self._result(x, (self.to_int(scale, zero_point, bit_width, x) - zero_point) * scale)


def _wide(x: Tensor) -> Tensor:
    """bfloat16 cannot count past 256."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class RescalingIntQuant(nn.Module):
    """A whole integer quantizer, put together from modules for each of its parts.

    Args:
        int_quant: Does the rounding.
        scaling_impl: Gives the scale, as `ConstScaling` and `ParameterScaling` do.
        int_scaling_impl: Gives the level at the end of the range, as `IntScaling` does.
        zero_point_impl: Gives the zero point, as `ZeroZeroPoint` does.
        bit_width_impl: Gives the bit width, as `BitWidthConst` and `BitWidthParameter` do.

    Raises:
        ValueError: The range is narrow and has 1 bit, which leaves a single level.

    Examples:
        >>> import torch
        >>> from kbit import qat
        >>> quantizer = qat.RescalingIntQuant(
        ...     qat.IntQuant(narrow_range=False, signed=True),
        ...     qat.ConstScaling(1.0),
        ...     qat.IntScaling(narrow_range=False),
        ...     qat.ZeroZeroPoint(),
        ...     qat.BitWidthConst(4),
        ... )
        >>> quantizer(torch.tensor([-1.0, 0.3, 1.0]))[0]
        tensor([-1.0000,  0.2500,  0.8750])
    """

    def __init__(
        self,
        int_quant: IntQuant,
        scaling_impl: nn.Module,
        int_scaling_impl: nn.Module,
        zero_point_impl: nn.Module,
        bit_width_impl: nn.Module,
    ) -> None:
        super().__init__()
        fixed = isinstance(bit_width_impl, BitWidthConst) and not bit_width_impl().is_meta
        if fixed and int_quant.narrow_range and bit_width_impl() == 1:
            raise ValueError("a narrow range of 1 bit has a single level; use BinaryQuant")
        self.int_quant, self.scaling_impl = int_quant, scaling_impl
        self.int_scaling_impl, self.zero_point_impl = int_scaling_impl, zero_point_impl
        self.msb_clamp_bit_width_impl = bit_width_impl  # its name in Brevitas' checkpoints

    def forward(self, x: Tensor) -> Quantized:
        """Return `x` fake-quantized in its own dtype, the scale, the zero point and the width."""
        bit_width, extent = self.msb_clamp_bit_width_impl(), self.int_scaling_impl
        asks = isinstance(extent, IntScaling) and extent.signed is None
        threshold = extent(_wide(bit_width), *([self.int_quant.signed] if asks else []))
        scale = self.scaling_impl(x, threshold)
        zero_point = self.zero_point_impl(x, scale, bit_width)
        return self.int_quant(scale, zero_point, bit_width, x), scale, zero_point, bit_width
