"""The commands that take a model, given a GGUF file."""

import io
import json

import gguf
import peft
import pytest
import tokenizers
from gguf_support import (
    TEMPLATE,
    byte_level_tokenizer,
    logits,
    metadata_in,
    quantized,
    rewritten,
    saved,
    tiny_model,
)
from support import assert_close, relative_error

import kbit


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    model = quantized(tiny_model(max_position_embeddings=16), "q8_0")
    return saved(model, tmp_path_factory.mktemp("gguf"))


def test_generate_chat_and_bench(run, file, monkeypatch):
    assert json.loads(run("generate", file, "Hi", "--max-tokens", 3, "--json"))["tokens"] == 3
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    answer = run("chat", file.parent, "--max-tokens", 3)
    assert answer == run("generate", file, "Hi", "--max-tokens", 3)
    assert len(json.loads(run("bench", file, "--json"))["optimized"]["fused"]) == 2


def test_inspect_lists_any_architecture(run, file, tmp_path):
    other = rewritten(file, tmp_path / "other.gguf", {"general.architecture": "phi3"})
    totals = json.loads(run("inspect", other, "--json"))["totals"]
    assert totals["q8_0"]["bits_per_weight"] == 8.5
    assert totals["all"]["nbytes"] == sum(t.n_bytes for t in gguf.GGUFReader(file).tensors)
    assert "blk.1.ffn_down" in run("inspect", file)
    assert "is 'phi3'" in run("generate", other, "Hi", status=1)


@pytest.mark.parametrize(("name", "format"), [("out.gguf", "q8_0"), ("out", "nf4")])
def test_quantize_takes_a_float_file(run, file, tmp_path, monkeypatch, name, format):
    monkeypatch.setattr("kbit.ptq.data._LENGTH", 8)
    source = saved(model := tiny_model(num_hidden_layers=1), tmp_path)
    options = "-o", tmp_path / name, "--format", format, "--method", "gptq", "--no-eval"
    assert "quantized already" in run("quantize", file, *options, status=1)
    run("quantize", source, *options)
    tables = {"head": format, "embeddings": format} if format == "q8_0" else {}
    model.name_or_path = str(source)  # for the chat template, in which it writes its text
    kbit.quantize(model, format, method="gptq", **tables)
    assert_close(logits(kbit.load(tmp_path / name)), logits(model), 1e-5)
    assert kbit.load_tokenizer(tmp_path / name).chat_template == TEMPLATE


@pytest.mark.parametrize("command", [["convert"], ["quantize", "--method", "rtn", "--no-eval"]])
def test_a_pre_tokenizer_that_kbit_does_not_know_can_be_named(run, tmp_path, command):
    tokenizer = byte_level_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Punctuation()
    kbit.save(tiny_model(num_hidden_layers=1), tmp_path / "float", tokenizer=tokenizer)
    command = *command, tmp_path / "float", "-o", tmp_path / "out.gguf"
    assert "--pre-tokenizer" in run(*command, status=1)
    run(*command, "--pre-tokenizer", "falcon")
    assert metadata_in(tmp_path / "out.gguf")["tokenizer.ggml.pre"] == "falcon"


def test_merge_writes_gguf_or_a_folder(run, file, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    tuned, adapter = peft.get_peft_model(kbit.load(file), config), tmp_path / "adapter"
    tuned.save_pretrained(adapter)
    run("merge", adapter, "--requantize", "-o", merged := tmp_path / "merged.gguf")
    assert metadata_in(merged) == metadata_in(file)
    errors = [relative_error(logits(kbit.load(each)), logits(tuned)) for each in (merged, file)]
    assert errors[0] < errors[1] / 5
    assert "exists already" in run("merge", adapter, "-o", merged, status=1)
    run("merge", f"{file.parent}:model", adapter, "-o", folder := tmp_path / "float")
    assert "kbit merge model.gguf adapter" in (folder / "README.md").read_text()
    assert_close(logits(kbit.load(folder)), logits(tuned), 1e-5)
    assert kbit.load_tokenizer(folder).chat_template == kbit.load_tokenizer(file).chat_template


def test_merge_refuses_a_format_that_gguf_lacks_before_it_merges(run, tmp_path, monkeypatch):
    kbit.quantize(model := tiny_model(num_hidden_layers=1), "nf4", method="rtn")
    kbit.save(model, base := tmp_path / "base", tokenizer=byte_level_tokenizer())
    config = peft.LoraConfig(target_modules=["q_proj"])
    peft.get_peft_model(model, config).save_pretrained(adapter := tmp_path / "adapter")
    run("merge", base, adapter, "-o", tmp_path / "float.gguf")
    monkeypatch.delattr(peft.PeftModel, "from_pretrained")
    assert "is nf4" in run(
        "merge", base, adapter, "--requantize", "-o", tmp_path / "a.gguf", status=1
    )
