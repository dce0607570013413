"""`kbit quantize --for` and `kbit convert`."""

import json
import shlex
import shutil

import pytest
import torch
from expert_support import mixture
from gguf_support import VOCABULARY, byte_level_tokenizer, gemma_with_vision
from route_support import opened
from safetensors.torch import load_file, save_file
from support import assert_close, assert_equal, logits, tiny_model

import kbit
from kbit.model import streaming


@pytest.fixture(autouse=True)
def short_calibration(monkeypatch):
    monkeypatch.setattr("kbit.ptq.data._LENGTH", 8)
    monkeypatch.setattr("kbit.ptq.data._SEQUENCES", 8)


def published(folder, model):
    model.resize_token_embeddings(VOCABULARY, mean_resizing=False)
    byte_level_tokenizer().save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    torch.manual_seed(0)
    model = tiny_model(hidden_size=128, intermediate_size=192).bfloat16()
    return published(tmp_path_factory.mktemp("source"), model)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    model = mixture("qwen3_moe", hidden_size=128, moe_intermediate_size=64)
    return published(tmp_path_factory.mktemp("experts"), model)


def weights(path):
    kbit.dequantize(model := kbit.load(path), torch.float32)
    return dict(model.float().state_dict())


def formats(path):
    return {str(m.format) for m in kbit.load(path).modules() if isinstance(m, kbit.nn.QuantLinear)}


def description(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def quantized(run, source, output, *options):
    return json.loads(run("quantize", source, "-o", output, "--json", "--no-eval", *options))


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ([], {"int4-bf16, blocks of 64"}),
        (["--format", "uint4", "--block-size", 32], {"uint4-bf16, blocks of 32"}),
        (["--format", "mxfp4"], {"mxfp4, blocks of 32"}),
    ],
)
def test_for_vllm(run, source, tmp_path, options, wanted):
    result = quantized(run, source, output := tmp_path / "a b; c", "--for", "vllm", *options)
    assert shlex.split(result["serve"]) == ["vllm", "serve", str(output)]
    assert description(output)["quant_method"] == "compressed-tensors"
    assert formats(output) == wanted
    assert "or with vllm." in (output / "README.md").read_text()


@pytest.mark.parametrize("format", ["fp8", "int8"])
@pytest.mark.filterwarnings("error:.*vLLM")
def test_w8a8_for_vllm(run, source, tmp_path, format):
    quantized(run, source, tmp_path, "--for", "vllm", "--format", format)
    (group,) = description(tmp_path)["config_groups"].values()
    assert (group["weights"]["strategy"], group["input_activations"]["strategy"]) == (
        "channel",
        "token",
    )


def test_for_llama_cpp(run, source, tmp_path):
    printed = run("quantize", source, "-o", file := tmp_path / "model.gguf")
    assert f"llama-server --model {file}" in printed
    assert "KL from original" in printed
    kbit.quantize(model := kbit.load(source), "q4_k_m", method="gptq")
    kbit.dequantize(model, torch.float32)
    assert_equal(weights(file), dict(model.float().state_dict()))
    assert "exists already" in run("quantize", source, "-o", file, status=1)
    quantized(run, source, tmp_path / "folder", "--for", "llama.cpp")
    assert (tmp_path / "folder" / "folder.gguf").read_bytes() == file.read_bytes()


@pytest.mark.parametrize(("name", "head"), [("q4_0", "q6_k"), ("q8_0", "q8_0")])
def test_a_gguf_type_covers_the_head_and_the_embeddings(run, tmp_path, name, head):
    model = tiny_model(hidden_size=256, tie_word_embeddings=False, num_hidden_layers=1)
    folder, file = published(tmp_path / "float", model), tmp_path / "out.gguf"
    quantized(run, folder, file, "--format", name.upper(), "--method", "rtn")
    model = kbit.load(file)
    assert (model.model.embed_tokens.format.name, model.lm_head.format.name) == (name, head)


def test_for_transformers(run, source, experts, tmp_path):
    result = quantized(run, source, tmp_path / "dense", "--for", "transformers")
    assert result["serve"].startswith("transformers serve")
    assert description(tmp_path / "dense")["quant_method"] == "bitsandbytes"
    quantized(run, experts, tmp_path / "experts", "--for", "transformers")
    assert description(tmp_path / "experts")["quant_method"] == "compressed-tensors"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--bits", 6], "cannot choose theirs"),
        (["--override", "layers.1.mlp.experts=sint8-bf16"], "all layers in one format"),
        (["--override", "experts=float"], "float experts"),
        (["--format", "uint4"], "with zero points"),
        (["--format", "nvfp4"], "global scale"),
    ],
)
def test_experts_that_transformers_cannot_load(run, experts, tmp_path, options, message):
    command = "quantize", experts, "-o", tmp_path, "--no-eval", "--for", "transformers"
    assert message in run(*command, *options, status=1)


@pytest.mark.parametrize("kind", ["falcon", "mamba", "t5"])
def test_architectures_that_transformers_must_dequantize(run, tmp_path, kind):
    pytest.importorskip("compressed_tensors")
    model, _ = opened(kind, tmp_path / "float")
    command = "quantize", tmp_path / "float", "--no-eval", "--method", "rtn", "--for"
    options = "--format", "int4", "-o", tmp_path / "int4"
    assert "dequantize=True" in run(*command, "transformers", *options, status=1)
    run(*command, "vllm", *options)
    with pytest.raises(AttributeError, match="weight"):
        type(model).from_pretrained(tmp_path / "int4")
    run(*command, "transformers", "--format", "fp8", "-o", tmp_path / "fp8")
    loaded = type(model).from_pretrained(tmp_path / "fp8")
    assert_close(logits(loaded), logits(model), 0.1)


