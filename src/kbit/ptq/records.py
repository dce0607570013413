"""Find the text in the records of a dataset."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kbit._extras import require

Passage = str | list[dict[str, str]]
"""A text, or a conversation's messages."""

# The first of these that a record has is its text.
_FIELDS = (
    *[(name,) for name in ("text", "messages", "conversations", "conversation")],
    *[("instruction", "input", "output"), ("instruction", "output"), ("prompt", "completion")],
    *[("prompt", "response"), ("question", "answer"), ("content",), ("sentence",)],
)
_ROLES = {"human": "user", "gpt": "assistant"}


def passages_of(records: Iterable[Mapping[str, Any]], source: object) -> Iterator[Passage]:
    fields: list[str] = []
    for number, record in enumerate(records, 1):
        fields = fields or _text_fields(record, source)
        for field in fields:
            value = record.get(field)
            if isinstance(value, list):
                yield [_message(turn, f"{source}, record {number}") for turn in value]
            elif value is not None and not isinstance(value, dict | bytes):
                yield str(value)
            elif len(fields) == 1 and any(record.values()):
                raise ValueError(f'{source}, record {number}: expected a "{field}" string')


def _text_fields(record: Mapping[str, Any], source: object) -> list[str]:
    names = {name.strip().lower(): name for name in record}
    for fields in _FIELDS:
        if names.keys() >= set(fields):
            return [names[field] for field in fields]
    raise ValueError(
        f'{source} has no field named "text" or "messages", but {[*record]!s:.200}; '
        "rename the one that has the text"
    )


def _message(turn: Any, place: str) -> dict[str, str]:
    """From OpenAI's form, in which the content may be a list of parts, or from ShareGPT's."""
    if not isinstance(turn, dict) or not turn.keys() & {"content", "value"}:
        raise ValueError(f'{place}: expected a string, or messages with a "role" and a "content"')
    role = turn.get("role") or turn.get("from") or "user"
    content = turn.get("content") or turn.get("value")
    if isinstance(content, list):
        content = " ".join(part.get("text") or "" for part in content if isinstance(part, dict))
    return {"role": _ROLES.get(role, role), "content": str(content or "")}


def render(passage: Passage, tokenizer: Any) -> str:
    """A conversation is as the model would see it, if its chat template takes it."""
    if isinstance(passage, str):
        return passage
    if passage and getattr(tokenizer, "chat_template", None):
        with contextlib.suppress(require("jinja2").TemplateError):  # some refuse a system message
            return str(tokenizer.apply_chat_template(passage, tokenize=False))
    return " ".join(turn["content"] for turn in passage)
