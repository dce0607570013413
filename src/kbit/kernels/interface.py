"""What a backend provides. Its arguments are already checked, contiguous and not empty."""

import itertools
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, get_args

import torch
from torch import Tensor

from kbit._torch import CPU_FEATURES
from kbit.formats import Format, QuantizedTensor
from kbit.formats.grid import Grid
from kbit.formats.levels import Levels
from kbit.formats.scales import FLOAT32, NO_OFFSET, ZERO_POINT, PackedScales, Scales, TwoLevelScales
from kbit.formats.tensor import PART_NAMES, block_length, part_names
from kbit.kernels.steps import Run, Step
from kbit.kernels.update_args import Batch, Rule

Kind = int | Literal["int8", "compact", "other"] | type
"""A kind of codes: indices of this many bits into a codebook, or signed integers.

Those have float32 or two-level scales, and any zero points in float32. "compact" is any that has
5 or 6 bits, or another of the encodings in `formats/scales.py`, and "other" what only the reference
can decode. For optimizer state, 8 is the dynamic code and 32 is float32. A step's is its class.
"""

TUNED_KINDS: tuple[Kind, ...] = 1, 2, 3, 4, 8, "int8", "compact"
STEP_KINDS: tuple[Kind, ...] = get_args(Step)
KERNEL_TYPES = (torch.float32, torch.float16, torch.bfloat16)
KERNEL_PARTS = PART_NAMES[: PART_NAMES.index("outer_zeros") + 1]

OFFERED_WITH = {"measure": "update", "fake_quantize_backward": "fake_quantize"}

BFLOAT16_UNIT = next((name for name in ("amx_bf16", "avx512_bf16") if CPU_FEATURES.get(name)), None)
"""The instructions that make PyTorch's bfloat16 matmul fast on this CPU, if it has any."""

# 1 / scale overflows for a subnormal scale, so a block below 1 / BOOST is first multiplied by it.
BOOST = 2.0**64

NESTING_TOLERANCE = 1 / 16  # how far off a stored scale may be before its block is encoded again

# A planned kernel serves any arguments that have the sizes, dtypes and device of those it was
# planned for, with the weight as the parts that `assemble` takes. It holds on to no tensor.
DequantizeKernel = Callable[[Sequence[Tensor]], Tensor]
LinearKernel = Callable[[Tensor, Sequence[Tensor], Tensor | None], Tensor]  # x, parts, bias
LlmInt8Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor | None]]
"""From x, the weight's codes and scales, and the bias, to the output and any outlier columns."""
GroupedKernel = Callable[[Tensor, Tensor, Sequence[Tensor], Tensor | None, Tensor], None]
"""It takes x, the experts' ids, the parts, the bias, and the output to fill."""


class Grouping(NamedTuple):
    """A matmul with a stack of experts, as the step `Experts` defines it."""

    experts: int
    pairs: int
    """Of a row of x and an expert: the number of ids, and of the output's rows."""
    backward: bool = False
    """By each expert's matrix itself, and not by its transpose."""
    in_int8: bool = False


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


class Rounding(NamedTuple):
    """In each block of a flat tensor, `x` becomes `level(x / scale) * scale`.

    The levels are the grid's, less the block's zero point. Scales and zero points are float32.
    """

    grid: Grid
    block_size: int
    scales: Tensor | None = None
    zeros: Tensor | None = None


class Search(NamedTuple):
    """For each row of float32 `blocks`, the scale with the least weighted squared error is sought.

    `candidates` has a column for each block. With `refit`, each gives way to the scale that best
    fits the levels it led to. If no error is finite, the first candidate stays.
    """

    blocks: Tensor
    weights: Tensor | None
    levels: Levels
    candidates: Tensor
    zeros: Tensor | None
    refit: bool


class BackendUnavailableError(RuntimeError):
    """A backend cannot run here. The message says why."""


class KernelError(RuntimeError):
    """A kernel did not compile or start. The call has changed nothing that a second one reads."""


def failure(cause: str) -> RuntimeError:
    """What a launcher raises. A kernel is not to blame for the state that a GPU was in."""
    if re.search("out.of.memory", cause, re.IGNORECASE):
        return torch.OutOfMemoryError(cause)
    earlier = "illegal.(address|memory)|(side |ERROR_)assert|(STREAM_|is |during )captur"
    is_earlier = re.search(earlier, cause, re.IGNORECASE)
    return RuntimeError(cause) if is_earlier else KernelError(cause)


def kind_of(format: Format) -> Kind:
    parts = format._parts
    bits, table = parts.codes[:2]
    is_usual = parts.scales is FLOAT32 or type(parts.scales) is TwoLevelScales
    steps = (high - low for low, high in itertools.pairwise(table or ()))
    if parts.ordered or bits == 7 or (bits in (5, 6) and {*steps} != {1}):
        return "other"
    if not is_usual or bits in (5, 6) or parts.offset not in (NO_OFFSET, ZERO_POINT):
        return "compact"
    return "int8" if table is None else bits


def packing_of(numbers: Scales | None) -> tuple[int, int, int]:
    """The `bits`, `lowest` and `per_outer` of packed numbers, and zeros for any others."""
    if isinstance(numbers, PackedScales):
        return numbers.bits, numbers.lowest, numbers.per_outer
    return 0, 0, 0


