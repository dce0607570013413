"""The ops as modules, to be given to quantizers."""

from collections.abc import Callable
from typing import ClassVar

from torch import Tensor, nn

from kbit.qat.brevitas import functions, ste


class _Op(nn.Module):
    _function: ClassVar[Callable[..., Tensor]]

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return type(self)._function(*args, **kwargs)


class Identity(_Op):
    _function = functions.identity


class RoundSte(_Op):
    _function = ste.round_ste


class FloorSte(_Op):
    _function = ste.floor_ste


class CeilSte(_Op):
    _function = ste.ceil_ste


class RoundToZeroSte(_Op):
    _function = ste.round_to_zero_ste


class DPURoundSte(_Op):
    _function = ste.dpu_round_ste


class TensorClamp(_Op):
    _function = functions.tensor_clamp


class TensorClampSte(_Op):
    _function = ste.tensor_clamp_ste
