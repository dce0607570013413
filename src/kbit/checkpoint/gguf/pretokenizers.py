"""How byte-level BPE splits text. A GGUF file has only the name of a way that llama.cpp knows."""

from typing import Any, NamedTuple

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA_3, _QWEN_2 = _WORDS + r"\p{N}{1,3}" + _REST, _WORDS + r"\p{N}" + _REST
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class PreTokenizer(NamedTuple):
    pattern: str | None = None
    """None is GPT-2's."""
    splits_digits: bool = False
    ignores_merges: bool = False
    """Whether a word that is in the vocabulary is taken whole."""
    adds_bos: bool = False
    """Unless the file says otherwise."""

    def steps(self) -> list[dict[str, Any]]:
        """As `tokenizer.json` has them."""
        steps: list[dict[str, Any]] = []
        if self.splits_digits:
            steps.append({"type": "Digits", "individual_digits": True})
        if self.pattern:
            how = {"behavior": "Isolated", "invert": False}
            steps.append({"type": "Split", "pattern": {"Regex": self.pattern}, **how})
        last = {"add_prefix_space": False, "trim_offsets": True, "use_regex": not self.pattern}
        return [*steps, {"type": "ByteLevel", **last}]


# Of the names for one way, the first is written.
PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(),
    **dict.fromkeys(("smollm", "starcoder", "refact"), PreTokenizer(splits_digits=True)),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral"),
        PreTokenizer(_LLAMA_3, ignores_merges=True, adds_bos=True),
    ),
    **dict.fromkeys(("smaug-bpe", "dbrx"), PreTokenizer(_LLAMA_3)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer(_QWEN_2)),
    "tekken": PreTokenizer(_TEKKEN, ignores_merges=True, adds_bos=True),
}


def steps_in(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Of a normalizer or a pre-tokenizer in `tokenizer.json`, which may be a sequence of them."""
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    inner = stage["pretokenizers" if "pretokenizers" in stage else "normalizers"]
    return [step for each in inner for step in steps_in(each)]


def name_of(description: dict[str, Any]) -> str | None:
    """For the content of a `tokenizer.json`. Only Qwen2's NFC may come before the splitting."""
    if steps_in(description["normalizer"]) not in ([], [{"type": "NFC"}]):
        return None
    steps = [
        step | {"trim_offsets": True} if step["type"] == "ByteLevel" else step
        for step in steps_in(description["pre_tokenizer"])
    ]
    found = steps, description["model"].get("ignore_merges", False)
    known = PRE_TOKENIZERS.items()
    return next((name for name, way in known if (way.steps(), way.ignores_merges) == found), None)
