"""What `kbit.quantize` did, and what it left alone."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kbit.formats import Format


@dataclass(frozen=True)
class QuantizedLayer:
    """A weight that was quantized. One that several layers share is listed once."""

    name: str
    shape: tuple[int, int]
    bytes_before: int
    bytes_after: int
    format: Format
    method: str
    """It is `"search"` for a layer that `"gptq"` could not observe."""
    error: float
    """The norm of the weight's change over that of the weight."""


@dataclass(frozen=True)
class SkippedLayer:
    """A layer with a weight of two or more dimensions that stays as it was."""

    name: str
    reason: str
    nbytes: int


@dataclass(frozen=True)
class Report:
    """The result of `kbit.quantize`. Byte counts cover the whole model, scales included."""

    format: Format | None
    """None if each layer has its own."""
    method: str
    backend: str
    quantized: tuple[QuantizedLayer, ...]
    skipped: tuple[SkippedLayer, ...]
    bytes_before: int
    bytes_after: int

    @property
    def bits_per_weight(self) -> float:
        """Over the quantized layers, scales included."""
        count = sum(math.prod(layer.shape) for layer in self.quantized)
        return 8 * sum(layer.bytes_after for layer in self.quantized) / max(count, 1)

    def __str__(self) -> str:
        target = self.format or f"{self.bits_per_weight:.2f} bits per weight"
        lines = [
            f"Quantized {len(self.quantized)} layers to {target} "
            f"({self.method}, {self.backend} backend): "
            f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        ]
        if self.format is None:
            counts = Counter(layer.format for layer in self.quantized)
            for format in sorted(counts, key=lambda format: format.bits_per_weight):
                lines.append(f"{counts[format]} in {format}")
        if unseen := [layer.name for layer in self.quantized if layer.method != self.method]:
            lines.append(f"By search, for want of usable inputs: {some_names(unseen)}")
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
