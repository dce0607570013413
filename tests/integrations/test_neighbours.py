"""transformers, accelerate and peft treat a quantized model as any other, by whichever route."""

import copy

import pytest
import torch
import transformers
from route_support import by_bitsandbytes, without_bitsandbytes
from support import IMPORT_ORDERS, all_but, assert_close, logits, run_python, tiny_model

import kbit
from kbit.tree.layers import has_packed
from kbit.tree.memory import model_bytes

accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")
IDS, Llama = torch.arange(1, 25).view(2, 12), transformers.LlamaForCausalLM
IN_MEMORY = "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"
PLACES = dict.fromkeys(IN_MEMORY, "cpu") | {"model.layers.1": "disk"}


@pytest.fixture(params=["quantize", "load", "KbitConfig", "from_pretrained"])
def model(request, tmp_path):
    (model := tiny_model()).save_pretrained(tmp_path / "float")
    if request.param == "KbitConfig":
        return Llama.from_pretrained(tmp_path / "float", quantization_config=kbit.KbitConfig())
    kbit.quantize(model)
    kbit.save(model, tmp_path / "nf4")
    with without_bitsandbytes():
        opener = {"load": kbit.load, "from_pretrained": Llama.from_pretrained}.get(request.param)
        return opener(tmp_path / "nf4") if opener else model


def lora(*targets, **options):
    return peft.LoraConfig(r=4, target_modules=list(targets), **options)


def test_it_counts_its_parameters(model):
    assert model.num_parameters() == (count := tiny_model().num_parameters())
    trainable, total = peft.get_peft_model(model, lora("q_proj")).get_nb_trainable_parameters()
    assert total == count + trainable


@pytest.mark.parametrize("way", ["cpu", "disk", "map"])
def test_it_offloads(model, way, device, tmp_path):
    want = logits(model)
    if way == "cpu":
        accelerate.cpu_offload(model, device)
    elif way == "disk":
        accelerate.disk_offload(model, tmp_path / "disk", device)
    else:
        accelerate.dispatch_model(model, PLACES, device, offload_dir=tmp_path / "disk")
    assert model.model.layers[1].mlp.up_proj.codes.is_meta
    for _ in range(2):
        assert_close(model(IDS.to(device)).logits, want, 1e-5)


def test_it_loads_with_a_block_on_disk(tmp_path):
    (model := tiny_model()).save_pretrained(tmp_path / "float")
    places = {"device_map": PLACES, "offload_folder": tmp_path / "disk"}
    with pytest.raises(ValueError, match="offloaded"):
        kbit.quantize(Llama.from_pretrained(tmp_path / "float", **places))
    kbit.quantize(model, "int4")
    kbit.save(model, tmp_path / "int4")
    config = {"quantization_config": kbit.KbitConfig("int4")}
    for name, options in ("float", config), ("int4", {}):
        loaded = Llama.from_pretrained(tmp_path / name, **places, **options)
        assert_close(logits(loaded), logits(model), 1e-5)


def test_it_takes_a_new_head(model, tmp_path, bnb):
    model.save_pretrained(tmp_path / "saved")
    kind = transformers.LlamaForSequenceClassification
    with without_bitsandbytes():
        alone = kind.from_pretrained(tmp_path / "saved")
    for classifier in alone, by_bitsandbytes(kind, tmp_path / "saved"):
        assert_close(classifier.model(IDS)[0], model.model(IDS)[0], 1e-5)
        classifier(IDS[:1], labels=torch.tensor([1])).loss.backward()
        assert classifier.score.weight.grad.shape == (2, 64)


def test_it_is_prepared_for_training(model):
    model = peft.prepare_model_for_kbit_training(model.bfloat16())
    assert model.is_gradient_checkpointing
    model = peft.get_peft_model(model, lora("q_proj")).train()
    model(IDS, labels=IDS).loss.backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_B" in name)


def test_modules_to_save_train_in_float_and_come_back(model, tmp_path):
    base, before = copy.deepcopy(model), logits(model)
    model = peft.get_peft_model(model, lora("q_proj", modules_to_save=["down_proj"]))
    assert_close(logits(model), before, 1e-5)
    model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(trained := [p for p in model.parameters() if p.requires_grad], 1).step()
    assert sum(p.shape == (64, 160) for p in trained) == 2
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_close(logits(loaded), want := logits(model), 1e-5)
    assert_close(logits(kbit.merge_lora(loaded)[0]), want, 1e-5)


@pytest.mark.parametrize("start", ["olora", "pissa", "pissa_niter_4"])
def test_an_adapter_starts_from_the_weight(start):
    kbit.quantize(model := tiny_model(), "int8")
    want, size = logits(model), model_bytes(model)
    model = peft.get_peft_model(model, lora("q_proj", "down_proj", init_lora_weights=start))
    assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)
    assert_close(logits(model), want, 0.01)
    assert model_bytes(model) < 1.1 * size


def test_loftq_has_no_error_to_start_from(bnb):
    kbit.quantize(model := tiny_model())
    want = logits(model)
    config = lora("q_proj", init_lora_weights="loftq", loftq_config=peft.LoftQConfig())
    with pytest.warns(UserWarning, match="apply LoftQ to the float model"):
        assert_close(logits(peft.get_peft_model(model, config)), want)


def test_an_installed_bitsandbytes_opens_its_own_checkpoints(tmp_path, bnb):
    kbit.quantize(model := tiny_model())
    model.save_pretrained(tmp_path)
    assert not has_packed(loaded := Llama.from_pretrained(tmp_path))
    assert isinstance(loaded.model.layers[0].mlp.up_proj, bnb.nn.Linear4bit)


@pytest.mark.slow
@pytest.mark.parametrize("imports", all_but(IMPORT_ORDERS[:1], IMPORT_ORDERS))
def test_importing_kbit_is_enough_without_bitsandbytes(tmp_path, imports):
    kbit.quantize(model := tiny_model())
    kbit.save(model, tmp_path)
    code = f"""import sys; sys.modules["bitsandbytes"] = None; import {imports}
print(transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r}))"""
    assert "QuantLinear" in run_python("-c", code)
