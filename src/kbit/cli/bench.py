"""`kbit bench`."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import torch
import typer

from kbit.bench import language_model, suite
from kbit.bench.contestants import DENSE
from kbit.cli import options, speaker, terminal
from kbit.cli.doctor import device_name, versions
from kbit.formats import Format
from kbit.formats.moments import MOMENT_BLOCK
from kbit.layouts import layout_for, native
from kbit.layouts.header import dtype_name
from kbit.model import optimize
from kbit.ptq import evaluation

_TOKENS, _PROMPT = 128, 512
# For each kind of device: the shapes, each with its row counts, and the dtype.
_ROWS = [1, 8, 16, 32, 64, 256, 4096]
_LAYERS = {
    "cuda": ([("4096x4096", _ROWS), ("14336x4096", _ROWS), ("4096x14336", _ROWS)], "bfloat16"),
    "cpu": ([("4096x4096", [1, 8, 256])], "float32"),
}
_TRAINING = {
    "cuda": ([("16384x4096", [16384])], "float16"),
    "cpu": ([("2048x1024", [1024])], "float32"),
}
_OPTIMIZER = {
    "cuda": ([("8192x8192", [4]), ("16x4096", [448])], "bfloat16"),
    "cpu": ([("4096x4096", [1]), ("16x4096", [448])], "float32"),
}
_QAT = {
    "cuda": (
        [("x".join([str(n)] * 5), [rows]) for n, rows in ((1024, 256), (4096, 4096))],
        "float32",
    ),
    "cpu": ([("784x256x256x10", [100])], "float32"),
}
_MODES: dict[str, tuple[Any, Callable[..., Iterator[suite.LayerTiming]], object]] = {
    "--train": (_TRAINING, suite.time_training, Format("int8")),
    "--optim": (_OPTIMIZER, suite.time_optimizers, Format("dynamic8", MOMENT_BLOCK)),
    "--qat": (_QAT, suite.time_qat, "4-bit weights and activations"),
}


def bench(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]", help="A language model to time, in place of single layers."
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            help="A weight's shape as OUTxIN, such as 4096x4096; with --qat, an MLP's widths, such "
            "as 784x256x10. May be repeated."
        ),
    ] = None,
    rows: Annotated[
        list[int] | None,
        typer.Option(
            min=1, help="The batch size; with --optim, the number of tensors. May be repeated."
        ),
    ] = None,
    format_name: options.FormatName = "nf4",
    block_size: options.BlockSize = None,
    nested: options.Nested = False,
    dtype: Annotated[
        str | None,
        typer.Option(help="The dtype to compute in. [default: by device; float32 on a CPU]"),
    ] = None,
    codec: Annotated[
        bool, typer.Option(help="Also time quantizing and dequantizing a tensor.")
    ] = True,
    train: Annotated[bool, typer.Option("--train", help="Time int8 training instead.")] = False,
    optim: Annotated[bool, typer.Option("--optim", help="Time AdamW8bit instead.")] = False,
    qat: Annotated[
        bool, typer.Option("--qat", help="Time W4A4 quantization-aware training instead.")
    ] = False,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    device: options.DeviceName = None,
    as_json: options.Json = False,
) -> None:
    """Measure the speed of a model, or of single layers.

    Layers are compared with unquantized PyTorch, and with other quantization libraries that are
    installed.
    """
    modes = [mode for mode, on in zip(_MODES, (train, optim, qat), strict=True) if on]
    if len(modes) > 1:
        raise ValueError(f"choose one of {' and '.join(modes)}")
    if model is not None:
        if modes or shape or block_size or nested or dtype or format_name != "nf4":
            raise ValueError("a model is timed as it is stored; give only --rows and --device")
        network = speaker.open_model(model, revision, subfolder, device, None)[0]
        _bench_model(model, network, rows or [1], as_json)
        return
    format = Format(format_name, block_size, nested)
    layout_for(format)
    target, codec = options.parse_device(device), codec and not (modes or native.holds(format))
    table, time, subject = _MODES[modes[0]] if modes else (_LAYERS, None, format)
    defaults, default_dtype = table.get(target.type, table["cpu"])
    chosen = [(text, defaults[0][1]) for text in shape] if shape else defaults
    cases = [(_parse_shape(text, qat), rows or counts) for text, counts in chosen]
    element = options.parse_dtype(dtype or default_dtype)
    if target.type == "cuda" and target.index is not None:
        torch.cuda.set_device(target)

    layers = []
    with terminal.progress_bars() as bars:
        task = bars.add_task("Timing", total=sum(len(counts) for _, counts in cases) + codec)
        for size, counts in cases:
            for timing in (
                time(size, counts, element, target)
                if time
                else suite.time_layers(size, counts, format, element, target)
            ):
                layers.append(timing)
                bars.advance(task)
        codecs = list(suite.time_codec(format, element, target)) if codec else []
        bars.advance(task, codec)

    if as_json:
        terminal.show_json(
            {
                "device": device_name(target),
                "versions": versions(),
                "format": subject,
                "dtype": dtype_name(element),
                "layers": [dataclasses.asdict(timing) for timing in layers],
                "codec": [dataclasses.asdict(timing) for timing in codecs],
            }
        )
        return
    terminal.show(
        f"{device_name(target)}; torch {torch.__version__}; {dtype_name(element)}; {subject}"
    )
    if layers[0].device_us:
        _show_layers("Device time", [(timing, timing.device_us) for timing in layers], "rows")
    _show_layers(
        "Eager time",
        [(timing, timing.eager_us) for timing in layers],
        "tensors" if optim else "rows",
    )
    for name, reason in sorted({item for timing in layers for item in timing.refused.items()}):
        terminal.show(f"{name} cannot run a shape: {reason}")
    if codecs:
        _show_codecs(codecs)


def _bench_model(name: str, model: Any, batches: list[int], as_json: bool) -> None:
    length = evaluation.context_length(model) or _PROMPT
    tokens, prompt = min(_TOKENS, length // 2), min(_PROMPT, length)
    rates = {rows: language_model.measure(model, rows, 2, tokens, prompt) for rows in batches}
    report, where = optimize(model), device_name(model.device)
    if as_json:
        results = [{"rows": rows, **each._asdict()} for rows, each in rates.items()]
        about = {"model": name, "device": where, "dtype": dtype_name(model.dtype)}
        return terminal.show_json(about | {"optimized": report, "rates": results})
    terminal.show(f"{where}; torch {torch.__version__}; {dtype_name(model.dtype)}\n{report}\n")
    return terminal.show_table(
        ["batch", f"tokens/s, generating {tokens}", f"in a prompt of {prompt}", "of the bandwidth"],
        [[str(n), f"{new:.1f}", f"{read:.0f}", f"{s:.0%}"] for n, (new, read, s) in rates.items()],
    )


def _parse_shape(text: str, is_chain: bool) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*)" + "+" * is_chain, text):
        raise ValueError(f"a shape is OUTxIN, such as 14336x4096, not {text!r}")
    return tuple(map(int, text.split("x")))


def _show_layers(
    title: str, results: list[tuple[suite.LayerTiming, dict[str, float]]], unit: str
) -> None:
    others = list(dict.fromkeys(name for _, times in results for name in times if name != DENSE))
    terminal.show(f"\n{title} in microseconds, and speed relative to dense")
    terminal.show_table(
        ["weight", unit, DENSE, *others, "kbit backend"],
        [
            [
                "x".join(map(str, timing.shape)),
                str(timing.rows),
                f"{times[DENSE]:.1f}",
                *(
                    f"{times[n]:.1f} {times[DENSE] / times[n]:5.2f}x" if n in times else "-"
                    for n in others
                ),
                timing.backend,
            ]
            for timing, times in results
        ],
    )


def _show_codecs(timings: list[suite.CodecTiming]) -> None:
    terminal.show(f"\n{timings[0].values:,} values in microseconds, and share of copy bandwidth")
    terminal.show_table(
        ["", *timings[0].eager_us],
        [
            [t.operation, *(f"{us:.0f} {t.share_of_copy[n]:5.2f}" for n, us in t.eager_us.items())]
            for t in timings
        ],
    )
