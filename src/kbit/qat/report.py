"""What `prepare` and `freeze` did, and what they left in float."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from kbit.ptq.report import format_bytes, skipped_lines, some_names
from kbit.tree.selection import SkippedLayer


@dataclass(frozen=True)
class QatReport:
    """`quantized` describes each layer, by name. Byte counts cover the whole model."""

    quantized: Mapping[str, str]
    skipped: tuple[SkippedLayer, ...]
    bytes_before: int
    bytes_after: int

    def __str__(self) -> str:
        sizes = f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        alike = defaultdict(list)
        for name, description in self.quantized.items():
            alike[description].append(name)
        lines = [f"{some_names(names)}: {description}" for description, names in alike.items()]
        return "\n".join(
            [
                f"{len(self.quantized)} quantized layers: {sizes}",
                *lines,
                *skipped_lines(self.skipped),
            ]
        )
