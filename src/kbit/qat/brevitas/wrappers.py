"""The ops as modules, to be given to quantizers."""

from collections.abc import Callable
from typing import ClassVar

from torch import Tensor, nn

from kbit.qat.brevitas import functions, ste


class _Op(nn.Module):
    _function: ClassVar[Callable[..., Tensor]]

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """Call the module's function with `args` and `kwargs`."""
        return type(self)._function(*args, **kwargs)


class Identity(_Op):
    """`identity` as a module."""

    _function = functions.identity


class RoundSte(_Op):
    """`round_ste` as a module."""

    _function = ste.round_ste


class FloorSte(_Op):
    """`floor_ste` as a module."""

    _function = ste.floor_ste


class CeilSte(_Op):
    """`ceil_ste` as a module."""

    _function = ste.ceil_ste


class RoundToZeroSte(_Op):
    """`round_to_zero_ste` as a module."""

    _function = ste.round_to_zero_ste


class DPURoundSte(_Op):
    """`dpu_round_ste` as a module."""

    _function = ste.dpu_round_ste


class TensorClamp(_Op):
    """`tensor_clamp` as a module."""

    _function = functions.tensor_clamp


class TensorClampSte(_Op):
    """`tensor_clamp_ste` as a module."""

    _function = ste.tensor_clamp_ste