def require_gpu() -> None:
    if not (torch.version.cuda or torch.version.hip):
        raise BackendUnavailableError("this PyTorch was built without GPU support")
    if not torch.cuda.is_available():
        raise BackendUnavailableError("PyTorch finds no GPU")


class Backend(Protocol):
    """The contents of each backend's package."""

    OFFERS: Mapping[str, Sequence[Kind]]
    """Which of the operations below it has, each with the kinds of codes that it handles."""

    def load(self) -> str:
        """Get ready and return a short description, or raise `BackendUnavailableError`."""

    def runs_on(self, device: torch.device) -> bool: ...

    def quantize(
        self, values: Tensor, levels: Levels, block_size: int, scales: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Packed nearest codes for flat `values`, and the scales: as given, or by absmax."""

    def nest(self, scales: Tensor, levels: Levels, limit: float) -> tuple[list[Tensor], Tensor]:
        """The four parts that store `scales` about their mean, and whether they do so well.

        They do if each decodes to at most `limit`, within `NESTING_TOLERANCE`. This only saves
        launches: without it, the result is put together from `quantize` and `plan_dequantize`.
        """

    def plan_dequantize(self, weight: QuantizedTensor, dtype: torch.dtype) -> DequantizeKernel: ...

    def plan_linear(self, x: Tensor, weight: QuantizedTensor) -> LinearKernel | None:
        """A fused kernel, or None where dequantizing for a dense matmul is the better way."""

    def plan_rounded_linear(
        self, x: Tensor, weight: QuantizedTensor, grid: Grid
    ) -> LinearKernel | None:
        """The same, for `x` rounded to a grid with a scale of its own."""

    def plan_int8_activations(self, x: Tensor, weight: QuantizedTensor) -> LinearKernel | None:
        """The matmul in int8, if that is faster. It gets whole 4-bit runs, and no zero points."""

    def rounded_to_fp8(self, x: Tensor) -> Tensor:
        """Each row in E4M3, under a scale of its own, and back in its dtype."""

    def plan_fp8_linear(self, x: Tensor, weight: QuantizedTensor) -> LinearKernel | None:
        """The matmul with such an `x` on FP8 tensor cores, if that is faster."""

    def plan_grouped(
        self, x: Tensor, weight: QuantizedTensor, how: Grouping
    ) -> GroupedKernel | None:
        """A kernel for which the host does not read the ids. None leaves it to the next."""

    def plan_step(self, step: Step) -> Run | None:
        """None leaves it to the next. If the result's class has `joined`, that merges several."""

    def quantize_rows(
        self, x: Tensor, scales: Tensor | None, threshold: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """int8 codes for a matrix of any strides, a scale per row, and a bool per column.

        Scales are as given, or by absmax. If `threshold` is not 0, a magnitude that reaches it
        counts as zero and marks its column as an outlier column; otherwise there are no bools.
        """

    def int8_matmul(self, a: Tensor, b: Tensor, scaling: Scaling | None) -> Tensor | None:
        """`a @ b.T` for int8 matrices: exact in int32, or scaled. None leaves it to the next."""

    def plan_llm_int8(self, x: Tensor, height: int, threshold: float) -> LlmInt8Kernel | None:
        """The two above in turn. This only saves Python: without it, they are called."""

    def fake_quantize(self, x: Tensor, how: Rounding) -> Tensor:
        """A backend with it has the next one too. Only the reference has NF4's grid."""

    def fake_quantize_backward(
        self, grad: Tensor, x: Tensor, how: Rounding, mask: bool
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `x`, with `mask` zero where it is clipped, and of the scales' logs."""

    def can_search(self, levels: Levels, size: int) -> bool:
        """Whether `best_scales` takes blocks of this size."""

    def best_scales(self, search: Search) -> Tensor: ...

    def update(self, rule: Rule, batch: Batch) -> None:
        """Step the parameters and their state in place. A backend with it has `measure` too."""

    def measure(self, rule: Rule, batch: Batch) -> Tensor:
        """What `update` would meet, in float32, with a column for each parameter.

        The rows are the norms of the gradient, of the parameter and of its direction with the
        decay, and then each new moment's largest magnitude.
        """


def weight_args(
    weight: QuantizedTensor, tensors: int, known: Sequence[str] = KERNEL_PARTS
) -> tuple[Callable[..., bytes], bytes]:
    """How the argument blocks of the C++ and CUDA kernels start, in two pieces.

    The function packs the addresses of some tensors and the weight's parts. The bytes follow them.
    """
    names = part_names(weight.format)
    slots = "".join("Q" if name in names else "8x" for name in known)
    size = block_length(weight)
    shift = size.bit_length() - 1 if size.bit_count() == 1 else -1
    sizes = struct.pack("3qd", weight.format.bits, size, shift, weight.format._parts.codes.unit)
    return struct.Struct(f"{tensors}Q{slots}").pack, sizes


def has_row_scales(weight: QuantizedTensor) -> bool:
    return block_length(weight) == weight.shape[1]


def has_whole_runs(weight: QuantizedTensor) -> bool:
    """Whether a matrix splits into the runs of 32 values that fused kernels take."""
    size = block_length(weight)
    shortest = 16 if weight.format.bits == 4 and weight.zeros is None else 32
    in_blocks = weight.codebook is not None and size >= shortest and size.bit_count() == 1
    return weight.shape[1] % 32 == 0 and (in_blocks or has_row_scales(weight))
