"""Have a causal language model write its own calibration text."""

import contextlib
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kbit.formats import Format
from kbit.formats.blocks import ceil_div
from kbit.methods.rtn import round_to_nearest
from kbit.nn.lazy_weight import decoded
from kbit.ptq import evaluation
from kbit.ptq.job import Job
from kbit.ptq.losses import sample_tokens
from kbit.tree import experts, layers
from kbit.tree.replacing import replace
from kbit.tree.running import streamed_copy, working_copy

RUN_UP = 8  # tokens that are dropped. A first token has huge activations, so it has to vary.
_AT_ONCE = 48
_LONGEST_QUESTION = 40
# Not cuDNN's, which builds a kernel for each new length.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MARK = "\ue000"  # of private use, so that no template has it


class _Template(NamedTuple):
    """The tokens that a chat template puts around messages."""

    opening: list[int]
    after_question: list[int]
    after_answer: list[int]


class _Chat:
    """The model writes both sides. Where it ends a turn, the template's tokens go in."""

    def __init__(self, template: _Template) -> None:
        self._due = deque(template.opening)
        self._ends = deque((template.after_question, template.after_answer))
        self._room: float = _LONGEST_QUESTION

    def next(self, drawn: int) -> int:
        if not self._due:
            self._room -= 1
            if drawn != self._ends[0][0] and self._room >= 0:
                return drawn
            was_question = self._room < _LONGEST_QUESTION
            self._due.extend(self._ends[0])
            self._ends.rotate()
            self._room = torch.inf if was_question else _LONGEST_QUESTION
        return self._due.popleft()


def self_written(model: Any, names: Iterable[str], count: int, length: int, job: Job) -> Tensor:
    """So many sequences, always the same. Every other one of a chat model is a conversation."""
    writer, generator = _small_copy(model, names, job), torch.Generator(job.where).manual_seed(0)
    config, template = model.config.get_text_config(), _template_of(model, job, length // 3)
    known = [getattr(config, name, None) for name in ("bos_token_id", "eos_token_id")]
    start = next((t for t in known if isinstance(t, int) and t < config.vocab_size), 0)
    keyword, steps = evaluation.cache_keyword(model) or "past_key_values", length + RUN_UP
    chats = [_Chat(template) if template and row % 2 else None for row in range(count)]
    tokens = torch.empty(count, steps, dtype=torch.int64)
    cache = None
    for step in job.track(range(ceil_div(count, _AT_ONCE) * steps), "Writing text"):
        first, at = step // steps * _AT_ONCE, step % steps
        rows = tokens[first : first + _AT_ONCE]
        if at:
            given = rows[:, :at] if cache is None else rows[:, at - 1 : at]
            kept: dict[str, Any] = {} if cache is None else {keyword: cache}
            with sdpa_kernel(_ATTENTION):
                output = writer(given.to(job.where), use_cache=True, **kept)
            cache = getattr(output, keyword, None)
            drawn = sample_tokens(output.logits[:, -1], generator).tolist()
        else:
            cache, drawn = None, [start] * len(rows)
        pairs = zip(chats[first:], drawn, strict=False)
        rows[:, at] = torch.tensor([chat.next(token) if chat else token for chat, token in pairs])
    pairs = zip(chats, tokens, strict=True)
    return torch.stack([row[:length] if chat else row[RUN_UP:] for chat, row in pairs])


def _small_copy(model: Any, names: Iterable[str], job: Job) -> Any:
    """Each token reads all weights, so they must be at hand. In 4 bits they write much the same."""
    twin = streamed_copy(model, job.where, job.release)
    for name in names:
        layer = None if experts.is_stack(twin, name) else twin.get_submodule(name)
        if layer is None or (layers.is_linear(layer) and layer is not twin.get_output_embeddings()):
            packed = round_to_nearest(decoded(layers.weight_of(twin, name)), Format("nf4"))
            replace(twin, [name], experts.as_stored(twin, name, packed))
    return working_copy(twin, job.where)


def _template_of(model: Any, job: Job, longest: int) -> _Template | None:
    """From the tokenizer that came with the model. A long system prompt is cut short."""
    roles = "user", "assistant", "user"
    with contextlib.suppress(Exception):  # there may be no tokenizer, no template, or a picky one
        tokenizer = job.tokenizer()
        messages = [{"role": role, "content": _MARK} for role in roles]
        # Some templates have the date, and a run must give the same on any day.
        fixed = {"date_string": "1 Jan 2025", "strftime_now": lambda _: "1 Jan 2025"}
        text = tokenizer.apply_chat_template(messages, tokenize=False, **fixed)
        pieces = tokenizer(text.split(_MARK)[:3], add_special_tokens=False).input_ids
        opening, *ends = pieces
        if all(pieces) and max(map(max, pieces)) < model.config.get_text_config().vocab_size:
            return _Template(opening[:-longest][:1] + opening[-longest:], *ends)
    return None
