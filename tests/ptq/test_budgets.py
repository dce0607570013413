"""`bits` and `size`, among the formats that a runtime has."""

import pytest
import torch
from expert_support import mixture
from gguf_support import byte_level_tokenizer, tiny_model
from support import assert_close, logits

import kbit

DATA = [torch.randint(30, (4, 24), generator=torch.Generator().manual_seed(0))]


def formats(report):
    return {layer.name: layer.format for layer in report.quantized}


@pytest.mark.parametrize("tied", [False, True])
def test_among_the_types_of_llama_cpp(tmp_path, tied):
    model = tiny_model(width=256, tie_word_embeddings=tied)
    report = kbit.quantize(model, bits=4, among="llama.cpp", calibration=DATA)
    assert 3.9 < report.bits_per_weight <= 4
    assert "model.embed_tokens" in formats(report)
    assert ("lm_head" in formats(report)) != tied
    assert len(set(formats(report).values())) > 2
    kbit.save(model, tmp_path / "a.gguf", tokenizer=byte_level_tokenizer())
    assert_close(logits(kbit.load(tmp_path / "a.gguf")), logits(model), 1e-5)


@pytest.mark.parametrize("is_mixture", [False, True])
def test_among_the_formats_of_vllm(tmp_path, is_mixture):
    model = mixture(hidden_size=128) if is_mixture else tiny_model(width=128)
    report = kbit.quantize(model.bfloat16(), bits=6, among="vllm", calibration=DATA)
    assert {format.name for format in formats(report).values()} == {"int4-bf16", "sint8-bf16"}
    assert report.bits_per_weight <= 6
    kbit.save(model, tmp_path, layout="compressed-tensors")  # which checks the fused layers


def test_among_a_list():
    report = kbit.quantize(tiny_model(), bits=5, among=["q4_0", "q8_0"], calibration=DATA)
    assert {format.name for format in formats(report).values()} == {"q4_0", "q8_0"}
    assert "lm_head" not in formats(report)


@pytest.mark.parametrize(("make", "size"), [(lambda: tiny_model(width=256), 1e6), (mixture, 4e5)])
def test_a_file_meets_its_size(tmp_path, make, size):
    report = kbit.quantize(
        model := make(), size=size, calibration=DATA, skip="layers.0.self_attn.k_proj"
    )
    kbit.save(model, tmp_path)
    assert 0.5 * size < (tmp_path / "model.safetensors").stat().st_size <= size
    assert "model.embed_tokens" in formats(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 1000}, r"needs at least [\d.]+ kB"),
        ({"size": -1}, "positive number"),
        ({"size": 1e6, "bits": 4}, "not both"),
        ({"size": 1e6, "format": "nf4"}, "size chooses the formats"),
        ({"among": "vllm"}, "give one"),
        ({"bits": 4, "among": "ollama"}, "list of formats"),
        ({"bits": 4, "among": "vllm"}, r"at least 4\.\d+ bits"),
        ({"calibration_tokens": 1000}, "not calibrated"),
        ({"method": "gptq", "calibration_tokens": 5}, "128 to"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        kbit.quantize(tiny_model(), **options)
