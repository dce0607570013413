"""A transformers tokenizer as the metadata of a GGUF file."""

import json
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from kbit._extras import require
from kbit.checkpoint.gguf import pretokenizers
from kbit.checkpoint.gguf.pretokenizers import steps_in
from kbit.checkpoint.gguf.tokenizer_in import (
    BYTE,
    BYTE_LEVEL,
    CONTROL,
    NORMAL,
    PREFIX,
    ROLES,
    SENTENCEPIECE,
    SPACE,
    TEMPLATE,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
)

_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_LARGE_VOCABULARY = 10_000  # merges; so many would have some for digits, unless those are split off


def metadata_of(tokenizer: Any, rows: int, ends: list[int], pre: str | None) -> dict[str, Any]:
    """For an embedding with so many `rows`, and a model that also stops at the tokens `ends`."""
    if tokenizer is None:
        raise ValueError("llama.cpp needs its tokenizer in the file; pass tokenizer=")
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or (description := json.loads(backend.to_str()))["model"]["type"] != "BPE":
        raise ValueError("its tokenizer is neither byte-level BPE nor SentencePiece BPE")
    model = description["model"]
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise ValueError("its tokenizer marks the starts or ends of words, which llama.cpp cannot")
    if not (model["merges"] or model["byte_fallback"]):
        raise ValueError("its tokenizer has no merges, which llama.cpp requires")
    own = _vocabulary(description, rows, tokenizer.unk_token_id)
    if model["byte_fallback"]:
        own |= _sentencepiece(description, own["tokens"], pre)
    else:
        own["model"], own["merges"] = BYTE_LEVEL, [" ".join(pair) for pair in model["merges"]]
        own["pre"] = pre or _pre_tokenizer(description, tokenizer)
    own |= _special_tokens(tokenizer, rows, ends)
    metadata = {PREFIX + key: value for key, value in own.items()}
    return metadata | _chat_templates(tokenizer.chat_template)


def _vocabulary(description: dict[str, Any], rows: int, unknown: int | None) -> dict[str, Any]:
    vocabulary, is_pieces = description["model"]["vocab"], description["model"]["byte_fallback"]
    if (count := max(vocabulary.values()) + 1) > rows:
        raise ValueError(f"its tokenizer has {count} tokens, but its embedding has {rows} rows")
    tokens, types = [f"[PAD{index}]" for index in range(rows)], [UNUSED] * rows
    for token, index in vocabulary.items():
        tokens[index], types[index] = token, BYTE if is_pieces and token in _BYTE_TOKENS else NORMAL
    for added in description["added_tokens"]:
        token, index = added["content"], added["id"]
        if index >= rows:  # as Gemma 3's token for images, in the models without them
            warnings.warn(f"{token!r} has no row in the embedding, and is left out", stacklevel=2)
        elif added["special"]:
            is_unknown = is_pieces and index == unknown
            tokens[index], types[index] = token, UNKNOWN if is_unknown else CONTROL
        elif not (is_pieces and SPACE in token and token in vocabulary):  # merges make that one
            tokens[index], types[index] = token, USER_DEFINED
    return {"tokens": tokens, "token_type": types}


def _pre_tokenizer(description: dict[str, Any], tokenizer: Any) -> str:
    """transformers gives some tokenizers GPT-2's splitting, whatever their own file has."""
    name = pretokenizers.name_of(description)
    if name == "gpt-2" and (file := _own_file(tokenizer)):
        try:
            original = json.loads(require("tokenizers").Tokenizer.from_file(str(file)).to_str())
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise ValueError(f"{file} cannot be read: {error}") from None
        description, name = original, pretokenizers.name_of(original)
    if name is None:
        stages = {stage: description[stage] for stage in ("normalizer", "pre_tokenizer")}
        raise ValueError(
            f"its tokenizer splits text in a way that kbit cannot name to llama.cpp ({stages}); "
            "if llama.cpp has a name for it, pass that as pre_tokenizer or --pre-tokenizer"
        )
    # Saved again by transformers, the file loses the step too. The merges still show it.
    merges = ["".join(pair) for pair in description["model"]["merges"]]
    has_numbers = len(merges) < _LARGE_VOCABULARY or re.search(r"[0-9]", "".join(merges))
    return "smollm" if name == "gpt-2" and not has_numbers else name


