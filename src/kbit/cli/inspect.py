"""`kbit inspect`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from kbit.checkpoint import hub
from kbit.checkpoint.inventory import Item, inventory
from kbit.cli import options, terminal
from kbit.ptq.report import format_bytes


def inspect(
    model: options.Model,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    as_json: options.Json = False,
) -> None:
    """List a checkpoint's layers with their formats and sizes."""
    items, by_format = inventory(hub.locate(model, revision, subfolder)), defaultdict(list)
    for item in items:
        by_format[item.format].append(item)
    totals = {format: _sizes(alike) for format, alike in by_format.items()}
    totals["quantized"] = _sizes([item for item in items if item.quantized])
    totals["all"] = _sizes(items)
    if as_json:
        layers = [item._asdict() | _sizes([item]) for item in items]
        terminal.show_json({"layers": layers, "totals": totals})
        return
    terminal.show_table(
        ["layer", "format", "shape", "size", "bits per weight"],
        [
            [item.name, item.format, "x".join(map(str, item.shape)), *_cells(_sizes([item]))]
            for item in items
            if len(item.shape) > 1
        ],
    )
    terminal.show()
    terminal.show_table(
        ["total", "weights", "size", "bits per weight"],
        [[name, f"{sizes['values']:,}", *_cells(sizes)] for name, sizes in totals.items()],
    )


def _sizes(items: Sequence[Item]) -> dict[str, Any]:
    values, nbytes = sum(item.values for item in items), sum(item.nbytes for item in items)
    return {"values": values, "nbytes": nbytes, "bits_per_weight": 8 * nbytes / max(values, 1)}


def _cells(sizes: dict[str, Any]) -> list[str]:
    return [format_bytes(sizes["nbytes"]), f"{sizes['bits_per_weight']:.2f}"]
