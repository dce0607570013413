"""What `kbit.quantize` did, and what it left alone."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.blocks import CHUNK
from kbit.formats.levels import levels_of
from kbit.formats.tensor import block_length
from kbit.kernels import backends, dispatch
from kbit.kernels.interface import kind_of
from kbit.methods.search import squared_error
from kbit.ptq.routed import FEW_TOKENS
from kbit.tree.selection import SkippedLayer


@dataclass(frozen=True)
class QuantizedLayer:
    """A weight that `kbit.quantize` quantized. One that several layers share is listed once.

    Attributes:
        name: The layer's dotted name in the model.
        shape: The weight's shape.
        bytes_before: Its size in floating point.
        bytes_after: Its size when quantized, scales included.
        format: The format that it is stored in.
        method: The method that was used: `"search"` if calibration gave the layer no usable inputs.
        error: The norm of the weight's change divided by that of the weight, before any training of
            scales.
        tokens: For calibrated MoE experts, how many tokens were routed to each.
    """

    name: str
    shape: tuple[int, ...]
    bytes_before: int
    bytes_after: int
    format: Format
    method: str
    error: float
    tokens: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Report:
    """The result of `kbit.quantize`. Print it for a summary.

    Attributes:
        format: The format that was asked for, or None with mixed precision or a GGUF mix.
        method: The method that was asked for.
        backend: The backends that did the work, such as `"cpu"`.
        quantized: A record for each weight that was quantized.
        skipped: A record for each layer that was left as it was, with the reason.
        bytes_before: The size of the whole model before, with shared tensors counted once.
        bytes_after: The same afterwards, scales included.
        held_out: With `"distill"`, the loss on held-out data before and after the scales were
            trained.
    """

    format: Format | None
    method: str
    backend: str
    quantized: tuple[QuantizedLayer, ...]
    skipped: tuple[SkippedLayer, ...]
    bytes_before: int
    bytes_after: int
    held_out: tuple[float, float] | None = None

    @property
    def bits_per_weight(self) -> float:
        """The average over the quantized layers, scales included."""
        count = sum(math.prod(layer.shape) for layer in self.quantized)
        return 8 * sum(layer.bytes_after for layer in self.quantized) / max(count, 1)

    @property
    def _main_format(self) -> Format | None:
        """None also if all layers were given others."""
        is_used = not self.quantized or any(self.format == each.format for each in self.quantized)
        return self.format if is_used else None

    def __str__(self) -> str:
        target = self._main_format or f"{self.bits_per_weight:.2f} bits per weight"
        lines = [
            f"Quantized {len(self.quantized)} layers to {target} "
            f"({self.method}, {self.backend} backend): "
            f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        ]
        counts = Counter(map(_format_name, self.quantized))
        if self.format is None or counts.keys() - {str(self.format)}:
            by_size = sorted(self.quantized, key=lambda layer: layer.format.bits_per_weight)
            lines += [
                f"{counts[name]} in {name}" for name in dict.fromkeys(map(_format_name, by_size))
            ]
        if unseen := [layer.name for layer in self.quantized if layer.method != self.method]:
            lines.append(f"By search, for want of usable inputs: {some_names(unseen)}")
        if self.held_out:
            lines.append(
                "Training the scales took the held-out loss from {:.4g} to {:.4g}".format(
                    *self.held_out
                )
            )
        return "\n".join(lines + _routing_lines(self.quantized) + skipped_lines(self.skipped))


def _routing_lines(layers: Sequence[QuantizedLayer]) -> list[str]:
    by_holder = {each.name.rpartition(".")[0]: each.tokens for each in layers if each.tokens}
    if not (counts := sorted(count for each in by_holder.values() for count in each)):
        return []
    spread = f"{counts[0]:,} to {counts[-1]:,} tokens (median {counts[len(counts) // 2]:,})"
    rare = sum(count < FEW_TOKENS for count in counts)
    rest = f"; {rare:,} saw under {FEW_TOKENS}, and lean on a sample of all" if rare else ""
    return [f"{len(counts):,} experts saw {spread}{rest}"]


def _format_name(layer: QuantizedLayer) -> str:
    is_chosen_so = len(layer.shape) > 2 or layer.format._parts.activations == "fp8"
    is_per_channel = is_chosen_so and layer.format.block_size == math.prod(layer.shape[1:])
    return f"{layer.format.name}, a scale per channel" if is_per_channel else str(layer.format)


def some_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(name or "(the model itself)" for name in names[:3]) + more


def skipped_lines(skipped: Sequence[SkippedLayer]) -> list[str]:
    by_reason = defaultdict(list)
    for layer in skipped:
        by_reason[layer.reason].append(layer.name)
    return [f"Skipped {some_names(names)}: {reason}" for reason, names in by_reason.items()]


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def describe_layer(
    name: str, weight: QuantizedTensor, dense: Tensor, method: str, tokens: tuple[int, ...] | None
) -> QuantizedLayer:
    error = math.nan
    if not dense.is_meta:
        values, wide = dense.to(weight.device), torch.promote_types(dense.dtype, torch.float32)
        rows = values.split(max(CHUNK * len(values) // max(values.numel(), 1), 1))
        norm = torch.stack([torch.linalg.vector_norm(each, dtype=wide) for each in rows]).norm()
        error = float((squared_error(weight, values).sqrt() / norm).nan_to_num(0))
    sizes = tuple(weight.shape), dense.nbytes, weight.nbytes
    return QuantizedLayer(name, *sizes, weight.format, method, error, tokens)


def backend_of(weight: QuantizedTensor, method: str) -> str:
    """The one that did most of the method's work."""
    if method != "rtn":
        levels = levels_of(weight.format, weight.device)
        return dispatch.search_backend(levels, block_length(weight), weight.device)
    if not weight.format._parts.codes.absmax:
        return "reference"
    operation = "quantize" if weight.format.codebook else "quantize_rows"
    return backends.pick(operation, weight.device, kind_of(weight.format))[0]