def _own_file(tokenizer: Any) -> Path | None:
    """The `tokenizer.json` that it was loaded from."""
    vocabulary, folder = tokenizer.init_kwargs.get("vocab_file"), tokenizer.name_or_path
    folders = [Path(vocabulary).parent] if vocabulary else [Path(folder)] if folder else []
    return next((file for each in folders if (file := each / "tokenizer.json").is_file()), None)


def _sentencepiece(
    description: dict[str, Any], tokens: list[str], pre: str | None
) -> dict[str, Any]:
    """A piece's score is minus the rank of the first merge that makes it."""
    if pre not in (None, "default"):
        raise ValueError("pre_tokenizer is for byte-level BPE, and its tokenizer is SentencePiece")
    if not _BYTE_TOKENS.issubset(tokens):
        raise ValueError("its tokenizer lacks some of the tokens <0x00> to <0xFF>")
    steps = steps_in(description["normalizer"]) + steps_in(description["pre_tokenizer"])
    for step in steps:
        is_about_spaces = step.get("pattern") == {"String": " "} or SPACE in step.values()
        if not is_about_spaces:
            raise ValueError(f"its tokenizer has a step that llama.cpp has not: {step}")
    has_prefix = any(
        step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never"
        for step in steps
    )
    ranks: dict[str, int] = {}
    for pair in description["model"]["merges"]:
        ranks.setdefault("".join(pair), len(ranks))
    _check_merges(ranks.keys(), description["model"]["merges"])
    scores = [-float(ranks.get(token, len(ranks))) for token in tokens]
    own = {"model": SENTENCEPIECE, "pre": "default", "scores": scores}
    return own | {"add_space_prefix": has_prefix}


def _check_merges(made: Collection[str], merges: list[list[str]]) -> None:
    """llama.cpp joins any two pieces that make a third, and not only those that are listed."""
    listed, parts = {*map(tuple, merges)}, {part for pair in merges for part in pair}
    splits = ((piece[:i], piece[i:]) for piece in made for i in range(1, len(piece)))
    if pair := next((p for p in splits if parts.issuperset(p) and p not in listed), None):
        warnings.warn(
            f"llama.cpp will split some text into other tokens than this tokenizer: it also merges "
            f"{pair}, as a SentencePiece model would",
            stacklevel=2,
        )


def _special_tokens(tokenizer: Any, rows: int, ends: list[int]) -> dict[str, Any]:
    ids = {name: getattr(tokenizer, f"{role}_token_id") for role, name in ROLES.items()}
    others = [index for index in ends if index != ids["eos"]]
    ids |= dict(zip(("eot", "eom"), others, strict=False))
    own = {f"{name}_token_id": i for name, i in ids.items() if i is not None and 0 <= i < rows}
    # The flags of a tokenizer need not say what it does.
    bare, whole = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    for bos, eos in (False, False), (True, False), (False, True), (True, True):
        if whole == [ids["bos"]] * bos + bare + [ids["eos"]] * eos:
            return own | {"add_bos_token": bos, "add_eos_token": eos}
    raise ValueError("its tokenizer adds other tokens to a text than its BOS and EOS")


def _chat_templates(templates: str | dict[str, str] | None) -> dict[str, Any]:
    named = dict(templates) if isinstance(templates, dict) else {"default": templates}
    metadata: dict[str, Any] = {TEMPLATE: named.pop("default", None)}
    named = {re.sub(r"\W", "_", name): template for name, template in named.items()}
    metadata |= {f"{TEMPLATE}.{name}": template for name, template in named.items()}
    return {key: value for key, value in (metadata | {f"{TEMPLATE}s": [*named]}).items() if value}
