"""Convolutions with a frozen, quantized weight."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from kbit._torch import convolve, version_of
from kbit.formats import Format, QuantizedTensor
from kbit.formats.grid import Grid
from kbit.methods import quantize_tensor
from kbit.nn.stored import InputRoundingLayer
from kbit.nn.subclasses import take_after
from kbit.ops.codec import dequantize_parts
from kbit.ops.integer import IntegerConvolution, fits, has_integer_convolution, runs_in_integers
from kbit.ops.rounding import on_grid

_Self = TypeVar("_Self", bound="_QuantConv")
SETTINGS = (
    *("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"),
    *("padding_mode", "_reversed_padding_repeated_twice"),
)
# Each with what it was made from. They are not in the layers, which get copied and pickled.
_INTEGER_KERNELS: WeakKeyDictionary[nn.Module, tuple[object, object, IntegerConvolution]]
_INTEGER_KERNELS = WeakKeyDictionary()


class _QuantConv(InputRoundingLayer):
    """It takes its float twin's arguments, and decodes its weight for a moment in each call.

    With 8-bit weights and an input that is rounded, it runs in integers on a CPU.
    """

    _twin: ClassVar[Any]
    transposed = False

    def __init__(self, *args: Any, format: Format | str = "nf4", **kwargs: Any) -> None:
        nn.Module.__init__(self)
        conv = self._twin(*args, **kwargs)
        self._set_up(conv, quantize_tensor(conv.weight, format))

    @classmethod
    def from_conv(
        cls: type[_Self], conv: nn.Module, format: Format | str | QuantizedTensor = "nf4"
    ) -> _Self:
        """Quantize a convolution by round-to-nearest.

        Args:
            conv: The layer, which is not changed.
            format: A `kbit.Format` or its name, or the weight if it is quantized already.

        Returns:
            A new layer with the same settings, which shares the bias.

        Raises:
            TypeError: `conv` is not a convolution with this class's number of dimensions.
            ValueError: A given weight has another shape than that of `conv`.
        """
        if not isinstance(conv, cls._twin):
            raise TypeError(f"expected a {cls._twin.__name__}, not {type(conv).__name__}")
        given = isinstance(format, QuantizedTensor)
        weight: Any = format if given else quantize_tensor(conv.weight, format)  # type: ignore[arg-type]
        if weight.shape != conv.weight.shape:
            raise ValueError(f"the weight has shape {tuple(weight.shape)}, not that of {conv}")
        layer = cls.__new__(cls)
        nn.Module.__init__(layer)
        layer._set_up(conv, weight)
        take_after(layer, conv)
        return layer.train(conv.training)

    def _set_up(self, conv: nn.Module, weight: QuantizedTensor) -> None:
        self._set_weight(weight)
        vars(self).update({name: getattr(conv, name) for name in SETTINGS})
        self._set_bias(conv.bias)  # type: ignore[arg-type]

    def forward(self, input: Tensor) -> Tensor:
        """Convolve `input` with the quantized weight."""
        grid = self._activations.grid
        if grid and (y := self._in_integers(input, grid)) is not None:
            return y
        x = on_grid(input, grid)
        weight = dequantize_parts(self._parts(), *self._spec, x.dtype)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return convolve(self._twin, self, x, weight, bias)

    def _in_integers(self, x: Tensor, grid: Grid) -> Tensor | None:
        conv: Any = self
        if not (runs_in_integers(x, self.bias, self._spec, grid) and has_integer_convolution()):
            return None
        parts = self._parts()
        if not (fits(self, x) and parts[0].is_cpu):
            return None
        settings = conv.stride, conv.padding, conv.dilation, conv.padding_mode
        key = grid, settings, [(part.data_ptr(), version_of(part)) for part in parts]
        if (found := _INTEGER_KERNELS.get(self)) is None or found[0] != key:
            kernel = IntegerConvolution(self, self.quantized_weight, grid, x.shape)
            # While the parts are held, no others can have their addresses.
            found = _INTEGER_KERNELS[self] = key, [part.detach() for part in parts], kernel
        return found[2](x, None if self.bias is None else self.bias.float())

    def _load_weight(self, *args: Any, **kwargs: Any) -> None:
        _INTEGER_KERNELS.pop(self, None)  # tensors of inference mode have no versions
        super()._load_weight(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        _INTEGER_KERNELS.pop(self, None)
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return ", ".join([*(f"{n}={getattr(self, n)}" for n in SETTINGS[:7]), self._formats()])


class QuantConv1d(_QuantConv, nn.Conv1d):  # type: ignore[misc, override]
    """`QuantConv2d` for `nn.Conv1d`."""

    _twin = nn.Conv1d


class QuantConv2d(_QuantConv, nn.Conv2d):  # type: ignore[misc, override]
    """`nn.Conv2d` with a frozen, quantized weight.

    Each call dequantizes the weight, so the layer is smaller but not faster. The exception is one
    from `kbit.qat.freeze` with 8-bit weights and quantized activations, which can run in integers
    on a CPU.

    Args:
        *args: For `nn.Conv2d`.
        format: A `kbit.Format` or its name.
        **kwargs: For `nn.Conv2d`.

    Examples:
        >>> import kbit, torch
        >>> kbit.nn.QuantConv2d(3, 8, 3, format="int4")(torch.ones(1, 3, 5, 5)).shape
        torch.Size([1, 8, 3, 3])
    """

    _twin = nn.Conv2d


class QuantConv3d(_QuantConv, nn.Conv3d):  # type: ignore[misc, override]
    """`QuantConv2d` for `nn.Conv3d`."""

    _twin = nn.Conv3d


CONVOLUTIONS = QuantConv1d, QuantConv2d, QuantConv3d
