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
    """The 4-bit linear layer of QLoRA, which quantizes its weight on its first move.

    Load floating-point weights, and then call `.to(device)`, even from CPU to CPU. Calling the
    layer before that raises a `RuntimeError`. As in bitsandbytes, a forward pass casts the bias to
    the dtype that it computes in.

    Args:
        input_features: The size of each input.
        output_features: The size of each output.
        bias: Whether to add a bias.
        compute_dtype: The dtype to multiply in. By default, the input's.
        compress_statistics: Double quantization: store the scales in 8 bits.
        quant_type: `"nf4"` (4-bit NormalFloat) or `"fp4"`.
        quant_storage: The dtype that the packed bytes are viewed as, as in
            `kbit.functional.quantize_4bit`.
        device: Where to create the layer. This does not quantize it.

    Raises:
        ValueError: `quant_type` is unknown.

    Examples:
        >>> import kbit, torch
        >>> layer = kbit.nn.Linear4bit(64, 8, quant_type="nf4")
        >>> _ = layer.load_state_dict(torch.nn.Linear(64, 8).state_dict())
        >>> layer.to("cpu").weight.dtype
        torch.uint8

    References:
        Dettmers et al., "QLoRA: Efficient Finetuning of Quantized LLMs", 2023.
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
        """Compute `x @ weight.T + bias`, and return it in the dtype of `x`."""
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
    """`Linear4bit` with `quant_type="nf4"`."""

    _quant_type = "nf4"


class LinearFP4(_OfOneType):
    """`Linear4bit` with `quant_type="fp4"`."""

    _quant_type = "fp4"
