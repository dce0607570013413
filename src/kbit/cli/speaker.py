"""What the commands that run a language model share."""

from typing import Annotated, Any

import torch
import typer

from kbit._extras import require
from kbit.checkpoint import hub
from kbit.cli import options, terminal
from kbit.model import load, optimize
from kbit.ptq import evaluation
from kbit.tree.running import working_dtype

MaxTokens = Annotated[int, typer.Option(min=1, help="The most tokens to generate.")]
Temperature = Annotated[
    float, typer.Option(min=0, help="The sampling temperature. 0 always takes the likeliest token.")
]
Seed = Annotated[int | None, typer.Option(help="A random seed, which makes sampling repeatable.")]


def open_model(
    name: str, revision: str | None, subfolder: str | None, device: str | None, seed: int | None
) -> tuple[Any, Any]:
    """The optimized model, and its tokenizer."""
    target = options.parse_device(device)
    options.quiet_transformers()
    folder = hub.locate(name, revision, subfolder)
    model = load(folder, device=target, dtype=working_dtype(target))
    tokenizer = hub.read_tokenizer(folder)
    if reason := evaluation.why_not_language_model(model, tokenizer):
        raise ValueError(f"cannot generate: {reason}")
    optimize(model)
    if seed is not None:
        torch.manual_seed(seed)
    return model, tokenizer


def streamer_for(tokenizer: Any) -> Any:
    """It prints the new text as it comes."""

    class Streamer(require("transformers").TextStreamer):  # type: ignore[misc]
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            print(terminal.printable(text), end="\n" if stream_end else "", flush=True)

    return Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
