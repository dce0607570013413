"""How fast a language model generates and reads, through the calls that a user makes."""

import functools
from typing import Any, NamedTuple

import torch

from kbit.bench.timing import eager_us
from kbit.tree.memory import model_bytes

_LARGER_THAN_CACHES = 2**28  # bytes


class Rates(NamedTuple):
    generated_per_second: float
    """Tokens of the whole batch, by the wall clock of `generate` with its prompt."""
    prompt_per_second: float
    bandwidth_share: float
    """The bytes of weights that generating reads in a second, over those that a copy moves."""


def time_generation(model: Any, rows: int, context: int, tokens: int) -> float:
    """Seconds for `tokens` greedy ones after a prompt of `context`."""
    ids = _prompt(model, rows, context)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "num_beams": 1}
    return _seconds(functools.partial(model.generate, ids, **lengths, **options), model.device)


@torch.no_grad()
def time_prompt(model: Any, length: int) -> float:
    options = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
    return _seconds(functools.partial(model, _prompt(model, 1, length), **options), model.device)


def measure(model: Any, rows: int, context: int, tokens: int, prompt: int) -> Rates:
    seconds = time_generation(model, rows, context, tokens)
    share = _bytes_per_token(model) * tokens / seconds / _copy_rate(model.device)
    return Rates(rows * tokens / seconds, prompt / time_prompt(model, prompt), share)


def _prompt(model: Any, rows: int, length: int) -> torch.Tensor:
    words = model.config.get_text_config().vocab_size
    return torch.randint(words // 4, words // 2, (rows, length), device=model.device)


def _seconds(call: Any, device: torch.device) -> float:
    return eager_us({"": [call]}, device, rounds=3, passes=1)[""] / 1e6


def _bytes_per_token(model: Any) -> int:
    """Of the decoder's blocks and the head. An embedding gives only a row."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    without_head = torch.nn.ModuleList(child for child in decoder.children() if child is not head)
    return model_bytes(without_head) - model_bytes(model.get_input_embeddings()) + model_bytes(head)


@functools.cache
def _copy_rate(device: torch.device) -> float:
    """Bytes read and written in a second."""
    source, target = torch.ones(2, _LARGER_THAN_CACHES, dtype=torch.uint8, device=device)
    return 2 * _LARGER_THAN_CACHES / _seconds(functools.partial(target.copy_, source), device)
