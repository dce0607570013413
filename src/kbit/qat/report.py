"""What `prepare` and `freeze` did, and what they left in float."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from kbit.ptq.report import format_bytes, skipped_lines, some_names
from kbit.tree.selection import SkippedLayer


@dataclass(frozen=True)
class QatReport:
    """The result of `prepare` or `freeze`. Print it for a summary.

    Attributes:
        quantized: A description of each layer's weights and activations, by the layer's name.
        skipped: A record for each layer that stays in floating point, with the reason.
        bytes_before: The size of the whole model before the call.
        bytes_after: Its size afterwards.
        folded: In a traced model, the layer that each BatchNorm folds into.
        rounded: In a traced model, a description of each quantizer between layers.
        notes: Each module that could not be traced, folded or quantized, with the reason.
    """

    quantized: Mapping[str, str]
    skipped: tuple[SkippedLayer, ...]
    bytes_before: int
    bytes_after: int
    folded: Mapping[str, str] = field(default_factory=dict)
    rounded: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[tuple[str, str], ...] = ()

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"folded": {}, "rounded": {}} | state)  # release 0.1.0 had neither

    def __str__(self) -> str:
        sizes = f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        alike = defaultdict(list)
        folded = dict.fromkeys(self.folded, "folded into the layer before")
        rounded = {name: f"activations {scheme}" for name, scheme in self.rounded.items()}
        for name, description in *{**self.quantized, **folded, **rounded}.items(), *self.notes:
            alike[description].append(name)
        lines = [f"{some_names(names)}: {description}" for description, names in alike.items()]
        return "\n".join(
            [
                f"{len(self.quantized)} quantized layers: {sizes}",
                *lines,
                *skipped_lines(self.skipped),
            ]
        )


def describe(weights: object, activations: object) -> str:
    return f"weights {weights}; activations {activations or 'float'}"
