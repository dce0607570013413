"""The picture that `kbit quantize --plot` draws."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from kbit._extras import require
from kbit.model import Report


def _new_figure() -> Any:
    return require("matplotlib.figure").Figure(figsize=(8, 4), layout="constrained")


def check(file: Path) -> None:
    """All that could go wrong, before any long work."""
    kinds = _new_figure().canvas.get_supported_filetypes()
    if file.suffix[1:].lower() not in kinds:
        raise ValueError(f"--plot needs a name that ends in .png, .svg or .pdf, not {file.name}")
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise ValueError(f"--plot cannot write {file}")


def errors_by_layer(report: Report, file: Path) -> None:
    """A series for each kind of layer, that is, each name without its numbers."""
    series, figure = defaultdict(list), _new_figure()
    for index, layer in enumerate(report.quantized):
        kind = re.split(r"(?:^|\.)\d+\.", layer.name)[-1]
        series["" if kind.isdigit() else kind].append((index, 100 * layer.error))
    axes = figure.subplots()
    for kind, points in series.items():
        axes.plot(*zip(*points, strict=True), ".", label=kind.replace("$", r"\$") or "layers")
    axes.set(xlabel="layer, in the model's order", ylabel="relative error of the weight, %")
    axes.set(title=f"{report.format or 'Mixed formats'}; {report.method}", ylim=(0, None))
    if 0 < len(series) <= 12:
        figure.legend(loc="outside right upper", fontsize="small")
    figure.savefig(file, dpi=120)
