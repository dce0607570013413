"""Opening the checkpoints of other libraries."""

import copy
import json

import foreign_support as made
import peft
import pytest
import torch
import transformers
from foreign_support import (
    awq,
    block_fp8,
    checkpoint,
    eight_bit,
    fp4,
    gptq,
    packed,
    rewrite,
    stored,
)
from support import assert_close, assert_equal, logits, tiny_model

import kbit
from kbit.checkpoint.inventory import inventory
from kbit.checkpoint.reader import read_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

LAYER = "model.layers.0.mlp.down_proj"
VARIANTS = {
    "gptq": (gptq(sym=True), "int4-fp16"),
    "gptq v1 with zeros": (gptq(), "uint4-fp16"),
    "gptq v2": (gptq(version=2), "uint4-fp16"),
    "gptq 2 bits": (gptq(2), "uint2-fp16"),
    "gptq 3 bits": (gptq(3), "uint3-fp16"),
    "gptq 8 bits": (gptq(8, -1, sym=True), "sint8-fp16"),
    "gptq ordered": (gptq(desc_act=True), "uint4-fp16-actorder"),
    "gptq short group": (gptq(size=128, g_idx=False), "uint4-fp16"),
    "gptq ordered short group": (gptq(8, 64, desc_act=True), "uint8-fp16-actorder"),
    "awq": (awq(), "uint4-fp16"),
    "awq symmetric": (awq(zero_point=False), "int4-fp16"),
    "packed": (packed(), "int4"),
    "packed 8 bits": (packed(8, -1), "sint8"),
    "packed 5 bits": (packed(5, symmetric=False), "uint5"),
    "packed by 0.13": (packed(3, symmetric=False, stream=made.unstraddled), "uint3"),
    "packed ordered": (packed(scattered=True), "int4-actorder"),
    "w8a8": (eight_bit("int"), "sint8"),
    "w8a8 by tensor": (eight_bit("int", "tensor"), "sint8"),
    "fp8": (eight_bit(), "fp8"),
    "fp8 tiles": (eight_bit(strategy="block"), "fp8_tiles"),
    "block fp8": (block_fp8(), "fp8_tiles"),
    "fp8 by tensor": (block_fp8(tiled=False), "fp8"),
    "nvfp4": (fp4("nvfp4"), "nvfp4"),
    "mxfp4": (fp4("mxfp4"), "mxfp4"),
}


def assert_holds(model, want):
    assert_close(logits(model), logits(want), 1e-4)
    kbit.dequantize(model := copy.deepcopy(model))
    assert_equal(dict(model.state_dict()), dict(want.state_dict()))


@pytest.mark.parametrize("name", VARIANTS)
def test_weights_are_those_that_were_packed(tmp_path, name):
    variant, format = VARIANTS[name]
    want = checkpoint(tmp_path, variant)
    model = kbit.load(tmp_path)
    assert model.get_submodule(LAYER).format.name == format
    assert_holds(model, want)


@pytest.mark.parametrize("name", ["gptq ordered", "w8a8", "block fp8", "nvfp4"])
def test_into_a_model_and_saved_again(tmp_path, name):
    want = checkpoint(tmp_path, VARIANTS[name][0])
    assert_holds(model := kbit.load(tmp_path, tiny_model(num_hidden_layers=1)), want)
    kbit.save(model, tmp_path / "own")
    assert_holds(kbit.load(tmp_path / "own"), want)


@pytest.mark.parametrize("name", ["gptq ordered", "awq", "packed by 0.13", "w8a8", "mxfp4"])
def test_a_weight_is_repacked_in_pieces(tmp_path, name, monkeypatch):
    monkeypatch.setattr("kbit.layouts.streams.CHUNK", 1)
    want = checkpoint(tmp_path, VARIANTS[name][0])
    assert_holds(kbit.load(tmp_path), want)


@pytest.mark.parametrize("name", ["packed 5 bits", "w8a8", "fp8 tiles", "nvfp4", "mxfp4"])
def test_the_real_reader_agrees_on_what_was_packed_here(tmp_path, name):
    pytest.importorskip("transformers", "5.27")  # older ones leave the weights packed
    want = checkpoint(tmp_path, VARIANTS[name][0]).get_submodule(LAYER).weight
    config = transformers.CompressedTensorsConfig(dequantize=True)
    theirs = transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    got = theirs.get_submodule(LAYER).weight
    assert_equal(got, want.bfloat16().float() if "fp4" in name else want)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("name", ["gptq v2", "nvfp4", "block fp8"])
