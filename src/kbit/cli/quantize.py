"""`kbit quantize`."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.progress import Progress

from kbit._version import __version__
from kbit.checkpoint import atomic, gguf, hub
from kbit.checkpoint.publishing import publishing, spare_bytes
from kbit.checkpoint.writer import write_checkpoint
from kbit.cli import assessment, card, options, plot, runtimes, terminal
from kbit.cli.assessment import Figures
from kbit.cli.journal import Journal, digest, digest_of_model
from kbit.layouts.untrusted import CheckpointError
from kbit.model import Report, streaming
from kbit.ptq import evaluation
from kbit.ptq.allocation import check_calibratable
from kbit.ptq.choices import LLAMA_CPP
from kbit.ptq.data import batches_from_text
from kbit.ptq.job import Job
from kbit.ptq.plan import Plan
from kbit.ptq.recipe import Recipe, make_recipe
from kbit.ptq.samples import NoSample, make_sample
from kbit.ptq.text import as_text, read_passages

_OPENING_SIZE = 1000  # characters that mark a text as part of another


def quantize(
    context: typer.Context,
    model: options.Model,
    output: options.OutputOrFile,
    runtime: options.Runtime = None,
    format_name: Annotated[
        str | None,
        options.format_option("--format", help=f"{options.FORMATS} [default: nf4, or by --for]"),
    ] = None,
    method: Annotated[
        str,
        typer.Option(
            help="How weights are rounded, from fastest to most accurate: rtn (round to nearest), "
            "search (for better scales), or with calibration data gptq and distill. "
            "[default: search; gptq with --for or a .gguf output]",
            show_default=False,
        ),
    ] = "search",
    bits: Annotated[
        float | None,
        typer.Option(
            help="Mixed precision: choose each layer's format to average this many bits per weight."
        ),
    ] = None,
    size: Annotated[
        str | None, typer.Option(help="Mixed precision to fit a file size, such as 4GB or 700MiB.")
    ] = None,
    calibration: Annotated[
        Path | None,
        typer.Option(
            help="Calibration data for gptq, distill, --bits and --size: a text file, a folder or "
            "a dataset on the Hub. [default: text that the model generates]"
        ),
    ] = None,
    calibration_tokens: Annotated[
        int | None,
        typer.Option(
            help="How many tokens to calibrate on. Fewer take less time, and are a little less "
            "accurate. [default: by method and data]"
        ),
    ] = None,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume", help="Continue an interrupted calibrated run with the same options."
        ),
    ] = False,
    block_size: options.BlockSize = None,
    nested: options.Nested = False,
    threshold: Annotated[
        float | None,
        typer.Option(
            help="For int8 (LLM.int8): input features that reach this magnitude stay in floating "
            "point. 0 turns that off. [default: 6]"
        ),
    ] = None,
    activations: Annotated[
        str | None,
        typer.Option(help="Quantize activations too (W8A8). Only fp8, with --format fp8."),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(
            help="Modules to leave in floating point, by name or pattern, such as layers.0 or "
            "'*_proj'. May be repeated."
        ),
    ] = None,
    head: Annotated[
        str | None, options.format_option(help="Quantize the output head too, to this format.")
    ] = None,
    embeddings: Annotated[
        str | None, options.format_option(help="Quantize the embeddings too, to this format.")
    ] = None,
    convolutions: Annotated[
        str | None, options.format_option(help="Quantize convolutions too, to this format.")
    ] = None,
    override: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN=FORMAT",
            help="Another format, or float, for the modules that match, such as down_proj=int8. "
            "May be repeated.",
        ),
    ] = None,
    text: options.Text = None,
    inputs: options.Inputs = None,
    no_eval: Annotated[
        bool, typer.Option("--no-eval", help="Skip the comparison with the original.")
    ] = False,
    plot_file: Annotated[
        Path | None,
        typer.Option("--plot", help="Plot each layer's error to this .png, .svg or .pdf file."),
    ] = None,
    pre_tokenizer: options.PreTokenizer = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    device: options.DeviceName = None,
    as_json: options.Json = False,
) -> None:
    """Quantize a model, save it, and compare it with the original."""
    asked: dict[str, Any] = {"format": format_name, "block_size": block_size, "bits": bits}
    asked |= {"nested": nested or None, "method": method, "threshold": threshold}
    asked |= {"skip": skip or (), "overrides": _parse_overrides(override or ())}
    asked |= {"head": head, "embeddings": embeddings, "convolutions": convolutions}
    asked |= {"activations": activations, "calibration_tokens": calibration_tokens}
    asked["size"] = None if size is None else options.parse_size(size)
    runtime, origin = runtimes.runtime_of(runtime, output), context.get_parameter_source("method")
    if calibrates := bool(runtime) and getattr(origin, "name", None) == "DEFAULT":
        asked["method"] = "gptq"
    # A runtime may have a format of its own for these options, once the model is known.
    recipe = make_recipe(**dict(asked, block_size=None) if runtime and not format_name else asked)
    target = options.parse_device(device)
    folder = options.new_output(output, runtime == LLAMA_CPP, pre_tokenizer)
    if text and inputs:
        raise ValueError("give --text or --inputs, not both")
    if (given := text or inputs) and no_eval:
        raise ValueError(
            f"{'--text' if text else '--inputs'} is for the evaluation, which --no-eval turns off"
        )
    if calibration and not recipe.needs_data:
        raise ValueError(
            f"--calibration is for gptq, distill, --bits and --size; {method} uses none"
        )
    if plot_file:
        plot.check(plot_file)
    options.quiet_transformers()
    passages = read_passages(text, "test")
    material = read_passages(calibration) if calibration else None

    # All that can be refused is, before the long work.
    source = hub.locate(model, revision, subfolder, whole=True)
    network, tokenizer = streaming.open_float(source), hub.read_tokenizer(source)
    windows, sample, why_not = [], None, "--no-eval" if no_eval else None
    is_causal = not evaluation.why_not_language_model(network, True)
    if inputs and is_causal:
        passages = read_passages(inputs, "test")
    if material and not no_eval:
        _check_apart(as_text(material, None), as_text(passages, None))
    if is_causal and not no_eval:
        if not (why_not := evaluation.why_not_language_model(network, tokenizer)):
            content, length = as_text(passages, tokenizer), evaluation.context_length(network)
            windows = evaluation.make_windows(tokenizer, content, length)
    elif not no_eval:
        try:
            sample = make_sample(network, tokenizer, source, given)
        except NoSample as error:
            why_not = str(error)
    if why_not and given:
        raise ValueError(f"{'--text' if text else '--inputs'} cannot be used: {why_not}")
    if calibrates and not (is_causal or material):
        asked["method"] = method  # it cannot write its own text
    context.params["method"] = asked["method"]
    recipe, plan, layout = runtimes.choose(runtime, network, tokenizer, pre_tokenizer, asked)
    if not plan.sharers:
        raise ValueError(f"{model} has no layer to quantize{_hint(plan)}")
    if recipe.size and layout != runtimes.GGUF and source.is_dir():
        packed = {name for names in plan.sharers.values() for name in names}
        recipe = recipe._replace(reserved=spare_bytes(network, source, packed))
    data, journal, content = None, None, as_text(material, tokenizer) if material else ""
    if material:
        data = batches_from_text(network, tokenizer, content, calibration_tokens)
    if recipe.needs_data:
        check_calibratable(network, plan, recipe, streaming.releasing(Job()))
        settings = {f"--{key.replace('_', '-')}": repr(value) for key, value in asked.items()}
        settings |= {"--for": str(runtime), "--device": target.type, "kbit's version": __version__}
        settings["the model"] = digest_of_model(source)
        settings["the calibration text"] = digest([content.encode(errors="replace")])
        journal = Journal(output, settings, resume)

    with terminal.progress_bars() as bars:
        report = _with_progress(network, recipe, data, target, journal, bars)
        task, command = bars.add_task("Saving", total=1), card.command_of(context)
        if layout == runtimes.GGUF:
            gguf.save(network, folder, tokenizer, pre_tokenizer)
        else:
            with _staged(network, tokenizer, source, subfolder, folder, layout) as staged:
                inherited = card.inherited_card(staged, model, "quantized")
                card.write(staged / card.README, _card(inherited, command, report, None))
        bars.advance(task)
        if journal:
            journal.discard()
        serve = runtime and runtimes.serving(runtime, network, folder)
        del network
        if plot_file:
            plot.errors_by_layer(report, plot_file)
        figures = None
        try:
            if sample:
                figures = assessment.by_outputs(source, folder, sample, target, bars)
            elif windows:
                figures = assessment.as_language_model(
                    source, folder, tokenizer, windows, report.bytes_before, target, bars
                )
                figures["sample"] = given.name if given else "the built-in text"
        except CheckpointError:
            raise
        except Exception as error:  # a model's own code, on inputs that kbit had to guess
            why_not = f"the comparison failed with {error!r}"
            warnings.warn(f"the model is saved, but {why_not}", stacklevel=1)
    if figures and layout != runtimes.GGUF:
        with atomic.replacing_file(folder / card.README) as file:
            card.write(file, _card(inherited, command, report, figures))

    if as_json:
        places = {"model": model, "output": str(output), "device": str(target)}
        results = {"bits_per_weight": report.bits_per_weight, "evaluation": figures, "serve": serve}
        terminal.show_json(places | vars(report) | results)
    else:
        _show(report, figures)
        terminal.show(f"\nNot evaluated: {why_not}" if why_not else "")
        terminal.show(f"Saved to {output}" + (f"\nServe it with: {serve}" if serve else ""))


@contextlib.contextmanager
def _staged(
    model: Any,
    tokenizer: Any,
    source: Path,
    subfolder: str | None,
    target: Path,
    layout: str | None,
) -> Iterator[Path]:
    """A folder is copied with the new weights. A GGUF file has nothing to copy."""
    if source.is_dir():
        with publishing(model, source, hub.root_of(source, subfolder), target, layout) as staged:
            yield staged
    else:
        with atomic.replacing_folder(target, outdated=None) as staged:
            write_checkpoint(model, staged, tokenizer, layout)
            yield staged


def _with_progress(
    model: Any,
    recipe: Recipe,
    data: Any,
    device: torch.device,
    journal: Journal | None,
    bars: Progress,
) -> Report:
    """Each phase gets a bar when it starts."""
    add_bar = functools.cache(lambda: bars.add_task("Quantizing", total=None))
    job = Job(device, lambda steps, name: bars.track(steps, description=name))
    job = job._replace(remember=journal.remember) if journal else job
    return streaming.quantize_and_release(
        model,
        recipe,
        data,
        job,
        lambda _, done, total: bars.update(add_bar(), completed=done, total=total),
    )


def _parse_overrides(given: Sequence[str]) -> dict[str, str | None]:
    overrides: dict[str, str | None] = {}
    for each in given:
        pattern, _, name = each.rpartition("=")
        if not pattern or not name:
            raise ValueError(f"--override takes PATTERN=FORMAT, not {each!r}")
        overrides.pop(pattern, None)  # the later one counts as later
        overrides[pattern] = None if name.lower() in ("none", "float") else name.lower()
    return overrides


def _check_apart(material: str, content: str) -> None:
    if material[:_OPENING_SIZE] in content or content[:_OPENING_SIZE] in material:
        raise ValueError(
            "the calibration text overlaps the evaluation text, so the results would look too "
            "good; give another --calibration or --text"
        )


def _hint(plan: Plan) -> str:
    has_convolutions = any("Conv" in layer.reason for layer in plan.skipped)
    return "; try --convolutions int8" if has_convolutions else ""


def _card(inherited: str, command: list[object], report: Report, figures: Figures | None) -> str:
    rows = assessment.table_of(report, figures, with_speed=False)
    sample = figures["sample"] if figures else None
    return card.with_section(inherited, "Quantization", command, report, rows, sample)


def _show(report: Report, figures: Figures | None) -> None:
    terminal.show(f"\n{report}")
    if figures is None:
        return
    header, *rows = assessment.table_of(report, figures)
    terminal.show()
    terminal.show_table(header, rows)
    terminal.show(f"\nCompared on {figures['sample']}")
    if "prompt" in figures:
        terminal.show(f"\n> {figures['prompt']}\n{figures['completion'].strip()}")
