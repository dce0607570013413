"""The text that a model writes to be calibrated on."""

import re

import pytest
import torch
import transformers
from support import assert_equal, save_tiny_model, tiny_model

import kbit
from kbit.model.quantization import _tokenizer_of
from kbit.ptq.job import Job
from kbit.ptq.sampling import self_written

TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<end>{% endfor %}"


def written(tmp_path, template):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tiny_model(tmp_path))
    tokenizer.chat_template = template
    tokenizer.save_pretrained(tmp_path)
    tiny_model(vocab_size=len(tokenizer), max_position_embeddings=256).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    job = Job(torch.device("cpu"), tokenizer=lambda: _tokenizer_of(model))
    with torch.no_grad():
        return tokenizer.batch_decode(self_written(model, [], 6, 120, job))


def test_a_chat_model_writes_conversations_too(tmp_path):
    texts = written(tmp_path, TEMPLATE)
    assert not any(text.startswith("<u>") for text in texts[::2])
    for text in texts[1::2]:
        turns = text.split("<end>")[:-1]
        assert [turn[:3] for turn in turns] == (["<u>", "<a>"] * 60)[: len(turns)]
        assert re.match(r"<u>.{0,40}<end><a>", text, re.DOTALL)


def test_the_template_of_a_gguf_file_is_found(tmp_path):
    gguf = pytest.importorskip("gguf_support")
    file = gguf.saved(gguf.quantized(gguf.tiny_model(), "q8_0"), tmp_path)
    assert _tokenizer_of(kbit.load(file)).chat_template == gguf.TEMPLATE


@pytest.mark.parametrize("template", [None, "{{ raise_exception('picky') }}"])
def test_without_a_usable_template_it_writes_plain_text(tmp_path, template):
    assert len({text[:3] for text in written(tmp_path, template)}) == 6


def test_it_writes_in_rounds_and_leaves_the_model_alone():
    model, names = tiny_model(), ["model.layers.0.mlp.up_proj"]
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with torch.no_grad():
        tokens = self_written(model, names, 50, 6, Job(torch.device("cpu")))
    assert len(tokens.unique(dim=0)) == 50
    assert_equal(dict(model.state_dict()), before)
