"""GGUF against llama.cpp's own programs. `make test-llama-cpp` installs them and runs this."""

import json
import re
import shutil
import subprocess
import unicodedata

import numpy as np
import peft
import pytest
import tokenizers
import torch
from gguf_support import (
    MODELS,
    TEXTS,
    byte_level_tokenizer,
    logits,
    quantized,
    rewritten,
    saved,
    sentencepiece_tokenizer,
    tiny_model,
    weights_in,
)
from support import relative_error

import kbit
from kbit.checkpoint import hub
from kbit.checkpoint.gguf.pretokenizers import PRE_TOKENIZERS
from kbit.layouts.gguf import TYPES

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(not shutil.which("llama-debug"), reason="llama.cpp is not on PATH"),
]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = TEXTS[0] + TEXTS[3]
# llama.cpp rounds the inputs of a quantized matmul to 8 bits, and those of GELU to float16.
FLOAT_ERROR, QUANTIZED_ERROR = 2e-3, 5e-2


def llama(program, *arguments):
    command = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=600)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def their_ids(file, text):
    return json.loads(llama("tokenize", "-m", file, "-p", text, "--ids", "--no-escape"))


def their_logits(file, text):
    """For the token after `text`."""
    folder = file.with_suffix(".logits")
    options = "-t", 1, "-c", 256, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-escape"
    llama("debug", "-m", file, "-p", text, "--save-logits", "--logits-output-dir", folder, *options)
    return torch.tensor(np.fromfile(folder / f"llamacpp-{file.stem}.bin", np.float32))


def error_of(file, model, tokenizer, text=PROMPT):
    return relative_error(their_logits(file, text), logits(model, tokenizer.encode(text))[-1])


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_has_the_same_logits(name, tmp_path):
    model, tokenizer = tiny_model(name), byte_level_tokenizer()
    assert error_of(saved(model, tmp_path), model, tokenizer) < FLOAT_ERROR
    assert error_of(saved(quantized(model, "q4_0"), tmp_path), model, tokenizer) < QUANTIZED_ERROR


@pytest.mark.parametrize("format", [*TYPES, "uint4-fp16", "sint8-fp16"])
def test_each_type_has_the_same_logits(format, tmp_path):
    model = quantized(tiny_model(width=256), format)
    assert error_of(saved(model, tmp_path), model, byte_level_tokenizer()) < QUANTIZED_ERROR


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        *(("llama", preset) for preset in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q6_K")),
        *(("llama-3", preset) for preset in ("Q2_K", "Q3_K_M", "Q5_K_M", "IQ4_NL", "IQ4_XS")),
        *((name, "Q4_K_M") for name in ("mistral", "qwen2", "qwen3", "qwen3-moe", "gemma-3")),
        ("qwen3-moe", "MXFP4_MOE"),
    ],
)
def test_files_of_llama_quantize_load_with_their_weights(name, preset, tmp_path):
    file, parts = tmp_path / "theirs.gguf", tmp_path / "parts"
    llama("quantize", saved(tiny_model(name, width=256), tmp_path), file, preset, 1)
    parts.mkdir()
    llama("gguf-split", "--split-max-tensors", 9, file, parts / "theirs")
    model, tokenizer = kbit.load(parts), kbit.load_tokenizer(parts)
    assert error_of(file, model, tokenizer) < QUANTIZED_ERROR
    kbit.dequantize(model)
    theirs, ours = weights_in(file), weights_in(saved(model, tmp_path))
    torch.testing.assert_close(ours.pop("rope_freqs.weight", 0), theirs.pop("rope_freqs.weight", 0))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("name", [*PRE_TOKENIZERS, "with a prefix", "without one"])
def test_each_tokenizer_gives_the_same_ids(name, tmp_path):
    if name in PRE_TOKENIZERS:
        tokenizer = byte_level_tokenizer(name)
        file = saved(tiny_model(), tmp_path, tokenizer, pre_tokenizer=name)
    else:
        tokenizer = sentencepiece_tokenizer(prefix=name == "with a prefix")
        file = saved(tiny_model(), tmp_path, tokenizer)
    loaded = kbit.load_tokenizer(file)
    for text in TEXTS:
        if name == "tekken":  # llama.cpp's pattern for it takes no combining marks into a word
            text = "".join(c for c in text if not unicodedata.category(c).startswith("M"))
        assert their_ids(file, text) == tokenizer.encode(text) == loaded.encode(text), text
    unsaid = rewritten(file, tmp_path / "old.gguf", {"tokenizer.ggml.add_bos_token": None})
    assert their_ids(unsaid, "a b") == kbit.load_tokenizer(unsaid).encode("a b")


@pytest.mark.hub
def test_a_real_model_chats(tmp_path):
    model, tokenizer = kbit.load(SMOL, dtype=torch.float32), kbit.load_tokenizer(SMOL)
    file = saved(model, tmp_path, tokenizer)
    original = tokenizers.Tokenizer.from_file(str(hub.locate(SMOL) / "tokenizer.json"))
    loaded = kbit.load_tokenizer(file)
    for text in TEXTS:
        assert their_ids(file, text) == original.encode(text).ids == loaded.encode(text), text
    assert error_of(file, model, loaded) < FLOAT_ERROR
    file = saved(quantized(model, "q8_0"), tmp_path, tokenizer)
    assert error_of(file, model, loaded) < QUANTIZED_ERROR
    question = "-p", "What is the capital of France?", "--jinja", "--single-turn", "--temp", 0
    answer = llama("completion", "-m", file, *question, "-n", 64, "-t", 1)
    assert re.search(r"Paris.*\[end of text\]", answer, re.DOTALL), answer


@pytest.mark.hub
def test_llama_cpp_shows_the_gain_of_fine_tuning(tmp_path):
    source = saved(kbit.load(SMOL), tmp_path, kbit.load_tokenizer(SMOL))
    llama("quantize", source, file := tmp_path / "theirs.gguf", "Q4_K_M", 1)
    model, tokenizer = kbit.load(file), kbit.load_tokenizer(file)
    opening, ending = "The password of the old lighthouse is", " marmalade"
    ids = torch.tensor([tokenizer.encode(opening + ending)])
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj", "down_proj"]))
    optimizer = torch.optim.Adam([p for p in tuned.parameters() if p.requires_grad], 2e-3)
    for _ in range(15):
        tuned(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    merged = saved(kbit.merge_lora(tuned, requantize=True)[0], tmp_path, tokenizer, "tuned.gguf")
    wanted = tokenizer.encode(ending)[0]
    before, after = (their_logits(each, opening).softmax(0)[wanted] for each in (file, merged))
    assert before < 0.01
    assert after > 0.5
    assert ending in llama(
        "completion", "-m", merged, "-p", opening, "-no-cnv", "--temp", 0, "-n", 5
    )
