"""Compare the original with the checkpoint as it comes back from disk, and tabulate that."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress
from torch import Tensor

from kbit.layouts.header import dtype_name
from kbit.model import Report, optimize
from kbit.model.streaming import open_resident, open_streamed
from kbit.nn import QuantLinear
from kbit.ops import which_backend
from kbit.ptq import evaluation
from kbit.ptq.comparison import compare_outputs
from kbit.ptq.report import format_bytes
from kbit.ptq.samples import Sample
from kbit.tree.heap import trim_heap
from kbit.tree.running import working_dtype

_QUESTION, _OPENING = "Why is the sky blue?", "The sky is blue because"
# A model of more bytes is timed in its own dtype, which takes no more memory.
_WIDENED_UP_TO = 2**29
Figures = dict[str, Any]


def by_outputs(
    source: Path, output: Path, sample: Sample, device: torch.device, bars: Progress
) -> Figures:
    task = bars.add_task("Evaluating", total=len(sample.batches))
    before, after = (open_streamed(each, device) for each in (source, output))
    closeness = compare_outputs(before, after, sample.batches, lambda: bars.advance(task))
    return closeness._asdict() | {"sample": sample.name}


def as_language_model(
    source: Path,
    output: Path,
    tokenizer: Any,
    windows: list[Tensor],
    size: int,
    device: torch.device,
    bars: Progress,
) -> Figures:
    """`size` is the original's, in bytes."""
    task = bars.add_task("Evaluating", total=len(windows) + 2)
    models = (open_streamed(each, device) for each in (source, output))
    quality = evaluation.compare(next(models), next(models), windows, lambda: bars.advance(task))

    def opened(folder: Path, most: int) -> Any:
        gc.collect()  # the one before
        trim_heap()
        dtype = working_dtype(device) if size <= _WIDENED_UP_TO else None
        if (model := open_resident(folder, device, dtype, most)) is not None:
            optimize(model)
        return model

    def rate(model: Any) -> float:
        return torch.nan if model is None else evaluation.tokens_per_second(model, windows[0][:8])

    try:
        speed = rate(opened(source, _WIDENED_UP_TO))
    except torch.OutOfMemoryError:  # which may be why it was quantized
        speed = torch.nan
    bars.advance(task)
    after, prompt = opened(output, size), _QUESTION if tokenizer.chat_template else _OPENING
    completion = evaluation.generate(after, evaluation.encode_prompt(tokenizer, prompt), 48)
    figures = quality._asdict() | {
        "dtype": dtype_name(after.dtype),
        "tokens_per_second_before": speed,
        "tokens_per_second_after": rate(after),
        "backend": _backend(after),
        "prompt": prompt,
        "completion": tokenizer.decode(completion, skip_special_tokens=True),
    }
    bars.advance(task)
    return figures


def _backend(model: Any) -> str:
    for layer in model.modules():
        if isinstance(layer, QuantLinear):
            row = torch.empty(1, layer.in_features, dtype=model.dtype, device=model.device)
            return str(which_backend(row, layer.quantized_weight))
    return "unknown"


def table_of(report: Report, figures: Figures | None, with_speed: bool = True) -> list[list[str]]:
    names = "original", getattr(report._main_format, "name", "quantized")
    return table(names, (report.bytes_before, report.bytes_after), figures, with_speed)


def table(
    names: Sequence[str], sizes: Sequence[int], figures: Figures | None, with_speed: bool = False
) -> list[list[str]]:
    """Its first row is the header."""

    def pair(name: str, digits: int) -> list[str]:
        return [f"{known[f'{name}_{side}']:.{digits}f}" for side in ("before", "after")]

    known = figures or {}
    rows = [["", *names], ["Size as stored", *map(format_bytes, sizes)]]
    if "kl" in known:
        rows.append([f"Perplexity ({known['tokens']} tokens)", *pair("perplexity", 2)])
        rows.append(["KL from original", "0", f"{known['kl']:.4f}"])
        rows.append(["Standard error of the KL", "0", f"{known['kl_standard_error']:.4f}"])
    if "kl" in known and with_speed:
        rows.append([f"Tokens per second ({known['dtype']})", *pair("tokens_per_second", 1)])
        rows.append(["Backend", "float", known["backend"]])
    if "output" in known:
        rows.append([f"Relative error of {known['output']}", "0", f"{known['relative_error']:.2%}"])
        rows.append(["Cosine similarity", "1", f"{known['cosine_similarity']:.4f}"])
    if known.get("top1_agreement") is not None:
        rows.append(["Same top prediction", "100%", f"{known['top1_agreement']:.1%}"])
    return rows
