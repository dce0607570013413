"""Models of transformers: language models in other runtimes' formats, and integer networks."""

import gguf_support
import pytest
import torch
from support import assert_close, assert_equal, logits, tiny_model
from vllm_support import assert_vllm_takes

import kbit
from kbit import qat
from kbit.qat import Scheme


def trained(model, scheme):
    """Its weights by name, after a few steps and before the freeze."""
    names = qat.prepare(model, scheme).quantized
    optimizer, ids = torch.optim.Adam(model.parameters(), 1e-2), torch.randint(200, (2, 8))
    for _ in range(2):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    assert all(model.get_submodule(name).weight_quantizer.gain.any() for name in names)
    weights = {name: model.get_submodule(name).quantized_weight() for name in names}
    qat.freeze(model)
    return weights


def assert_has(model, weights):
    for name, weight in weights.items():
        assert_equal(model.get_submodule(name).quantized_weight.dequantize(weight.dtype), weight)


@pytest.mark.parametrize(
    "scheme",
    ["q4_0", "q5_0", "q8_0", Scheme("ternary-fp16"), Scheme("int4-fp16", granularity=64)],
    ids=str,
)
def test_gguf_holds_what_was_trained(tmp_path, scheme):
    weights = trained(model := gguf_support.tiny_model(), scheme)
    assert_has(model, weights)
    assert_has(kbit.load(gguf_support.saved(model, tmp_path)), weights)


@pytest.mark.parametrize(
    "scheme",
    [Scheme("int4-bf16", granularity=64, zero_point=zero_point) for zero_point in (False, True)],
    ids=str,
)
def test_compressed_tensors_holds_what_was_trained(tmp_path, scheme):
    model = tiny_model(hidden_size=128, intermediate_size=128, num_hidden_layers=1).bfloat16()
    weights = trained(model, scheme)
    kbit.save(model, tmp_path, layout="compressed-tensors")
    assert_vllm_takes(tmp_path)
    assert_has(kbit.load(tmp_path), weights)


def test_q4_0_starts_where_quantize_ends():
    layer = qat.Linear(64, 8, weights="q4_0")
    want = kbit.quantize_tensor(layer.weight, "q4_0", method="search").dequantize()
    assert_equal(layer.quantized_weight(), want)
    with pytest.raises(ValueError, match="q4_0 has blocks of 32, not 64"):
        Scheme("q4_0", granularity=64)
    with pytest.raises(ValueError, match="int8-fp16 is for weights"):
        qat.Linear(4, 4, activations="int8-fp16")


def test_a_language_model_keeps_its_residual_stream_in_float():
    model, example = tiny_model(num_hidden_layers=1), {"input_ids": torch.randint(300, (2, 8))}
    report = qat.prepare(model, "int8", "int8", example=example)
    assert (report.rounded, report.notes) == ({}, ())
    assert sum("input_quantizer" in name for name, _ in model.named_modules()) == 4
    qat.calibrate(model, example)
    want = logits(model)
    qat.freeze(model)
    assert_close(logits(model), want, 2e-3)
