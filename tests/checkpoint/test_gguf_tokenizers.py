"""Tokenizers to and from GGUF. `test_llama_cpp.py` compares them with llama.cpp's."""

import json

import pytest
import tokenizers
import transformers
from gguf_support import (
    TEMPLATE,
    TEXTS,
    VOCABULARY,
    byte_level_tokenizer,
    metadata_in,
    rewritten,
    saved,
    sentencepiece_tokenizer,
    tiny_model,
)

import kbit
from kbit.checkpoint.gguf import check_exportable, tokenizer_out

WAYS = "gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2", "tekken"


@pytest.fixture(scope="module")
def model():
    return tiny_model(width=32, num_hidden_layers=1)


def named(tokenizer, pre=None):
    return tokenizer_out.metadata_of(tokenizer, VOCABULARY, [], pre)["tokenizer.ggml.pre"]


def assert_alike(loaded, tokenizer):
    assert len(loaded) == len(tokenizer)
    assert loaded.special_tokens_map == tokenizer.special_tokens_map
    assert loaded.chat_template == tokenizer.chat_template
    for text in TEXTS:
        assert loaded.encode(text) == tokenizer.encode(text)


@pytest.mark.parametrize("name", WAYS)
def test_byte_level_bpe_is_recognised_and_comes_back(name, model, tmp_path):
    tokenizer = byte_level_tokenizer(name, add_bos_token=name == "llama-bpe")
    metadata = metadata_in(file := saved(model, tmp_path, tokenizer))
    assert metadata["tokenizer.ggml.pre"] == name
    assert len(metadata["tokenizer.ggml.tokens"]) == VOCABULARY > len(tokenizer)
    assert_alike(loaded := kbit.load_tokenizer(file), tokenizer)
    assert [loaded.decode(loaded.encode(t, add_special_tokens=False)) for t in TEXTS] == TEXTS
    plain = loaded.decode(loaded.encode(TEXTS[-1]), skip_special_tokens=True)
    assert plain == "user\nHi <think>there</think>\nassistant\n"


def test_the_test_vocabulary_tells_the_patterns_apart():
    assert len({str(byte_level_tokenizer(name)(TEXTS).input_ids) for name in WAYS}) == len(WAYS)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_comes_back(prefix, model, tmp_path):
    tokenizer = sentencepiece_tokenizer(prefix)
    metadata = metadata_in(file := saved(model, tmp_path, tokenizer))
    assert metadata["tokenizer.ggml.model"] == "llama"
    assert metadata["tokenizer.ggml.add_space_prefix"] is prefix
    assert_alike(loaded := kbit.load_tokenizer(file), tokenizer)
    for text in TEXTS[:-1]:
        assert loaded.decode(loaded.encode(text), skip_special_tokens=True) == text


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("kind", "prefix"), [("Llama", True), ("Gemma", False)])
def test_the_sentencepiece_classes_of_transformers_are_written(kind, prefix):
    own = json.loads(sentencepiece_tokenizer().backend_tokenizer.to_str())["model"]
    merges = [*map(tuple, own["merges"])]
    tokenizer = getattr(transformers, f"{kind}Tokenizer")(vocab=own["vocab"], merges=merges)
    metadata = tokenizer_out.metadata_of(tokenizer, VOCABULARY, [], None)
    assert metadata["tokenizer.ggml.add_space_prefix"] is prefix


def test_merges_that_scores_cannot_stand_for_get_a_warning():
    own = json.loads(sentencepiece_tokenizer().backend_tokenizer.to_str())["model"]
    one_way = {"".join(pair): tuple(pair) for pair in own["merges"]}
    tokenizer = transformers.LlamaTokenizer(vocab=own["vocab"], merges=[*one_way.values()])
    with pytest.warns(UserWarning, match="other tokens than this tokenizer"):
        tokenizer_out.metadata_of(tokenizer, VOCABULARY, [], None)


