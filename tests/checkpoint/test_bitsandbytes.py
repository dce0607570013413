"""Checkpoints pass both ways between kbit and transformers with the real bitsandbytes."""

import copy

import pytest
import torch
import transformers
from support import assert_close, assert_equal, logits, tiny_model

import kbit
from kbit.nn import QuantLinear


def assert_same_weights(ours, theirs, bnb):
    packed = {n: m for n, m in theirs.named_modules() if isinstance(m, bnb.nn.Linear4bit)}
    assert set(packed) == {n for n, m in ours.named_modules() if isinstance(m, QuantLinear)}
    for name, layer in packed.items():
        dense = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        assert_equal(ours.get_submodule(name).quantized_weight.dequantize(), dense)
        layer.train()  # or on AVX-512 it would rewrite its weight, and compute in bfloat16
    assert_close(logits(ours), logits(theirs), 1e-5)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(("name", "nested"), [("nf4", False), ("nf4", True), ("fp4", True)])
def test_passes_both_ways_with_bitsandbytes(bnb, tmp_path, device, kind, name, nested):
    # On AVX-512, bitsandbytes decodes rows wrongly unless they are whole blocks.
    model = tiny_model(kind, intermediate_size=192)
    model.save_pretrained(tmp_path / "float")
    read = transformers.AutoModelForCausalLM.from_pretrained
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=name, bnb_4bit_use_double_quant=nested
    )
    theirs = read(tmp_path / "float", quantization_config=config, device_map={"": device.type})
    theirs.save_pretrained(tmp_path / "theirs")
    assert_same_weights(kbit.load(tmp_path / "theirs", device=device), theirs, bnb)

    for method in "rtn", "search", "gptq":
        ours, data = copy.deepcopy(model).to(device), torch.randint(300, (8, 32))
        options = {"method": method, "calibration": data if method == "gptq" else None}
        kbit.quantize(ours, name, nested=nested, skip="0.mlp", **options)
        kbit.save(ours, tmp_path / method)
        assert_same_weights(ours, read(tmp_path / method, device_map={"": device.type}), bnb)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_int8_passes_both_ways_with_bitsandbytes(bnb, tmp_path, device, kind):
    def compare(ours, theirs):
        packed = {n: m for n, m in theirs.named_modules() if isinstance(m, bnb.nn.Linear8bitLt)}
        assert set(packed) == {n for n, m in ours.named_modules() if isinstance(m, QuantLinear)}
        for name, layer in packed.items():
            dense = bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
            assert_equal(ours.get_submodule(name).quantized_weight.dequantize(), dense)
            assert ours.get_submodule(name).threshold == layer.state.threshold == 5
        assert_close(logits(ours), logits(theirs), 0.02)  # theirs quantizes these few rows too

    model, read = tiny_model(kind), transformers.AutoModelForCausalLM.from_pretrained
    model.save_pretrained(tmp_path / "float")
    config = transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=5.0)
    theirs = read(tmp_path / "float", quantization_config=config, device_map={"": device.type})
    theirs.save_pretrained(tmp_path / "theirs")
    compare(kbit.load(tmp_path / "theirs", device=device), theirs)

    kbit.quantize(model.to(device), "int8", threshold=5)
    kbit.save(model, tmp_path / "ours")
    compare(model, read(tmp_path / "ours", device_map={"": device.type}))
