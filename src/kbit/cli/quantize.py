"""`kbit quantize`."""

from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.progress import Progress
from torch import Tensor

from kbit.checkpoint import atomic, hub
from kbit.checkpoint.pretrained import open_float_model
from kbit.cli import options, plot, terminal
from kbit.layouts.header import dtype_name
from kbit.model import Report, load, save, streaming
from kbit.nn import QuantLinear
from kbit.ops import which_backend
from kbit.ptq import evaluation
from kbit.ptq.allocation import check_calibratable
from kbit.ptq.data import batches_from_text
from kbit.ptq.recipe import make_recipe
from kbit.ptq.report import format_bytes
from kbit.ptq.text import read_text
from kbit.tree.running import working_dtype
from kbit.tree.selection import select

_QUESTION, _OPENING = "Why is the sky blue?", "The sky is blue because"
_OPENING_SIZE = 1000  # characters that mark a text as part of another


def quantize(
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    format_name: Annotated[
        str | None, typer.Option("--format", help=f"{options.FORMATS} [default: nf4]")
    ] = None,
    method: Annotated[str, typer.Option(help="rtn, search, or gptq, which calibrates.")] = "search",
    bits: Annotated[float | None, typer.Option(help="Mix formats to meet this average.")] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="A text for gptq and --bits. [default: the model's own]")
    ] = None,
    block_size: options.BlockSize = None,
    nested: options.Nested = False,
    threshold: Annotated[float | None, typer.Option(help="For int8 outliers. [default: 6]")] = None,
    skip: Annotated[list[str] | None, typer.Option(help="A module to leave in float.")] = None,
    text: Annotated[Path | None, typer.Option(help="Evaluate on this file's text.")] = None,
    no_eval: Annotated[bool, typer.Option("--no-eval", help="Only quantize and save.")] = False,
    plot_file: Annotated[
        Path | None, typer.Option("--plot", help="Draw each layer's error.")
    ] = None,
    device: options.DeviceName = None,
    as_json: options.Json = False,
) -> None:
    """Quantize a Hugging Face model, save it, and compare it with the original."""
    recipe = make_recipe(
        format_name, block_size, nested or None, method, bits, threshold, skip or ()
    )
    target = options.parse_device(device)
    if output.suffix == ".safetensors":
        raise ValueError("--output names a folder, not a .safetensors file")
    atomic.check_new_folder(output.expanduser())
    if text and no_eval:
        raise ValueError("--text is for the evaluation, which --no-eval turns off")
    if calibration and not recipe.needs_data:
        raise ValueError(f"--calibration is for --method gptq and --bits; {method} uses none")
    content, material = read_text(text), read_text(calibration) if calibration else None
    if (
        material
        and not no_eval
        and (material[:_OPENING_SIZE] in content or content[:_OPENING_SIZE] in material)
    ):
        raise ValueError(
            "the calibration text overlaps the evaluation text, which would flatter it"
        )
    if plot_file:
        plot.check(plot_file)
    options.quiet_transformers()
    source = hub.locate(model)
    network, tokenizer = open_float_model(source), hub.read_tokenizer(source)
    why_not = "--no-eval" if no_eval else evaluation.why_not_language_model(network, tokenizer)
    windows = []
    if not why_not:
        windows = evaluation.make_windows(tokenizer, content, evaluation.context_length(network))
    elif text:
        raise ValueError(f"--text cannot be used: {why_not}")
    if not (groups := select(network, recipe.skip)[0]):
        raise ValueError(f"{model} has no layer to quantize")
    if bits is not None:
        check_calibratable(network, [names[0] for names in groups], bits)
    data = batches_from_text(network, tokenizer, material) if material else None

    with terminal.progress_bars() as bars:
        task = bars.add_task("Quantizing", total=None)
        report = streaming.quantize_and_release(
            network,
            lambda _, done, total: bars.update(task, completed=done, total=total),
            format=recipe.format,
            method=method,
            bits=bits,
            calibration=data,
            threshold=threshold,
            skip=recipe.skip,
            compute_device=target,
        )
        task = bars.add_task("Saving", total=1)
        save(network, output, tokenizer=hub.Preprocessors(source, tokenizer))
        bars.advance(task)
        del network
        if plot_file:
            plot.errors_by_layer(report, plot_file)
        measured = None if why_not else _evaluate(source, output, tokenizer, windows, target, bars)

    if as_json:
        places = {"model": model, "output": str(output), "device": str(target)}
        terminal.show_json(
            places
            | vars(report)
            | {"bits_per_weight": report.bits_per_weight, "evaluation": measured}
        )
    else:
        _show(report, measured)
        terminal.show(f"\nNot evaluated: {why_not}" if why_not else "")
        terminal.show(f"Saved to {output}")


def _evaluate(
    source: Path,
    output: Path,
    tokenizer: Any,
    windows: list[Tensor],
    device: torch.device,
    bars: Progress,
) -> dict[str, Any]:
    """Compare the original with the checkpoint as it comes back from disk."""
    task = bars.add_task("Evaluating", total=len(windows) + 2)
    after = load(output, device=device, dtype=working_dtype(device))
    before = load(source, device=device, dtype=after.dtype)
    quality = evaluation.compare(before, after, windows, lambda: bars.advance(task))
    speeds = evaluation.tokens_per_second([before, after], windows[0][:8])
    bars.advance(task)
    prompt = _QUESTION if tokenizer.chat_template else _OPENING
    sample = evaluation.generate(after, evaluation.encode_prompt(tokenizer, prompt), 48)
    bars.advance(task)
    layer = next(module for module in after.modules() if isinstance(module, QuantLinear))
    row = torch.empty(1, layer.in_features, dtype=after.dtype, device=device)
    return quality._asdict() | {
        "tokens": sum(map(len, windows)),
        "dtype": dtype_name(after.dtype),
        "tokens_per_second_before": speeds[0],
        "tokens_per_second_after": speeds[1],
        "backend": str(which_backend(row, layer.quantized_weight)),
        "prompt": prompt,
        "completion": tokenizer.decode(sample, skip_special_tokens=True),
    }


def _show(report: Report, measured: dict[str, Any] | None) -> None:
    terminal.show(f"\n{report}")
    if measured is None:
        return

    def pair(name: str, digits: int) -> list[str]:
        return [f"{measured[f'{name}_{side}']:.{digits}f}" for side in ("before", "after")]

    terminal.show()
    terminal.show_table(
        ["", "original", report.format.name if report.format else "mixed"],
        [
            ["Size as stored", format_bytes(report.bytes_before), format_bytes(report.bytes_after)],
            [f"Perplexity ({measured['tokens']} tokens)", *pair("perplexity", 2)],
            ["KL from original", "0", f"{measured['kl']:.4f}"],
            [f"Tokens per second ({measured['dtype']})", *pair("tokens_per_second", 1)],
            ["Backend", "PyTorch", measured["backend"]],
        ],
    )
    terminal.show(f"\n> {measured['prompt']}\n{measured['completion'].strip()}")
