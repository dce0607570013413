"""`kbit eval`."""

from pathlib import Path
from typing import Annotated

import typer

from kbit.checkpoint import hub
from kbit.checkpoint.inventory import inventory
from kbit.cli import assessment, options, terminal
from kbit.model.streaming import open_streamed
from kbit.ptq import evaluation
from kbit.ptq.comparison import compare_outputs
from kbit.ptq.samples import NoSample, make_sample
from kbit.ptq.text import as_text, read_passages

_MOST_TOKENS = 2**18


def evaluate(
    first: Annotated[
        str, typer.Argument(metavar="ORIGINAL", help=f"The original model: {options.SOURCES}")
    ],
    second: Annotated[
        str, typer.Argument(metavar="MODEL", help="The quantized model, given in the same way.")
    ],
    text: options.Text = None,
    inputs: options.Inputs = None,
    tokens: Annotated[
        int, typer.Option(min=2, max=_MOST_TOKENS, help="How many tokens of the text to use.")
    ] = evaluation.MAX_TOKENS,
    device: options.DeviceName = None,
    as_json: options.Json = False,
) -> None:
    """Compare a quantized model with its original.

    For a language model, it reports perplexity, KL divergence and how often the likeliest token
    stays the same. The two may come in either order: the less quantized counts as the original.
    """
    if text and inputs:
        raise ValueError("give --text or --inputs, not both")
    target, given = options.parse_device(device), text or inputs
    options.quiet_transformers()
    paths = {name: hub.locate(name) for name in (first, second)}
    sizes = {name: _Size(path) for name, path in paths.items()}
    names = sorted((first, second), key=lambda name: -sizes[name].quantized_bits)
    before, after = (open_streamed(paths[name], target) for name in names)
    tokenizer = hub.read_tokenizer(paths[names[0]]) or hub.read_tokenizer(paths[names[1]])
    with terminal.progress_bars() as bars:
        task = bars.add_task("Evaluating", total=None)
        if evaluation.why_not_language_model(before, True):
            try:
                sample = make_sample(before, tokenizer, paths[names[0]], given)
            except NoSample as error:
                raise ValueError(f"cannot compare them: {error}") from None
            bars.update(task, total=len(sample.batches))
            found = compare_outputs(before, after, sample.batches, lambda: bars.advance(task))
            figures = found._asdict() | {"sample": sample.name}
        else:
            if reason := evaluation.why_not_language_model(after, tokenizer):
                raise ValueError(f"cannot compare them: {reason}")
            content = as_text(read_passages(given, "test"), tokenizer)
            length = min(evaluation.context_length(m) or evaluation.WINDOW for m in (before, after))
            windows = evaluation.make_windows(tokenizer, content, length, tokens)
            bars.update(task, total=len(windows))
            figures = evaluation.compare(
                before, after, windows, lambda: bars.advance(task)
            )._asdict()
            figures["sample"] = given.name if given else "the built-in text"

    own = [sizes[name] for name in names]
    if as_json:
        places = {"original": names[0], "model": names[1], "device": str(target)}
        stored = {"bytes_before": own[0].nbytes, "bytes_after": own[1].nbytes}
        terminal.show_json(places | stored | {"bits_per_weight": own[1].bits} | figures)
        return
    header, *rows = assessment.table(names, [each.nbytes for each in own], figures)
    rows.insert(1, ["Bits per weight", *(f"{each.bits:.2f}" for each in own)])
    terminal.show_table(header, rows)
    terminal.show(f"\nCompared on {figures['sample']}")


class _Size:
    def __init__(self, path: Path) -> None:
        items = inventory(path)
        self.nbytes = sum(item.nbytes for item in items)
        self.bits = 8 * self.nbytes / max(sum(item.values for item in items), 1)
        self.quantized_bits = self.bits if any(item.quantized for item in items) else float("inf")
