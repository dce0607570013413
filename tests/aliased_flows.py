"""Scripts as they are written for bitsandbytes. test_alias.py runs them with kbit in its place."""

import copy

import accelerate
import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from support import assert_close, assert_equal, assert_learns, logits, tiny_model
from transformers.trainer_optimizer import _BITSANDBYTES_OPTIMIZERS

import kbit
from kbit.tree.dense import packed_weight
from kbit.tree.layers import weight_of

CONFIGS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
}
OPTIMIZERS = [name.value for name in _BITSANDBYTES_OPTIMIZERS]
read = transformers.AutoModelForCausalLM.from_pretrained


def quantized(folder, kind, name, device, **options):
    torch.manual_seed(0)
    tiny_model(kind).save_pretrained(folder / "float")
    config = transformers.BitsAndBytesConfig(**CONFIGS[name], **options)
    placement = device if isinstance(device, dict) else {"": device.type}
    return read(folder / "float", quantization_config=config, device_map=placement)


def decoded(layer):
    return packed_weight(layer).dequantize(torch.float32)


def rounded(weight, like):
    """As the layer `like` would store `weight`."""
    return kbit.quantize_tensor(weight, packed_weight(like).format).dequantize(torch.float32)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("name", CONFIGS)
def test_load_generate_save_and_dequantize(tmp_path, device, kind, name):
    model = quantized(tmp_path, kind, name, device)
    layer_class = kbit.nn.Linear8bitLt if name == "int8" else kbit.nn.Linear4bit
    assert any(type(layer) is layer_class for layer in model.modules())
    want, prompt = logits(model), torch.tensor([[1, 2, 3]], device=device)
    assert_close(want, logits(read(tmp_path / "float")), 0.02 if name == "int8" else 0.2)
    text = model.generate(prompt, min_new_tokens=4, max_new_tokens=4, do_sample=False)
    model.save_pretrained(tmp_path / "packed")
    again = read(tmp_path / "packed", device_map={"": device.type})
    assert_equal(logits(again), want)
    assert_equal(again.generate(prompt, min_new_tokens=4, max_new_tokens=4, do_sample=False), text)
    assert_close(logits(again.dequantize()), want, 1e-3)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("name", ["nf4", "int8"])
@pytest.mark.parametrize("dora", [False, True])
def test_lora_with_gradient_checkpointing(tmp_path, device, kind, name, dora):
    model = peft.prepare_model_for_kbit_training(quantized(tmp_path, kind, name, device))
    targets = ["c_attn", "c_fc"] if kind == "gpt2" else ["q_proj", "o_proj"]
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, use_dora=dora))
    assert any(type(layer).__module__ == "peft.tuners.lora.bnb" for layer in model.modules())
    assert model.is_gradient_checkpointing
    assert_learns(model, bnb.optim.PagedAdamW8bit(model.train().parameters(), 1e-2))
    want = logits(model.eval())
    model.save_pretrained(tmp_path / "adapter")
    base = quantized(tmp_path, kind, name, device)
    assert_close(logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")), want, 1e-5)

    # peft's own merge rounds the exact sum to the nearest codes.
    exact, merged = (
        kbit.merge_lora(copy.deepcopy(model))[0],
        copy.deepcopy(model).merge_and_unload(),
    )
    for path, layer in merged.named_modules():
        if path.endswith(tuple(targets)):
            # By their distances from the sum, since a value half way may go to either code.
            total = weight_of(exact, path)
            distances = [(each - total).abs() for each in (decoded(layer), rounded(total, layer))]
            torch.testing.assert_close(*distances, atol=2e-7, rtol=0)
    packed, report = kbit.merge_lora(copy.deepcopy(model), requantize=True)
    assert report.survived > 0.6
    packed.save_pretrained(tmp_path / "packed")
    assert_equal(logits(read(tmp_path / "packed", device_map={"": device.type})), logits(packed))
    kbit.merge_lora(model)[0].save_pretrained(tmp_path / "merged")
    assert_close(logits(read(tmp_path / "merged")), want, 1e-4)


@pytest.mark.parametrize("optim", OPTIMIZERS)
def test_trainer_resumes_exactly(tmp_path, device, optim):
    def train(**options):
        torch.manual_seed(0)
        arguments = transformers.TrainingArguments(
            tmp_path,
            optim=optim,
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            learning_rate=1e-3,
            use_cpu=device.type == "cpu",
            disable_tqdm=True,
        )
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(300, (8, 12))]
        trainer = transformers.Trainer(tiny_model(), arguments, train_dataset=data)
        trainer.train(**options)
        return trainer.model, trainer.optimizer.optimizer

    model, optimizer = train()
    assert type(optimizer).__module__.startswith("kbit.")
    embedding, linear = model.model.embed_tokens.weight, model.model.layers[0].mlp.up_proj.weight
    assert optimizer.state[embedding]["state1"].dtype == torch.float32
    assert (optimizer.state[linear]["state1"].dtype == torch.uint8) == ("8bit" in optim)
    resumed = train(resume_from_checkpoint=tmp_path / "checkpoint-2")[0]
    assert_equal(dict(resumed.state_dict()), dict(model.state_dict()))


@pytest.mark.gpu
def test_accelerate_quantizes_a_model(tmp_path):
    model = tiny_model(tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    with accelerate.init_empty_weights():
        empty = type(model)(model.config)
    config = accelerate.utils.BnbQuantizationConfig(
        load_in_4bit=True, bnb_4bit_compute_dtype="fp32", torch_dtype=torch.float32
    )
    loaded = accelerate.utils.load_and_quantize_model(empty, config, str(tmp_path), {"": 0})
    assert loaded.model.layers[0].mlp.up_proj.weight.bnb_quantized
    for path, layer in loaded.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            weight = model.get_submodule(path).weight
            assert_equal(decoded(layer), rounded(weight, layer))
            weight.data = decoded(layer).cpu()
    assert_close(logits(loaded), logits(model), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nf4", "int8"])
def test_device_maps_with_cpu_offload(tmp_path, name):
    places = dict.fromkeys(("lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"), 0)
    places |= {"model.layers.0": 0, "model.layers.1": "cpu"}
    model = quantized(tmp_path, "llama", name, places, llm_int8_enable_fp32_cpu_offload=True)
    assert model.model.layers[1].mlp.up_proj.weight.is_meta
    skipped = ["lm_head", "model.layers.1"]
    resident = quantized(tmp_path, "llama", name, {"": 0}, llm_int8_skip_modules=skipped)
    assert_close(logits(model), logits(resident), 1e-5)
    config = transformers.BitsAndBytesConfig(**CONFIGS[name])
    assert read(tmp_path / "float", quantization_config=config, device_map="auto").device.index == 0


@pytest.mark.parametrize("name", ["nf4", "int8"])
def test_offloading_packed_layers(tmp_path, device, name):
    if name == "int8" and device.type == "cpu":
        pytest.skip("accelerate moves int8 weights by way of a GPU")
    model = quantized(tmp_path, "llama", name, device)
    want = logits(model)
    accelerate.cpu_offload(model, device)
    assert model.model.layers[0].mlp.up_proj.weight.is_meta
    for _ in range(2):
        with torch.no_grad():
            assert_close(model(torch.arange(1, 25).view(2, 12)).logits, want, 1e-5)
