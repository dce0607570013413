"""Build a transformers tokenizer that splits text as llama.cpp does with a GGUF file."""

import collections
import json
import math
import re
from typing import Any

from kbit._extras import require
from kbit.checkpoint.gguf.container import Contents
from kbit.checkpoint.gguf.pretokenizers import PRE_TOKENIZERS

PREFIX, TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
BYTE_LEVEL, SENTENCEPIECE, SPACE = "gpt2", "llama", "\u2581"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
MAX_TOKEN_LENGTH = 2**10
# llama.cpp stops at these by name, so files often do not list them.
_ENDS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
)


def special_ids(contents: Contents, count: int) -> dict[str, Any]:
    """For the configuration of a model with `count` tokens. Generation stops at any of `eos`."""
    ends = [_id(contents, role, count) for role in ("eos", "eot", "eom")]
    tokens = (
        contents.items(PREFIX + "tokens", str) if PREFIX + "tokens" in contents.metadata else []
    )
    ends += [index for index, token in enumerate(tokens[:count]) if token in _ENDS]
    ends = [*dict.fromkeys(index for index in ends if index is not None)]
    return {
        "bos_token_id": _id(contents, "bos", count),
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "pad_token_id": _id(contents, "padding", count),
    }


def _id(contents: Contents, role: str, count: int) -> int | None:
    key, is_pieces = f"{PREFIX}{role}_token_id", contents.metadata.get(PREFIX + "model") == "llama"
    if contents.metadata.get(key) in (-1, 2**32 - 1):  # how older files say that there is none
        return None
    default = {"unknown": 0, "bos": 1, "eos": 2}.get(role) if is_pieces else None
    if (index := contents.get(key, int, default)) is not None and index >= count:
        raise contents.error(key, f"is {index}, but there are {count} tokens")
    return index  # type: ignore[no-any-return]


def read_tokenizer(contents: Contents) -> Any:
    """Or None, if the file has none."""
    if (kind := contents.get(PREFIX + "model", str, "none")) in ("none", "no_vocab"):
        return None
    if kind not in (BYTE_LEVEL, SENTENCEPIECE):
        known = "byte-level BPE (gpt2) and SentencePiece (llama)"
        raise contents.error(PREFIX + "model", f"is {kind!r:.60}; kbit reads {known}")
    tokens, types = _vocabulary(contents)
    ids = {role: _id(contents, name, len(tokens)) for role, name in ROLES.items()}
    roles = {f"{role}_token": tokens[index] for role, index in ids.items() if index is not None}
    while tokens and types[-1] == UNUSED and tokens[-1] not in roles.values():
        del tokens[-1], types[-1]  # they only fill the embedding's rows
    if kind == BYTE_LEVEL:
        description = _byte_level(contents, tokens)
    else:
        description = _sentencepiece(contents, tokens, types, roles.get("unk_token"))
    description["model"] |= {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    description["added_tokens"] = [
        {"id": index, "content": token, "special": kind != USER_DEFINED, **flags}
        for index, (token, kind) in enumerate(zip(tokens, types, strict=True))
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    adds_bos = kind == SENTENCEPIECE or PRE_TOKENIZERS[contents.get(PREFIX + "pre", str)].adds_bos
    options = {
        "add_bos_token": contents.get(PREFIX + "add_bos_token", bool, adds_bos),
        "add_eos_token": contents.get(PREFIX + "add_eos_token", bool, False),
        "chat_template": _chat_templates(contents),
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    transformers = require("transformers")
    try:
        backend = require("tokenizers").Tokenizer.from_str(json.dumps(description))
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, **roles, **options
        )
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise contents.error("the tokenizer", f"cannot be read: {error}") from None
    return tokenizer


def _vocabulary(contents: Contents) -> tuple[list[str], list[int]]:
    tokens = [*contents.items(key := PREFIX + "tokens", str)]
    if max(map(len, tokens), default=0) > MAX_TOKEN_LENGTH:
        raise contents.error(key, f"has a token of more than {MAX_TOKEN_LENGTH} characters")
    tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(tokens)]
    for token, count in collections.Counter(tokens).most_common(1):
        if count > 1:
            raise contents.error(key, f"has {token!r:.60} {count} times")
    if PREFIX + "token_type" not in contents.metadata:
        return tokens, [NORMAL] * len(tokens)
    return tokens, [*contents.items(PREFIX + "token_type", int, len(tokens))]


def _byte_level(contents: Contents, tokens: list[str]) -> dict[str, Any]:
    if (name := contents.get(PREFIX + "pre", str)) not in PRE_TOKENIZERS:
        advice = f"kbit knows {', '.join(PRE_TOKENIZERS)}; use the original model's tokenizer"
        raise contents.error(PREFIX + "pre", f"is {name!r:.60}, and {advice}")
    merges, known = [each.split(" ") for each in contents.items(PREFIX + "merges", str)], {*tokens}
    for pair in merges:
        if len(pair) != 2 or not known.issuperset((*pair, "".join(pair))):
            raise contents.error(PREFIX + "merges", f"has {pair!r:.60}, which are not its tokens")
    way = PRE_TOKENIZERS[name]
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": way.steps()},
        "model": {"merges": merges, "ignore_merges": way.ignores_merges},
        "decoder": way.steps()[-1],
    }


def _sentencepiece(
    contents: Contents, tokens: list[str], types: list[int], unknown: str | None
) -> dict[str, Any]:
    """It joins the two neighbours that make the piece with the highest score, as merges do."""
    scores = contents.items(PREFIX + "scores", float, len(contents.metadata[PREFIX + "tokens"]))
    if any(map(math.isnan, scores)):
        raise contents.error(PREFIX + "scores", "has a NaN")
    pieces = {token: index for index, token in enumerate(tokens) if types[index] == NORMAL}
    generate = require("transformers.tokenization_utils_base").generate_merges
    merges = generate(pieces, {token: scores[index] for token, index in pieces.items()})
    before: list[Any] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    after: list[Any] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    after += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if contents.get(PREFIX + "add_space_prefix", bool, True):
        before.insert(0, {"type": "Prepend", "prepend": SPACE})
        after.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": before},
        "model": {"merges": merges, "byte_fallback": True, "unk_token": unknown, "fuse_unk": True},
        "decoder": {"type": "Sequence", "decoders": after},
    }


def _chat_templates(contents: Contents) -> str | dict[str, str] | None:
    """Names become those of files when the tokenizer is saved, so only plain ones are taken."""
    default: str | None = contents.get(TEMPLATE, str, None)
    matches = (re.fullmatch(rf"{re.escape(TEMPLATE)}\.(\w+)", key) for key in contents.metadata)
    named = {match[1]: contents.get(match[0], str) for match in matches if match}
    return named | ({"default": default} if default else {}) if named else default