def test_the_digit_splitter_that_transformers_drops_is_found(tmp_path, monkeypatch):
    byte_level_tokenizer("smollm").save_pretrained(tmp_path)
    tokenizer = transformers.GPT2Tokenizer.from_pretrained(tmp_path)
    assert "Digits" not in str(tokenizer.backend_tokenizer.pre_tokenizer)
    assert named(tokenizer) == "smollm"

    # Once it is saved again, only a vocabulary without numbers shows it.
    monkeypatch.setattr(tokenizer_out, "_LARGE_VOCABULARY", 10)
    own = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    merges = [*map(tuple, own["merges"])]
    words = [pair for pair in merges if not any(c in "0123456789" for c in "".join(pair))]
    assert named(transformers.GPT2Tokenizer(vocab=own["vocab"], merges=merges)) == "gpt-2"
    assert named(transformers.GPT2Tokenizer(vocab=own["vocab"], merges=words)) == "smollm"


def test_an_unknown_way_to_split_needs_its_name(model, tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Punctuation()
    with pytest.raises(ValueError, match=r"Punctuation.*pre_tokenizer"):
        check_exportable(model, tokenizer)
    file = saved(model, tmp_path, tokenizer, pre_tokenizer="falcon")
    assert metadata_in(file)["tokenizer.ggml.pre"] == "falcon"
    with pytest.raises(kbit.CheckpointError, match=r"tokenizer\.ggml\.pre .* is 'falcon'"):
        kbit.load_tokenizer(file)
    assert kbit.load(file).config.vocab_size == VOCABULARY


def test_other_kinds_of_tokenizer_are_refused(model):
    with pytest.raises(ValueError, match="neither byte-level BPE nor SentencePiece"):
        check_exportable(model, transformers.BertTokenizer())
    lowering = sentencepiece_tokenizer()
    lowering.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    with pytest.raises(ValueError, match="Lowercase"):
        check_exportable(model, lowering)
    unmerged = byte_level_tokenizer()
    unmerged.backend_tokenizer.model = tokenizers.models.BPE({"a": 0}, [])
    with pytest.raises(ValueError, match="no merges"):
        check_exportable(model, unmerged)


def test_all_templates_and_ends_of_a_turn_are_kept(tmp_path):
    model, templates = tiny_model(width=32), {"default": TEMPLATE, "tool_use": "tools"}
    model.generation_config.eos_token_id = [2, 7]
    file = saved(model, tmp_path, byte_level_tokenizer(chat_template=templates))
    assert kbit.load_tokenizer(file).chat_template == templates
    assert kbit.load(file).generation_config.eos_token_id == [2, 7]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model", "t5", "model .* is 't5'"),
        ("model", None, "has no tokenizer"),
        ("pre", None, "pre .* is missing"),
        ("merges", ["no such"], "merges .* not its tokens"),
        ("tokens", ["a"] * VOCABULARY, "tokens .* 640 times"),
        ("tokens", ["a" * 2000], "tokens .* more than 1024"),
        ("token_type", [1], "token_type .* has 1 items"),
    ],
)
def test_a_damaged_tokenizer_is_refused_by_its_key(model, tmp_path, key, value, message):
    changed = {f"tokenizer.ggml.{key}": value}
    with pytest.raises(kbit.CheckpointError, match=message):
        kbit.load_tokenizer(rewritten(saved(model, tmp_path), tmp_path / "other.gguf", changed))


def test_a_folder_gives_its_own_tokenizer_or_else_its_gguf_files(model, tmp_path):
    with pytest.raises(kbit.CheckpointError, match="has no tokenizer"):
        kbit.load_tokenizer(tmp_path)
    saved(model, tmp_path)
    assert kbit.load_tokenizer(tmp_path).chat_template == TEMPLATE
    byte_level_tokenizer(chat_template="another").save_pretrained(tmp_path)
    assert kbit.load_tokenizer(tmp_path).chat_template == "another"
