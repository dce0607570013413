import json
import weakref

import pytest
import torch
import transformers
from support import (
    IMPORT_ORDERS,
    all_but,
    assert_close,
    assert_equal,
    logits,
    run_python,
    tiny_model,
)

import kbit
from kbit.tree import layers

read = transformers.AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("format", [kbit.Format("nf4", nested=True), "int8", "int3"], ids=str)
def test_from_pretrained_quantizes_saves_and_dequantizes(tmp_path, device, kind, format):
    want = tiny_model(kind)
    want.save_pretrained(tmp_path / "float")
    options = {"skip": "0.mlp", "threshold": 5 if format == "int8" else None}
    kbit.quantize(want.to(device), format, **options)
    config = kbit.KbitConfig(format, **options)
    model, info = read(
        tmp_path / "float", quantization_config=config, device_map=device, output_loading_info=True
    )
    assert not any(info.values())
    assert_equal(dict(model.state_dict()), dict(want.state_dict()))
    assert model.generate(torch.tensor([[1, 2]], device=device), max_new_tokens=2).shape[1] > 2

    model.save_pretrained(tmp_path / "packed", max_shard_size="100KB")
    again, info = read(tmp_path / "packed", device_map=device, output_loading_info=True)
    assert not any(info.values())
    for loaded in again, kbit.load(tmp_path / "packed", device=device):
        assert_equal(logits(loaded), logits(want))
        assert layers.thresholds(loaded) == layers.thresholds(want)

    model.dequantize().save_pretrained(tmp_path / "dense")
    assert_close(logits(read(tmp_path / "dense")), logits(want), 1e-4)


def test_float_weights_are_freed_one_by_one(tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path)
    seen, alive, weight_of = [], [], layers.weight_of

    def watching(model, name, values=None):
        if values is not None:
            alive.append(sum(ref() is not None for ref in seen))
            seen.append(weakref.ref(values))
            assert model.get_parameter(f"{name}.weight").is_meta
        return weight_of(model, name, values)

    monkeypatch.setattr(layers, "weight_of", watching)
    read(tmp_path, quantization_config=kbit.KbitConfig())
    assert len(alive) == 14
    assert max(alive) <= 1


@pytest.mark.parametrize("imports", all_but(IMPORT_ORDERS[1:], IMPORT_ORDERS))
def test_importing_kbit_is_enough_to_open_a_frozen_model(tmp_path, imports):
    model = tiny_model()
    kbit.qat.prepare(model, "ternary", "int8")
    kbit.qat.calibrate(model, torch.arange(20)[None])
    kbit.qat.freeze(model)
    kbit.save(model, tmp_path)
    code = f"""import torch, {imports}
model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
print(model(torch.arange(1, 25).view(2, 12)).logits[0, -1].tolist())"""
    assert_close(torch.tensor(json.loads(run_python("-c", code))), logits(model)[0, -1], 1e-5)


def test_another_head_on_a_quantized_checkpoint(tmp_path):
    model = tiny_model()
    kbit.quantize(model, "int4")
    kbit.save(model, tmp_path)
    body, ids = transformers.AutoModel.from_pretrained(tmp_path), torch.arange(8)[None]
    assert_equal(body(ids)[0], model.model(ids)[0])


def test_refusals(tmp_path):
    with pytest.raises(ValueError, match="unknown format"):
        kbit.KbitConfig("nf5")
    with pytest.raises(TypeError, match="bits"):
        kbit.KbitConfig(bits=4)
    model = tiny_model()
    kbit.quantize(model, "int4")
    kbit.save(model, tmp_path / "packed")
    with pytest.raises(RuntimeError):
        read(tmp_path / "packed", intermediate_size=64)
    file = tmp_path / "packed" / "config.json"
    file.write_text(file.read_text().replace('"version": 1', '"version": 3'))
    with pytest.raises(kbit.CheckpointError, match="version is 3"):
        read(tmp_path / "packed")


@pytest.mark.parametrize(
    ("kind", "options", "version"),
    [("llama", {}, 1), ("gpt2", {}, 1), ("mixtral", {}, 2), ("llama", {"embeddings": "int8"}, 2)],
)
def test_only_linear_layers_are_of_the_first_version(tmp_path, kind, options, version):
    (model := tiny_model(kind)).save_pretrained(tmp_path / "float")
    kbit.quantize(model, "int4", **options)
    kbit.save(model, tmp_path / "saved")
    config = kbit.KbitConfig("int4", **options)
    read(tmp_path / "float", quantization_config=config).save_pretrained(tmp_path / "read")
    for folder in "saved", "read":
        assert f'"version": {version}' in (tmp_path / folder / "config.json").read_text()
        assert_equal(logits(read(tmp_path / folder)), logits(model))
