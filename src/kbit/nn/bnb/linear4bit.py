"""The 4-bit linear layers of bitsandbytes."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit.functional.quant_state import state_parts
from kbit.nn.bnb.parameter_layer import follow_dtype
from kbit.nn.bnb.params4bit import FourBitLayer, Params4bit
from kbit.ops.matmul import linear_on_parts


class Linear4bit(FourBitLayer, nn.Linear):
    """A linear layer that quantizes its weight when it is first moved, even from CPU to CPU.

    It multiplies in `compute_dtype`, or else in the input's dtype, and returns the input's dtype.
    As in bitsandbytes, a forward pass casts the bias to the dtype that it computes in.
    """

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        super().__init__(input_features, output_features, bias, device)
        self.weight = Params4bit(
            self.weight,
            compress_statistics=compress_statistics,
            quant_type=quant_type,
            quant_storage=quant_storage,
            module=self,
        )
        self.compute_dtype = compute_dtype
        self.compute_type_is_set = compute_dtype is not None
        self.quant_storage = quant_storage

    def set_compute_type(self, x: Tensor) -> None:
        """Compute in the dtype of `x` from now on, if that is float32 or bfloat16."""
        if x.dtype in (torch.float32, torch.bfloat16):
            self.compute_dtype = x.dtype

    def forward(self, x: Tensor) -> Tensor:
        (weight, bias), dtype = self._weight_and_bias(), x.dtype
        state = self._state_in_use(weight)
        if self.compute_dtype not in (None, dtype) and dtype.is_floating_point:
            x = x.to(self.compute_dtype)
        if bias is not None:
            follow_dtype(bias, x.dtype, weight)
        spec, parts = state_parts(state)
        y = linear_on_parts(x, spec, [weight, *parts], bias)
        return y if y.dtype == dtype else y.to(dtype)


class _OfOneType(Linear4bit):
    _quant_type: ClassVar[str]

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        sizes = input_features, output_features, bias
        super().__init__(
            *sizes, compute_dtype, compress_statistics, self._quant_type, quant_storage, device
        )


class LinearNF4(_OfOneType):
    """`Linear4bit` with NF4 codes."""

    _quant_type = "nf4"


class LinearFP4(_OfOneType):
    """`Linear4bit` with FP4 codes."""

    _quant_type = "fp4"
