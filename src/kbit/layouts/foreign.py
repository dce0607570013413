"""What the readers of other libraries' layouts share: checked entries, and the tensors to make."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.blocks import ceil_div
from kbit.formats.packing import pack
from kbit.formats.presets import ACT_ORDER, SCALE_SUFFIXES
from kbit.formats.scales import SCALES_PER_OUTER, TILE, TwoLevelScales
from kbit.layouts.header import dtype_name
from kbit.layouts.streams import codes_from_words
from kbit.layouts.untrusted import CheckpointError

SCALE_TYPES = torch.float32, torch.float16, torch.bfloat16
SUFFIXES = {scales.dtype: suffix for suffix, scales in SCALE_SUFFIXES.items()}
INTEGER_BITS = 2, 3, 4, 5, 6, 8
E4M3_NAN = 0x7F  # of either sign
_MAX_SIDE = 2**31


class Layer:
    """The entries whose keys start with `prefix`. Each is checked as it is taken out."""

    def __init__(self, entries: dict[str, Tensor], prefix: str) -> None:
        self._entries, self.prefix = entries, prefix
        self.taken: list[Tensor] = []

    def get(self, part: str) -> Tensor | None:
        return self._entries.get(self.prefix + part)

    def refuse(self, part: str, problem: str) -> NoReturn:
        raise CheckpointError(f"{self.prefix}{part} {problem}")

    def take(self, part: str, dtypes: Sequence[torch.dtype], *shape: int | None) -> Tensor:
        """A size of None stands for any but zero."""
        if (tensor := self._entries.pop(self.prefix + part, None)) is None:
            self.refuse(part, "is missing")
        if tensor.dtype not in dtypes:
            names = " or ".join(map(dtype_name, dtypes))
            self.refuse(part, f"is {dtype_name(tensor.dtype)}, not {names}")
        fits = (
            0 < size < _MAX_SIDE and wanted in (None, size)
            for size, wanted in zip(tensor.shape, shape, strict=True)
        )
        if tensor.dim() != len(shape) or not all(fits):
            sizes = ", ".join("any" if size is None else str(size) for size in shape)
            self.refuse(part, f"has shape {tuple(tensor.shape)}, not ({sizes})")
        self.taken.append(tensor)
        return tensor

    def take_scales(
        self, part: str, *shape: int | None, dtypes: Sequence[torch.dtype] = SCALE_TYPES
    ) -> Tensor:
        scales = self.take(part, dtypes, *shape)
        if not scales.float().isfinite().all():
            self.refuse(part, "has a NaN or an infinity")
        return scales

    def take_number(self, part: str) -> Tensor:
        """One scale, which tools store with or without dimensions."""
        return self.take_scales(part, *[1] * getattr(self.get(part), "ndim", 0)).reshape(1, 1)


class Reader(Protocol):
    """Made from a checkpoint's `Settings`, which it refuses unless it knows the variant."""

    MARKS: tuple[str, ...]
    """A quantized layer has a key that is its name and one of these, which start alike."""

    def read(self, layer: Layer) -> QuantizedTensor:
        """A matrix that shares no memory with the entries. The caller gives it its dtype."""


class Settings:
    """An object within a `quantization_config`, in which any value may be of any type."""

    def __init__(self, method: str, values: object, name: str = "settings") -> None:
        self.method = method
        if not isinstance(values, dict):
            self.refuse(name, values)
        self.values: Mapping[str, Any] = values

    def refuse(self, name: str, value: object, known: str = "") -> NoReturn:
        raise CheckpointError(
            f"this checkpoint is quantized as {self.method} with {name} {reprlib.repr(value)}, "
            f"which kbit does not read{known and f'; it reads {known}'}"
        )

    def choice(self, name: str, choices: Sequence[Any], default: Any = None) -> Any:
        """A null stands for the default, and text may be in either case."""
        value = default if self.values.get(name) is None else self.values[name]
        value = value.lower() if isinstance(value, str) else value
        if not any(type(value) is type(each) and value == each for each in choices):
            self.refuse(name, value, ", ".join(str(each) for each in choices if each is not None))
        return value

    def group_size(self, default: int | None = None) -> int | None:
        """None for a whole row."""
        size = self.values.get("group_size", default)
        if size is not None and (type(size) is not int or not (size == -1 or 0 < size < _MAX_SIDE)):
            self.refuse("group_size", size)
        return None if size == -1 else size

    def forbid(self, *names: str) -> None:
        for name in names:
            if self.values.get(name):
                self.refuse(name, self.values[name])

    def each_in(self, name: str) -> list["Settings"]:
        """The objects in the object `name`."""
        inner = Settings(self.method, self.values.get(name) or {}, name)
        return [Settings(self.method, each or {}, name) for each in inner.values.values()]


