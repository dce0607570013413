"""`QuantizedTensor`, and the flat form in which layers hold one and operators receive one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.types import Device

from kbit._torch import is_sharded
from kbit.formats.blocks import ceil_div
from kbit.formats.format import Format
from kbit.formats.packing import packed_size
from kbit.formats.presets import ACT_ORDER
from kbit.formats.scales import PartSpecs, TiledScales

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
PART_NAMES = (
    "codes",
    "scales",
    "codebook",
    "outer_scales",
    "scale_codebook",
    "scale_offset",
    "zeros",
    "outer_zeros",
    "columns",
)
_INTEGERS = {torch.float32: torch.int32, torch.float16: torch.int16, torch.bfloat16: torch.int16}


class TensorSpec(NamedTuple):
    """A format and a shape, as plain values that an operator can take."""

    format_name: str
    block_size: int | None
    nested: bool
    shape: Sequence[int]

    @property
    def format(self) -> Format:
        return Format(self.format_name, self.block_size, self.nested)


class PartError(ValueError):
    """One of a quantized tensor's parts does not fit its format and shape."""

    def __init__(self, part: str, problem: str) -> None:
        super().__init__(part, problem)
        self.part, self.problem = part, problem

    def __str__(self) -> str:
        return f"{self.part} {self.problem}"


def part_specs(format: Format, shape: Sequence[int]) -> PartSpecs:
    """Each part that the format has, in the order of `PART_NAMES`."""
    count, parts = math.prod(shape), format._parts
    blocks = ceil_div(count, format.block_size) if format.block_size else math.prod(shape[:-1])
    specs = parts.scales.parts(blocks, shape)
    if parts.offset.numbers:
        specs |= parts.offset.numbers.parts(blocks, shape)
    if parts.ordered:
        specs["columns"] = torch.int32, math.prod(shape[-1:])
    specs["codes"] = torch.uint8, packed_size(count, parts.codes.bits)
    if parts.codes.table is not None:
        specs["codebook"] = torch.float32, 2**parts.codes.bits
    return {name: specs[name] for name in PART_NAMES if name in specs}


def part_names(format: Format) -> tuple[str, ...]:
    return tuple(part_specs(format, ()))


def block_length(tensor: "QuantizedTensor") -> int:
    """The values that share a scale."""
    size, width = tensor.format.block_size, math.prod(tensor.shape[-1:])
    is_tiled = size and isinstance(tensor.format._parts.scales, TiledScales)
    return math.gcd(size or 0, width) if is_tiled else size or width


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """A tensor stored as packed codes and block scales. `kbit.quantize_tensor` makes one.

    In row-major order, value `i` is `codebook[code i] * scale[i // block_size]`. In int8 it is
    `code i * scale[row] / 127`, with the byte read as signed. All parts are flat and contiguous,
    and those that the format does not use are None.

    Attributes:
        format: How the values are stored.
        shape: The shape of the tensor that was quantized.
        dtype: Its dtype, which `dequantize` returns by default.
        codes: The packed codes, as bytes.
        scales: The scale of each block, or codes for those scales.
        codebook: The value of each code before scaling.
        outer_scales: The scales of quantized `scales`. With double quantization, scale `j` is
            `scale_codebook[scales[j]] * outer_scales[j // 256] + scale_offset`. In GGUF's K-quants,
            `scales` holds packed integers that these multiply.
        scale_codebook: With double quantization, the value of each code in `scales`.
        scale_offset: With double quantization, what is added to every scale.
        zeros: For each block, a zero point that is subtracted before scaling, or an offset that is
            added after it.
        outer_zeros: The scales of quantized `zeros`.
        columns: With GPTQ's activation order, stored column `j` is the tensor's `columns[j]`.

    Raises:
        ValueError: A part is missing, or does not fit the format and the shape.
    """

    format: Format
    shape: torch.Size
    dtype: torch.dtype
    """The dtype that was quantized, and that `dequantize` returns by default."""
    codes: Tensor
    scales: Tensor
    codebook: Tensor | None = None
    outer_scales: Tensor | None = None
    scale_codebook: Tensor | None = None
    scale_offset: Tensor | None = None
    zeros: Tensor | None = None
    outer_zeros: Tensor | None = None
    columns: Tensor | None = None

    def __post_init__(self) -> None:
        check_float_type(self.dtype)
        if any(size < 0 for size in self.shape):
            raise ValueError(f"shape {tuple(self.shape)} has a negative size")
        specs = part_specs(self.format, self.shape)
        for name in PART_NAMES:
            part = getattr(self, name)
            if name in specs:
                self._check_part(name, part, *specs[name])
            elif part is not None:
                raise PartError(name, f"is given, but {self.format} has none")

    def _check_part(self, name: str, part: object, dtype: torch.dtype, length: int) -> None:
        if not isinstance(part, Tensor):
            raise PartError(name, "is missing")
        if part.dtype != dtype:
            raise PartError(name, f"is {part.dtype}, but must be {dtype} for {self.format}")
        if part.numel() != length:
            needs = f"shape {tuple(self.shape)} ({self.format}) needs {length}"
            raise PartError(name, f"has {part.numel()} elements, but {needs}")
        if part.dim() != 1 or not part.is_contiguous():
            raise PartError(name, "must be flat and contiguous")
        if part.device != self.codes.device:
            raise PartError(name, f"is on {part.device}, but the codes are on {self.codes.device}")

    @property
    def device(self) -> torch.device:
        """The device that all parts are on."""
        return self.codes.device

    @property
    def nbytes(self) -> int:
        """The bytes that it takes: codes, scales and codebooks."""
        return sum(part.nbytes for part in parts_of(self))

    def numel(self) -> int:
        """Return the number of values, as `Tensor.numel` does."""
        return math.prod(self.shape)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Decode the values. They are computed in float32, and rounded once.

        Args:
            dtype: The dtype of the result. By default, the one that was quantized.

        Returns:
            An ordinary tensor of the original shape.
        """
        # By way of PyTorch's registry, so that formats need not import kernels.
        dense: Tensor = torch.ops.kbit.dequantize(
            parts_of(self), *spec_of(self), dtype or self.dtype
        )
        return dense

    def to(self, device: Device, *, copy: bool = False) -> "QuantizedTensor":
        """Move the tensor to a device.

        Args:
            device: Where to put it.
            copy: Copy the parts even if they are there already.

        Returns:
            A quantized tensor with the same values.

        Raises:
            TypeError: `device` is a dtype. Use `dequantize` for that.
        """
        if isinstance(device, torch.dtype):
            raise TypeError("a QuantizedTensor cannot be cast; use dequantize(dtype)")
        moved = [part.to(device, copy=copy) for part in parts_of(self)]
        return assemble(spec_of(self), moved, self.dtype)

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor({self.format}, shape={tuple(self.shape)}, "
            f"dtype={self.dtype}, device={self.device})"
        )


def block_scales(tensor: QuantizedTensor, blocks: Tensor | None = None) -> Tensor:
    """The float32 scale of each block, or of those at the flat indices `blocks`."""
    return tensor.format._parts.scales.decode(tensor, blocks)


def block_zeros(tensor: QuantizedTensor, blocks: Tensor | None = None) -> Tensor | None:
    """Likewise the zero points or offsets, if it has any."""
    numbers, _, sign = tensor.format._parts.offset
    if numbers is None:
        return None
    return numbers.decode(tensor, blocks) if sign > 0 else numbers.decode(tensor, blocks).neg()


def in_stored_order(tensor: QuantizedTensor) -> QuantizedTensor:
    """The tensor with its columns in the order in which they are stored."""
    if tensor.columns is None:
        return tensor
    format = Format(tensor.format.name.removesuffix(ACT_ORDER), tensor.format.block_size)
    return replace(tensor, format=format, columns=None)


def in_order(stored: Tensor, columns: Tensor | None) -> Tensor:
    """Values of `in_stored_order`, with their columns back in place."""
    if columns is None:
        return stored
    return stored.gather(-1, columns.argsort().expand(stored.shape))


def as_integers(part: Tensor) -> Tensor:
    """A float part's bit patterns, which `.half()` and mixed-precision wrappers leave alone."""
    return part.view(_INTEGERS.get(part.dtype, part.dtype))


