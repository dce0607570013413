"""What `kbit.quantize` did, and what it left alone."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from kbit.formats import Format
from kbit.functional.quant_state import state_parts


@dataclass(frozen=True)
class QuantizedLayer:
    """A weight that was quantized. One that several layers share is listed once."""

    name: str
    shape: tuple[int, int]
    bytes_before: int
    bytes_after: int


@dataclass(frozen=True)
class SkippedLayer:
    """A layer with a weight of two or more dimensions that stays as it was."""

    name: str
    reason: str
    nbytes: int


@dataclass(frozen=True)
class Report:
    """The result of `kbit.quantize`. Byte counts cover the whole model, scales included."""

    format: Format
    method: str
    backend: str
    quantized: tuple[QuantizedLayer, ...]
    skipped: tuple[SkippedLayer, ...]
    bytes_before: int
    bytes_after: int

    def __str__(self) -> str:
        lines = [
            f"Quantized {len(self.quantized)} layers to {self.format} "
            f"({self.method}, {self.backend} backend): "
            f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        ]
        return "\n".join(lines + skipped_lines(self.skipped))


def some_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(name or "(the model itself)" for name in names[:3]) + more


def skipped_lines(skipped: Sequence[SkippedLayer]) -> list[str]:
    by_reason = defaultdict(list)
    for layer in skipped:
        by_reason[layer.reason].append(layer.name)
    return [f"Skipped {some_names(names)}: {reason}" for reason, names in by_reason.items()]


def format_bytes(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def model_bytes(model: nn.Module, recurse: bool = True) -> int:
    """Bytes in parameters, buffers and quantization state. Shared tensors count once."""
    tensors: list[Tensor] = [*model.parameters(recurse), *model.buffers(recurse)]
    for parameter in model.parameters(recurse):
        if state := getattr(parameter, "quant_state", None):
            tensors += state_parts(state)[1]
        elif (scales := getattr(parameter, "SCB", None)) is not None:
            tensors.append(scales)
    return sum({memory_key(t): t.nbytes for t in tensors if not nn.parameter.is_lazy(t)}.values())


def memory_key(tensor: Tensor) -> object:
    """Equal for two tensors that are the same view of the same memory."""
    if tensor.is_meta or tensor.is_sparse or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