def column_order(layer: Layer, part: str, width: int, size: int) -> Tensor | None:
    """The order that brings each group's columns together, if they are scattered.

    The entry `part`, if there is one, has the group of each column.
    """
    if layer.get(part) is None:
        return None
    groups, columns = layer.take(part, (torch.int32, torch.int64), width).sort(stable=True)
    in_order = torch.arange(width, device="cpu")
    if (groups != in_order // size).any():
        layer.refuse(part, f"does not put {width} columns in groups of {size}")
    return None if columns.equal(in_order) else columns.int()


def integers(
    codes: Tensor,
    bits: int,
    width: int,
    scales: Tensor,
    zeros: Tensor | None = None,
    columns: Tensor | None = None,
) -> QuantizedTensor:
    """`scales` and the biased `zeros` have the shape (rows, groups)."""
    kind = "uint" if zeros is not None else "sint" if bits == 8 else "int"
    name = f"{kind}{bits}{SUFFIXES.get(scales.dtype, '')}{'' if columns is None else ACT_ORDER}"
    zeros = None if zeros is None else pack(zeros.reshape(-1), bits)
    format = Format(name, width // scales.shape[1])
    return _matrix(format, len(scales), width, codes, scales, zeros=zeros, columns=columns)


def fp8(layer: Layer, scale: str, tiled: bool, rounds_input: bool = False) -> QuantizedTensor:
    """A `weight` with scales for tiles, or else for each row or for all."""
    weight = layer.take("weight", (torch.float8_e4m3fn,), None, None)
    codes, (height, width) = weight.view(torch.uint8).reshape(-1).clone(), weight.shape
    if codes.max() == 0x80 | E4M3_NAN or codes.view(torch.int8).max() == E4M3_NAN:
        layer.refuse("weight", "has a NaN")
    if tiled:
        tiles, dtypes = ceil_div(height, TILE), (*SCALE_TYPES, *_e8m0())
        scales = layer.take_scales(scale, tiles, ceil_div(width, TILE), dtypes=dtypes)
        return _matrix(Format("fp8_tiles"), height, width, codes, scales.float())
    scales = row_scales(layer, scale, height).float()
    return _matrix(
        Format("fp8_w8a8" if rounds_input else "fp8", width), height, width, codes, scales
    )


def _e8m0() -> list[torch.dtype]:
    return [torch.float8_e8m0fnu] if hasattr(torch, "float8_e8m0fnu") else []


def row_scales(layer: Layer, part: str, height: int) -> Tensor:
    """A scale for the whole tensor is repeated, since kernels know those of rows."""
    if (stored := layer.get(part)) is not None and stored.numel() == 1:
        return layer.take_number(part).expand(height, 1)
    return layer.take_scales(part, height, 1)


def fp4(format: Format, words: Tensor, scales: Tensor, outer: float = 1.0) -> QuantizedTensor:
    """MXFP4 or NVFP4, from a matrix of bytes and the bytes of its scales."""
    encoding, (height, half) = format._parts.scales, words.shape
    assert isinstance(encoding, TwoLevelScales)
    table = _floats(encoding.table)
    return _matrix(
        format,
        height,
        2 * half,
        codes_from_words(words, 4, 2 * half),
        scales,
        outer_scales=table.new_full((ceil_div(scales.numel(), SCALES_PER_OUTER),), outer),
        scale_codebook=table,
        scale_offset=table.new_zeros(1),
    )


def e8m0_scales(layer: Layer, part: str, *shape: int) -> Tensor:
    if (scales := layer.take(part, (torch.uint8,), *shape)).max() == 255:
        layer.refuse(part, "has a NaN")
    return scales


def _floats(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _matrix(
    format: Format, height: int, width: int, codes: Tensor, scales: Tensor, **parts: Tensor | None
) -> QuantizedTensor:
    scales = scales.reshape(-1).clone()
    table = None if format.codebook is None else _floats(format.codebook)
    shape = torch.Size((height, width))
    return QuantizedTensor(format, shape, torch.float32, codes, scales, table, **parts)