def check_float_type(dtype: torch.dtype) -> None:
    if dtype not in FLOAT_TYPES:
        raise TypeError(f"expected float32, float16, bfloat16 or float64, not {dtype}")


def int8_spec(shape: Sequence[int]) -> TensorSpec:
    return TensorSpec("int8", None, False, tuple(shape))


def int8_codes(tensor: QuantizedTensor) -> Tensor:
    """An int8 tensor's codes, signed and in its shape."""
    return tensor.codes.view(torch.int8).view(tensor.shape)


def with_table(tensor: QuantizedTensor) -> QuantizedTensor:
    """A spec leaves a custom codebook out. This reads it back into the format."""
    format, table = tensor.format, tensor.codebook
    if format.codebook != () or table is None or table.is_meta:
        return tensor
    full = Format(format.name, format.block_size, format.nested, codebook=table.tolist())
    return replace(tensor, format=full)


def spec_of(tensor: QuantizedTensor) -> TensorSpec:
    format = tensor.format
    return TensorSpec(format.name, format.block_size, format.nested, tuple(tensor.shape))


def parts_of(tensor: QuantizedTensor) -> list[Tensor]:
    parts = [getattr(tensor, name) for name in PART_NAMES]
    return [part for part in parts if part is not None]


def assemble(spec: TensorSpec, parts: Sequence[Tensor], dtype: torch.dtype) -> QuantizedTensor:
    """View parts, however they are held, as a checked `QuantizedTensor`.

    Codes may be held in any dtype, as bitsandbytes' `quant_storage` has it, and float parts
    `as_integers`. Only a strided part is copied.
    """
    format, viewed = spec.format, {}
    names = part_specs(format, ())
    if len(parts) > len(names):
        raise ValueError(f"{format} has {len(names)} parts, not {len(parts)}")
    for (name, (own, _)), part in zip(names.items(), parts, strict=False):
        if not isinstance(part, Tensor):
            raise PartError(name, "is missing")
        if is_sharded(part):
            raise PartError(name, "is sharded; it is whole only in the forward pass of FSDP2")
        if part.dim() != 1 or part.stride(0) != 1:
            part = part.contiguous().as_strided((part.numel(),), (1,))
        if part.dtype != own and (name == "codes" or part.dtype == _INTEGERS.get(own)):
            part = part.view(own)
        viewed[name] = part
    return QuantizedTensor(format, torch.Size(spec.shape), dtype, **viewed)