def test_converting_experts_that_transformers_cannot_load(run, experts, tmp_path):
    quantized(run, experts, tmp_path / "in", "--format", "uint4-bf16", "--block-size", 32)
    command = "convert", tmp_path / "in", "-o", tmp_path / "out", "--for", "transformers"
    assert "with zero points" in run(*command, status=1)


def test_transformers_is_to_serve_fp4_in_bfloat16(run, experts, tmp_path):
    options = "--for", "transformers", "--format", "mxfp4", "--method", "rtn"
    assert quantized(run, experts, tmp_path, *options)["serve"].endswith("--dtype bfloat16")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--for", "ollama"], "--for takes vllm"),
        (["--for", "vllm", "--format", "nf4"], "no such codes"),
        (["--for", "vllm", "--override", "q_proj=float"], "need one format"),
        (["--for", "vllm", "--embeddings", "int8"], "leave it float"),
        (["--for", "vllm", "--bits", 4], "need at least"),
        (["--for", "llama.cpp", "--format", "nf4"], "GGUF has no nf4"),
        (["--for", "transformers", "--embeddings", "int8"], "without kbit"),
        (["--for", "transformers", "--override", "q_proj=int8"], "cannot mix"),
    ],
)
def test_refused_before_any_work(run, source, tmp_path, monkeypatch, options, message):
    monkeypatch.setattr(streaming, "quantize_and_release", None)
    assert message in run("quantize", source, "-o", tmp_path / "out", *options, status=1)
    assert not [*tmp_path.iterdir()]


def test_an_architecture_that_gguf_lacks_is_refused_at_once(run, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "quantize_and_release", None)
    folder = published(tmp_path / "float", tiny_model("gpt2"))
    assert "gpt2" in run("quantize", folder, "-o", tmp_path / "out.gguf", status=1)


def test_converting_keeps_every_weight(run, source, tmp_path):
    first = tmp_path / "first.gguf"
    quantized(run, source, first, "--format", "q4_0", "--embeddings", "q8_0")
    printed = run("convert", first, "-o", tmp_path / "vllm", "--for", "vllm")
    assert "--dtype float16" in printed
    run("convert", tmp_path / "vllm", "-o", tmp_path / "own")
    run("convert", tmp_path / "own", "-o", tmp_path / "last.gguf")
    assert description(tmp_path / "own")["quant_method"] == "kbit"
    for name in "vllm", "own", "last.gguf":
        assert_equal(weights(tmp_path / name), weights(first))
        assert kbit.load_tokenizer(tmp_path / name)("a b") == kbit.load_tokenizer(source)("a b")


def test_a_head_that_vllm_cannot_take_is_decoded(run, tmp_path):
    model = tiny_model(hidden_size=256, tie_word_embeddings=False, vocab_size=VOCABULARY)
    kbit.quantize(model, "q4_0", method="rtn", head="q6_k", embeddings="q4_0")
    kbit.save(model, file := tmp_path / "in.gguf", tokenizer=byte_level_tokenizer())
    run("convert", file, "-o", output := tmp_path / "out", "--for", "vllm")
    assert description(output)["ignore"] == ["lm_head"]
    assert_equal(weights(output), weights(file))


@pytest.mark.parametrize(("name", "options"), [("out.gguf", []), ("out", ["--for", "vllm"])])
def test_codes_that_do_not_fit_need_to_be_requantized(run, source, tmp_path, name, options):
    quantized(run, source, packed := tmp_path / "nf4")
    command = "convert", packed, "-o", (output := tmp_path / name), *options
    assert "--requantize" in run(*command, status=1)
    assert not output.exists()
    assert "add --requantize" in run(*command, "--format", "int4", status=1)
    assert "Quantized" in run(*command, "--requantize")
    assert_close(logits(kbit.load(output)), logits(kbit.load(packed)), 0.2)


@pytest.mark.parametrize("runtime", ["llama.cpp", "vllm"])
def test_a_size_is_met_in_the_runtimes_formats(run, source, tmp_path, runtime):
    size = 260e3 if runtime == "llama.cpp" else 480e3
    result = quantized(run, source, tmp_path, "--for", runtime, "--size", f"{size / 1e6}MB")
    (file,) = [*tmp_path.glob("*.gguf"), *tmp_path.glob("*.safetensors")]
    assert 0.85 * size < file.stat().st_size <= size
    assert len(formats(tmp_path)) > 1
    assert result["method"] == "gptq"


@pytest.mark.parametrize("key", ["lm_head.weight", "mtp.weight"])
@pytest.mark.filterwarnings("ignore:mtp.weight")
def test_a_size_counts_the_tensors_that_are_copied(run, source, tmp_path, key):
    shutil.copytree(source, copy := tmp_path / "float")
    stored = load_file(source / "model.safetensors")
    stored[key] = stored["model.embed_tokens.weight"].clone()
    save_file(stored, copy / "model.safetensors")
    quantized(run, copy, tmp_path / "out", "--for", "vllm", "--size", "560kB", "--method", "rtn")
    assert 500e3 < (tmp_path / "out" / "model.safetensors").stat().st_size <= 560e3


@pytest.mark.filterwarnings("ignore:.*vision encoder")
def test_a_vision_encoder_takes_nothing_from_the_size_of_a_gguf_file(run, tmp_path):
    folder, file = published(tmp_path / "float", gemma_with_vision(128)), tmp_path / "out.gguf"
    result = quantized(run, folder, file, "--size", "320kB", "--method", "rtn")
    assert result["bytes_after"] < file.stat().st_size <= 320e3


def test_a_method_that_is_given_is_kept(run, source, tmp_path):
    arguments = "quantize", source, "-o", tmp_path, "--json", "--no-eval", "--for", "vllm"
    assert json.loads(run(*arguments, "--method", "search"))["method"] == "search"
