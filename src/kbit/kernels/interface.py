"""What a backend provides. Its arguments are already checked, contiguous and not empty."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.codebooks import Encoder

KERNEL_TYPES = (torch.float32, torch.float16, torch.bfloat16)

# 1 / scale overflows for a subnormal scale, so a block below 1 / BOOST is first multiplied by it.
BOOST = 2.0**64

# A planned kernel serves any arguments that have the sizes, dtypes and device of those it was
# planned for, with the weight as the parts that `assemble` takes. It holds on to no tensor.
DequantizeKernel = Callable[[Sequence[Tensor]], Tensor]
LinearKernel = Callable[[Tensor, Sequence[Tensor], Tensor | None], Tensor]  # x, parts, bias


class BackendUnavailableError(RuntimeError):
    """A backend cannot run here. The message says why."""


def require_gpu() -> None:
    if not (torch.version.cuda or torch.version.hip):
        raise BackendUnavailableError("this PyTorch was built without GPU support")
    if not torch.cuda.is_available():
        raise BackendUnavailableError("PyTorch finds no GPU")


class Backend(Protocol):
    """The contents of each backend's package."""

    BITS: Mapping[str, Sequence[int]]
    """Which of the operations below it has, each with the code widths that it handles."""

    def load(self) -> str:
        """Get ready and return a short description, or raise `BackendUnavailableError`."""

    def runs_on(self, device: torch.device) -> bool: ...

    def quantize(
        self, values: Tensor, encoder: Encoder, block_size: int, scales: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Packed nearest codes for flat `values`, and the scales: as given, or by absmax."""

    def plan_dequantize(self, weight: QuantizedTensor, dtype: torch.dtype) -> DequantizeKernel: ...

    def plan_linear(self, x: Tensor, weight: QuantizedTensor) -> LinearKernel | None:
        """A fused kernel, or None where dequantizing for a dense matmul is the better way."""


def linear_args(weight: QuantizedTensor, rows: int) -> tuple[Callable[..., bytes], bytes]:
    """The argument block of the C++ and CUDA matmuls, in two pieces.

    The function packs the addresses of x, bias, y and the weight's parts. The bytes follow them.
    """
    addresses = struct.Struct("9Q" if weight.format.nested else "6Q24x")
    block_shift = weight.format.block_size.bit_length() - 1
    return addresses.pack, struct.pack("4q", block_shift, rows, *weight.shape)
