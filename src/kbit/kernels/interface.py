"""What a backend provides. Its arguments are already checked, contiguous and not empty."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.encoder import Encoder
from kbit.formats.tensor import PART_NAMES, parts_of
from kbit.kernels.updates import Batch, Rule

Codes = int | Literal["int8"]
"""A kind of codes: indices of this many bits into a codebook, or signed integers.

For optimizer state, 8 is the dynamic code and 32 is float32.
"""

KERNEL_TYPES = (torch.float32, torch.float16, torch.bfloat16)

# 1 / scale overflows for a subnormal scale, so a block below 1 / BOOST is first multiplied by it.
BOOST = 2.0**64

# A planned kernel serves any arguments that have the sizes, dtypes and device of those it was
# planned for, with the weight as the parts that `assemble` takes. It holds on to no tensor.
DequantizeKernel = Callable[[Sequence[Tensor]], Tensor]
LinearKernel = Callable[[Tensor, Sequence[Tensor], Tensor | None], Tensor]  # x, parts, bias


class Scaling(NamedTuple):
    """What turns the int32 product `a @ b.T` into floats, within the matmul.

    The result is `(product * a_scales / 127 + lost @ b.T) * b_scales / 127` plus the bias, with a
    scale for each row of `a` and of `b`. `lost` is zero, except in outlier columns, where it is
    `x - a * a_scales / 127`; so those columns are in effect multiplied in floating point.
    """

    dtype: torch.dtype
    a_scales: Tensor
    b_scales: Tensor
    bias: Tensor | None
    x: Tensor | None
    outliers: Tensor | None


class BackendUnavailableError(RuntimeError):
    """A backend cannot run here. The message says why."""


def codes_of(format: Format) -> Codes:
    return "int8" if format.block_size is None else format.bits


def require_gpu() -> None:
    if not (torch.version.cuda or torch.version.hip):
        raise BackendUnavailableError("this PyTorch was built without GPU support")
    if not torch.cuda.is_available():
        raise BackendUnavailableError("PyTorch finds no GPU")


class Backend(Protocol):
    """The contents of each backend's package."""

    OFFERS: Mapping[str, Sequence[Codes]]
    """Which of the operations below it has, each with the kinds of codes that it handles."""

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

    def quantize_rows(
        self, x: Tensor, scales: Tensor | None, threshold: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """int8 codes for a matrix of any strides, a scale per row, and a bool per column.

        Scales are as given, or by absmax. If `threshold` is not 0, a magnitude that reaches it
        counts as zero and marks its column as an outlier column; otherwise there are no bools.
        """

    def int8_matmul(self, a: Tensor, b: Tensor, scaling: Scaling | None) -> Tensor:
        """`a @ b.T` for int8 matrices: exact in int32, or scaled."""

    def update(self, rule: Rule, batch: Batch) -> None:
        """Step the parameters and their state in place. A backend with it has `measure` too."""

    def measure(self, rule: Rule, batch: Batch) -> Tensor:
        """What `update` would meet, in float32, with a column for each parameter.

        The rows are the norms of the gradient, of the parameter and of its direction with the
        decay, and then each new moment's largest magnitude.
        """


def weight_args(weight: QuantizedTensor, tensors: int) -> tuple[Callable[..., bytes], bytes]:
    """How the argument blocks of the C++ and CUDA kernels start, in two pieces.

    The function packs the addresses of some tensors and the weight's parts. The bytes follow them.
    """
    parts = len(parts_of(weight))
    addresses = struct.Struct(f"{tensors + parts}Q{8 * (len(PART_NAMES) - parts)}x")
    return addresses.pack, struct.pack("q", (weight.format.block_size or 1).bit_length() - 1)


def linear_args(weight: QuantizedTensor, rows: int) -> tuple[Callable[..., bytes], bytes]:
    """`weight_args` for a matmul, whose tensors are x, bias and y."""
    pack, block_shift = weight_args(weight, 3)
    return pack, block_shift + struct.pack("3q", rows, *weight.shape)
