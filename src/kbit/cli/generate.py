"""`kbit generate`."""

from typing import Annotated

import typer

from kbit.cli import options, speaker, terminal
from kbit.ptq import evaluation


def generate(
    model: options.Model,
    prompt: Annotated[
        str,
        typer.Argument(metavar="PROMPT", help="A message to a chat model, or a text to continue."),
    ],
    max_tokens: speaker.MaxTokens = 128,
    temperature: speaker.Temperature = 0,
    seed: speaker.Seed = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, without the chat template.")
    ] = False,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    device: options.DeviceName = None,
    as_json: options.Json = False,
) -> None:
    """Generate text with a quantized or float model."""
    network, tokenizer = speaker.open_model(model, revision, subfolder, device, seed)
    ids = evaluation.encode_prompt(tokenizer, prompt, chat=not raw)
    streamer = None if as_json else speaker.streamer_for(tokenizer)
    tokens = evaluation.generate(network, ids, max_tokens, temperature, streamer=streamer)
    if as_json:
        completion = tokenizer.decode(tokens, skip_special_tokens=True)
        terminal.show_json({"prompt": prompt, "completion": completion, "tokens": len(tokens)})