def test_experts(tmp_path, kind, name):
    endings = "proj.weight", "w1.weight", "w2.weight", "w3.weight"
    want = checkpoint(tmp_path, VARIANTS[name][0], kind, endings)
    model = kbit.load(tmp_path)
    assert isinstance(model.model.layers[0].mlp.experts.down_proj, kbit.nn.QuantExperts)
    assert_holds(model, want)
    assert_holds(kbit.load(tmp_path, tiny_model(kind, num_hidden_layers=1)), want)


def test_experts_with_an_activation_order_are_refused(tmp_path):
    checkpoint(tmp_path, gptq(desc_act=True), "qwen3_moe")
    with pytest.raises(kbit.CheckpointError, match="orders of columns differ"):
        kbit.load(tmp_path)


def test_gpt_oss(tmp_path):
    want = made.gpt_oss(tmp_path)
    assert_holds(model := kbit.load(tmp_path), want)
    kbit.save(model, tmp_path / "own")
    assert_holds(kbit.load(tmp_path / "own"), want)
    assert_holds(kbit.load(tmp_path, tiny_model("gpt_oss", intermediate_size=64)), want)
    config = transformers.Mxfp4Config(dequantize=True)
    theirs = type(want).from_pretrained(tmp_path, quantization_config=config).float()
    assert_equal(dict(theirs.state_dict()), dict(want.state_dict()))


def test_settings_by_layer(tmp_path):
    (settings, usual), (_, wide) = gptq(sym=True), gptq(8, 64)
    own = {r"+:(a*)*\.down": {"bits": 8, "group_size": 64, "sym": False}, "-:head": {}}
    variant = settings | {"dynamic": own}, lambda shape: (wide if shape[1] > 64 else usual)(shape)
    want = checkpoint(tmp_path, variant)
    assert_holds(kbit.load(tmp_path), want)


@pytest.mark.parametrize(
    ("packing", "variant"),
    [("auto_gptq", gptq(g_idx=False)), ("gptqmodel", gptq(version=2)), ("auto_awq", awq())],
)
def test_auto_round(tmp_path, packing, variant):
    settings = {"quant_method": "auto-round", "packing_format": f"auto_round:{packing}"}
    settings |= {"bits": 4, "group_size": 32, "sym": False}
    want = checkpoint(tmp_path, (settings, variant[1]))
    assert_holds(kbit.load(tmp_path), want)


def test_a_zero_of_zero_in_version_1_borrows_from_its_neighbour(tmp_path):
    want = checkpoint(tmp_path, gptq(version=2))
    entries, settings = stored(tmp_path)
    entries |= {k: (v.long() - 0x11111111).int() for k, v in entries.items() if "qzeros" in k}
    rewrite(tmp_path, entries, settings | {"checkpoint_format": "gptq"})
    assert_holds(kbit.load(tmp_path), want)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_as_autogptq_wrote_it(tmp_path, kind):
    want = checkpoint(tmp_path, gptq(), kind)
    entries, settings = stored(tmp_path)
    for key in [key for key in entries if key.endswith("scales")]:
        entries[key.replace("scales", "bias")] = torch.zeros_like(entries[key][0])
    rewrite(tmp_path, entries, None)
    del settings["quant_method"], settings["checkpoint_format"]
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    assert_holds(kbit.load(tmp_path), want)
    assert_holds(kbit.load(tmp_path, tiny_model(kind, num_hidden_layers=1)), want)
    entries["model.layers.0.self_attn.q_proj.bias"][3] = 1
    rewrite(tmp_path, entries, None)
    with pytest.raises(kbit.CheckpointError, match=r"q_proj\.bias"):
        kbit.load(tmp_path)


def test_biases_in_float16_in_a_bfloat16_model(tmp_path):
    want = checkpoint(tmp_path, gptq(sym=True), attention_bias=True)
    entries, settings = stored(tmp_path)
    entries |= {k: v.bfloat16() for k, v in entries.items() if k.endswith(".weight")}
    rewrite(tmp_path, entries | {k: v.half() for k, v in entries.items() if "bias" in k}, settings)
    model = kbit.load(tmp_path)
    assert model.dtype == torch.bfloat16
    assert_close(logits(model), logits(want), 0.05)
    kbit.optimize(model)
    assert model.generate(torch.tensor([[1, 2]]), min_new_tokens=2, max_new_tokens=2).shape[1] == 4


@pytest.mark.parametrize("tied", [False, True])
def test_a_quantized_head_leaves_the_embeddings_alone(tmp_path, tied):
    options = {"tie_word_embeddings": False, "vocab_size": 320}
    want = checkpoint(tmp_path, gptq(), "llama", ("proj.weight", "head.weight"), **options)
    config = json.loads((tmp_path / "config.json").read_text()) | {"tie_word_embeddings": tied}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_holds(model := kbit.load(tmp_path), want)
    kbit.save(model, tmp_path / "own")
    assert_holds(kbit.load(tmp_path / "own"), want)


