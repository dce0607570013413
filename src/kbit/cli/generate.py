"""`kbit generate`."""

from typing import Annotated

import torch
import typer

from kbit._extras import require
from kbit.checkpoint import hub
from kbit.cli import options, terminal
from kbit.model import load
from kbit.ptq import evaluation
from kbit.tree.running import working_dtype


def generate(
    model: options.Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="A message or an opening.")],
    max_tokens: Annotated[int, typer.Option(min=1, help="New tokens at most.")] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    device: options.DeviceName = None,
    as_json: options.Json = False,
) -> None:
    """Generate text with a quantized or float model."""
    target = options.parse_device(device)
    options.quiet_transformers()
    folder = hub.locate(model, revision, subfolder)
    network = load(folder, device=target, dtype=working_dtype(target))
    tokenizer = hub.read_tokenizer(folder)
    if reason := evaluation.why_not_language_model(network, tokenizer):
        raise ValueError(f"cannot generate: {reason}")
    if seed is not None:
        torch.manual_seed(seed)
    ids = evaluation.encode_prompt(tokenizer, prompt, chat=not raw)

    class Streamer(require("transformers").TextStreamer):  # type: ignore[misc]
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            print(terminal.printable(text), end="\n" if stream_end else "", flush=True)

    streamer = None if as_json else Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    tokens = evaluation.generate(network, ids, max_tokens, temperature, streamer=streamer)
    if as_json:
        completion = tokenizer.decode(tokens, skip_special_tokens=True)
        terminal.show_json({"prompt": prompt, "completion": completion, "tokens": len(tokens)})
