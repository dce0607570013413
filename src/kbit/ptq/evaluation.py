"""Measure what quantizing did to a causal language model: its quality and its speed."""

import inspect
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

WINDOW = 512
MAX_TOKENS = 4096
_TIMED_TOKENS = 32
_STRETCHES = 16  # neighbouring tokens are alike, so the standard error is that of longer stretches
_SPARE_TOKENS = 256  # the last few depend on where the text was cut
_ROWS_AT_ONCE = 32  # of logits, which with a large vocabulary outweigh a small model


class Quality(NamedTuple):
    perplexity_before: float
    perplexity_after: float
    kl: float
    """Mean KL(before || after) of the next-token distributions, in nats."""
    kl_standard_error: float
    top1_agreement: float
    """The share of positions at which the likeliest token stays the same."""
    tokens: int


def why_not_language_model(model: Any, tokenizer: Any) -> str | None:
    """None if the model can continue a text."""
    takes_text = model.main_input_name == "input_ids" and not model.config.is_encoder_decoder
    if not (takes_text and model.can_generate()):
        return f"{type(model).__name__} is not a causal language model"
    return "the model has no tokenizer" if tokenizer is None else None


def context_length(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def cache_keyword(model: Any) -> str | None:
    """The name under which this version of transformers passes the model its KV cache."""
    takes = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in takes), None)


def first_tokens(tokenizer: Any, text: str, count: int) -> list[int]:
    """A tokenizer takes hundreds of bytes per character, so it gets little more than it needs."""
    size = 4 * count
    while True:
        ids: list[int] = tokenizer(text[:size], add_special_tokens=False, verbose=False).input_ids
        if size >= len(text) or len(ids) > count + _SPARE_TOKENS:
            return ids[:count]
        size *= 2


def marks_of(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that it puts before and after a text."""
    marked, bare = (tokenizer("a", add_special_tokens=add).input_ids for add in (True, False))
    at = marked.index(bare[0]) if bare else 0  # a vocabulary need not have the letter
    return marked[:at], marked[at + len(bare) :]


def make_windows(
    tokenizer: Any, text: str, context: int | None, most: int = MAX_TOKENS
) -> list[Tensor]:
    """The text's first tokens, cut into windows that are scored independently.

    Each starts as the tokenizer starts a text: without its BOS, Gemma predicts nonsense.
    """
    ids = first_tokens(tokenizer, text, most)
    if len(ids) < 2:
        raise ValueError("the text is too short to evaluate on: it needs at least 2 tokens")
    head = marks_of(tokenizer)[0]
    size = max(min(WINDOW, context or WINDOW) - len(head), 1)
    windows = (head + ids[start : start + size] for start in range(0, len(ids), size))
    return [torch.tensor(window) for window in windows if len(window) > 1]


@torch.no_grad()  # in inference mode, a streamed weight has no views
def compare(before: Any, after: Any, windows: list[Tensor], advance: Callable[[], None]) -> Quality:
    pieces = []
    for window in windows:
        pieces += _by_token(_logits(before, window), _logits(after, window), window[1:, None])
        advance()
    *losses, kl, same = torch.cat(pieces, 1).double()
    means = torch.stack([each.mean() for each in kl.tensor_split(min(_STRETCHES, len(kl)))])
    error = means.std().item() / len(means) ** 0.5 if len(means) > 1 else torch.nan
    first, second = (each.mean().exp().item() for each in losses)
    return Quality(
        first, second, kl.mean().item(), error, same.mean().item(), sum(map(len, windows))
    )


def _by_token(before: Tensor, after: Tensor, targets: Tensor) -> list[Tensor]:
    """In pieces: the two models' losses, their divergence, and whether their best tokens agree."""
    if before.shape != after.shape:
        raise ValueError(f"one model has {before.shape[1]} tokens, and the other {after.shape[1]}")
    pieces = []
    for *logits, wanted in zip(
        *(t.split(_ROWS_AT_ONCE) for t in (before, after, targets)), strict=True
    ):
        p, q = (rows.float().log_softmax(-1) for rows in logits)
        losses = [-log_p.gather(1, wanted.to(p.device))[:, 0] for log_p in (p, q)]
        pieces.append(torch.stack([*losses, divergence(p, q, 1), p.argmax(1) == q.argmax(1)]).cpu())
    return pieces


def divergence(p: Tensor, q: Tensor, dim: int | None = None) -> Tensor:
    """KL, summed. A token that `p` rules out adds nothing, though 0 * -inf is NaN."""
    return (p - q).mul_(p.exp()).masked_fill_(p.isneginf(), 0).sum(dim)


def _logits(model: Any, window: Tensor) -> Tensor:
    logits: Tensor = model(window[None].to(model.device), use_cache=False).logits
    return logits[0, :-1]


def log_probabilities(model: Any, window: Tensor) -> Tensor:
    return _logits(model, window).float().log_softmax(-1)


def tokens_per_second(model: Any, prompt: Tensor) -> float:
    """Greedy generation at batch size 1."""
    count, seconds = min(_TIMED_TOKENS, (context_length(model) or WINDOW) - len(prompt)), []
    for tokens in (min(3, count), count, count, count):  # the first round compiles kernels
        start = time.perf_counter()
        generate(model, prompt, tokens, min_new_tokens=tokens)
        seconds.append(time.perf_counter() - start)
    return count / statistics.median(seconds[1:])


def encode_prompt(tokenizer: Any, prompt: str, chat: bool = True) -> Tensor:
    """Token ids, as a user's message if the tokenizer has a chat template."""
    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    else:
        ids = tokenizer(prompt).input_ids
    if not ids:
        raise ValueError("the prompt is empty")
    return torch.tensor(ids)


def generate(
    model: Any, prompt: Tensor, max_tokens: int, temperature: float = 0, **options: Any
) -> list[int]:
    """The new tokens, up to the end of the model's context. Temperature 0 is greedy."""
    room = (context_length(model) or len(prompt) + max_tokens) - len(prompt)
    if room < 1:
        raise ValueError(f"the prompt's {len(prompt)} tokens fill the model's context")
    if temperature:
        options["temperature"] = temperature
    ids = prompt[None].to(model.device)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=min(max_tokens, room),
        do_sample=temperature > 0,
        **options,
    )
    return list(output[0, len(prompt) :].tolist())