@pytest.mark.parametrize("name", ["gptq ordered", "awq", "block fp8", "nvfp4"])
def test_optimized_and_adapted(tmp_path, name):
    want, ids = checkpoint(tmp_path, VARIANTS[name][0]), torch.tensor([[1, 2, 3]])
    kbit.optimize(model := kbit.load(tmp_path))
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (torch.cat(each.generate(ids, **options).logits) for each in (model, want))
    assert_close(ours, theirs, 1e-3)
    grads = []
    for each in model, want:
        torch.manual_seed(0)
        tuned = peft.get_peft_model(each, peft.LoraConfig(target_modules=["q_proj", "down_proj"]))
        tuned(ids, labels=ids).loss.backward()
        grads += [torch.cat([p.grad.flatten() for p in tuned.parameters() if p.requires_grad])]
    assert grads[1].any()
    assert_close(*grads, 1e-3)


def test_sizes_without_the_weights(tmp_path):
    checkpoint(tmp_path, gptq(sym=True))
    weight = read_checkpoint(tmp_path, sizes_only=True).packed[f"{LAYER}.weight"].tensor
    (item,) = (item for item in inventory(tmp_path) if item.name == LAYER)
    assert weight.codes.is_meta
    assert item.nbytes == weight.nbytes == 64 * 160 * 4.5 / 8 + 64


def with_weights(**changes):
    (group,) = packed()[0]["config_groups"].values()
    return {"config_groups": {"a": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq", {"format": "gptq_v2"}, "format 'gptq_v2'"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        ("gptq", {"bits": 5}, "bits 5"),
        ("gptq", {"bits": 8}, "qzeros"),
        ("gptq", {"group_size": 128}, "scales has . groups"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "qzeros has zero points"),
        ("gptq", {"quant_method": "auto-round", "packing_format": "x"}, "packing_format 'x'"),
        ("gptq", {"quant_method": "hqq"}, "quantized as hqq"),
        ("awq", {"version": "gemv"}, "version 'gemv'"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("block fp8", {"weight_block_size": [64, 64]}, r"weight_block_size \[64, 64\]"),
        ("block fp8", {"fmt": "e5m2"}, "e5m2"),
        ("packed", {"format": "marlin-24"}, "marlin-24"),
        ("packed", {"format": "mxfp8-quantized"}, "mxfp8-quantized"),
        ("packed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("packed", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("packed", with_weights(num_bits=1), "num_bits 1"),
        ("packed", with_weights(num_bits=7), "num_bits 7"),
        ("packed", with_weights(num_bits=8), "weight_packed has shape"),
        ("packed", with_weights(group_size=16), "weight_scale does not divide"),
        ("packed", with_weights(symmetric=False), "weight_zero_point is missing"),
    ],
)
def test_refused_settings(tmp_path, name, change, message):
    settings, layer = VARIANTS[name][0]
    checkpoint(tmp_path, (settings | change, layer))
    with pytest.raises(kbit.CheckpointError, match=message):
        kbit.load(tmp_path)


def with_byte(byte):
    def change(tensor):
        tensor.view(torch.uint8).view(-1)[5] = byte
        return tensor

    return change


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("block fp8", "weight", with_byte(0x7F), "has a NaN"),
        ("fp8", "weight", with_byte(0xFF), "has a NaN"),
        ("fp8", "weight", lambda codes: codes.float(), "has scales, but was saved uncompressed"),
        ("block fp8", "weight", lambda codes: codes.view(torch.int8), "is int8"),
        ("mxfp4", "weight_scale", with_byte(255), "has a NaN"),
        ("nvfp4", "weight_scale", with_byte(0x90), "has a NaN, or a negative"),
        ("nvfp4", "weight_global_scale", torch.zeros_like, "is not a positive"),
        ("gptq", "scales", lambda scales: scales / 0, "has a NaN or an infinity"),
        ("gptq", "g_idx", lambda groups: groups - 1, "does not put 160 columns in groups of 32"),
        ("gptq", "g_idx", lambda groups: groups.clamp_min(1), "does not put"),
        ("gptq", "weight", lambda _: torch.ones(64, 160), "is stored both"),
        ("packed", "weight_zero_point", lambda _: torch.ones(8, 5).int(), "is not zero"),
        ("awq", "act.scales", lambda _: torch.ones(160), "has AWQ's scales for an activation"),
    ],
)
def test_refused_tensors(tmp_path, name, part, change, message):
    checkpoint(tmp_path, VARIANTS[name][0])
    (entries, settings), key = stored(tmp_path), f"{LAYER}.{part}"
    rewrite(tmp_path, entries | {key: change(entries.get(key))}, settings)
    with pytest.raises(kbit.CheckpointError, match=f"{key} {message}"):
        kbit.load(tmp_path)
