"""`kbit chat`."""

import sys
import warnings
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import typer

from kbit._extras import require
from kbit.cli import options, speaker
from kbit.fused.cache import is_plain
from kbit.ptq import evaluation

_HELP = "Each line is a message. /clear starts again, and /exit or Ctrl-D ends."


def chat(
    model: options.Model,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    max_tokens: speaker.MaxTokens = 512,
    temperature: speaker.Temperature = 0,
    seed: speaker.Seed = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    device: options.DeviceName = None,
) -> None:
    """Chat with a model in the terminal.

    Each line is a message. /clear starts again, and /exit or Ctrl-D ends.
    """
    network, tokenizer = speaker.open_model(model, revision, subfolder, device, seed)
    if not tokenizer.chat_template:
        raise ValueError(f"{model} has no chat template; try kbit generate")
    conversation = _Conversation(network, tokenizer, system)
    for line in _lines():
        if line == "/exit":
            break
        if line == "/clear":
            conversation = _Conversation(network, tokenizer, system)
        elif line == "/help":
            print(_HELP)
        elif line:
            conversation.answer(line, max_tokens, temperature)


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        print(_HELP)
    while True:
        try:
            yield input("> " if sys.stdin.isatty() else "").strip()
        except (EOFError, KeyboardInterrupt):
            return


class _Conversation:
    def __init__(self, model: Any, tokenizer: Any, system: str | None) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._system = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []
        self._cache: Any = None
        self._cached: list[int] = []

    def answer(self, message: str, max_tokens: int, temperature: float) -> None:
        """Ctrl-C drops the answer, and the message with it."""
        turns = [*self._turns, {"role": "user", "content": message}]
        context = evaluation.context_length(self._model) or sys.maxsize
        room = context - min(max_tokens, context // 2)
        while len(ids := self._encode(turns)) > room and len(turns) > 1:
            warnings.warn(
                "the model's context is full, so the oldest turns are dropped", stacklevel=1
            )
            turns = turns[2:]
        if len(ids) >= context:
            warnings.warn(
                f"that message fills the model's {context} tokens of context", stacklevel=1
            )
            return
        given = {"streamer": speaker.streamer_for(self._tokenizer), **self._cache_for(ids)}
        try:
            new = evaluation.generate(
                self._model, torch.tensor(ids), max_tokens, temperature, **given
            )
        except KeyboardInterrupt:
            print()
            return
        text = self._tokenizer.decode(new, skip_special_tokens=True)
        self._turns, self._cached = [*turns, {"role": "assistant", "content": text}], ids + new[:-1]

    def _encode(self, turns: list[dict[str, str]]) -> list[int]:
        options = {"add_generation_prompt": True, "return_dict": False}
        try:
            return [*self._tokenizer.apply_chat_template(self._system + turns, **options)]
        except require("jinja2").TemplateError as error:
            raise ValueError(f"the model's chat template refuses this: {error}") from None

    def _cache_for(self, ids: list[int]) -> dict[str, Any]:
        """The last turn's cache, unless the template has rewritten what that holds."""
        cached, self._cached = self._cached, []
        if not cached or len(ids) <= len(cached) or ids[: len(cached)] != cached:
            self._cache = require("transformers").DynamicCache(config=self._model.config)
        name = evaluation.cache_keyword(self._model)
        is_usable = is_plain(self._cache) and not self._model.generation_config.cache_implementation
        return {name: self._cache} if name and is_usable else {}
