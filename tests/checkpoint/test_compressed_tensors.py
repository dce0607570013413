"""Writing compressed-tensors, for vLLM and transformers."""

import copy
import warnings

import peft
import pytest
import torch
import transformers
from expert_support import mixture
from foreign_support import checkpoint, gptq, stored
from support import assert_close, assert_equal, logits, run_python, tiny_model
from vllm_support import assert_vllm_takes

import kbit
from kbit import Format
from kbit.checkpoint import files
from kbit.checkpoint.compressed_tensors import check_plan
from kbit.checkpoint.pretrained import open_float_model
from kbit.checkpoint.publishing import publishing
from kbit.ptq.plan import make_plan
from kbit.ptq.recipe import make_recipe

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

LAYOUT = "compressed-tensors"
INT4, UINT4 = Format("int4-bf16", 128), Format("uint4-bf16", 32)
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
PLANS = {
    "int4": {"format": INT4},
    "zero points": {"format": UINT4},
    "3 bits": {"format": Format("uint3-bf16", 64)},
    "8 bits": {"format": Format("sint8-bf16", 128)},
    "per channel": {"format": Format("int4-bf16", 256), "skip": ["self_attn", "*gate*", "*up*"]},
    "w8a8": {"format": "int8", "threshold": 0},
    "fp8": {"format": Format("fp8", 256)},
    "fp8 tiles": {"format": "fp8_tiles"},
    "nvfp4": {"format": "nvfp4"},
    "mxfp4": {"format": "mxfp4"},
    "mixed": {"format": INT4, "overrides": {"*.down_proj": "mxfp4", "*.o_proj": UINT4}},
}


def dense(**sizes):
    model = tiny_model(**SIZES | sizes).bfloat16()
    with torch.no_grad():  # so that fused layers differ in their own global scales
        model.model.layers[0].self_attn.k_proj.weight *= 5
    return model


def moe(name, **sizes):
    widths = {"intermediate_size": 128, "moe_intermediate_size": 128}
    return mixture(name, torch.bfloat16, **SIZES | widths | {"head_dim": 64} | sizes)


def weights(model):
    """In float32, with all that the scales' precision gives."""
    kbit.dequantize(model := copy.deepcopy(model).float())
    return dict(model.state_dict())


def exported(model, folder, **options):
    kbit.quantize(model, method="rtn", **options)
    kbit.save(model, folder, layout=LAYOUT)
    assert_vllm_takes(folder)
    # kbit's int8 divides by 127 last, and the layout's first.
    tolerance = 2**-22 if options["format"] == "int8" else 0
    torch.testing.assert_close(weights(kbit.load(folder)), weights(model), rtol=tolerance, atol=0)
    return model


def in_transformers(folder, dtype="auto"):
    pytest.importorskip("transformers", "5.27")  # older ones leave weights packed, and lose experts
    config = transformers.CompressedTensorsConfig(dequantize=True)
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=dtype, output_loading_info=True
    )
    assert not any(info.values())
    return dict(model.state_dict())


@pytest.mark.parametrize("name", PLANS)
def test_decodes_to_what_kbit_holds(tmp_path, name, monkeypatch):
    monkeypatch.setattr("kbit.layouts.streams.CHUNK", 2**13)  # as a large weight is, in pieces
    model = exported(dense(), tmp_path, **PLANS[name])
    lazily = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(logits(lazily), logits(model), 0.03)
    if name == "w8a8":
        theirs = in_transformers(tmp_path, torch.float32)
        torch.testing.assert_close(theirs, weights(model), rtol=2**-22, atol=0)
    elif name != "mixed":  # with `dequantize`, transformers takes one scheme for all layers
        assert_equal(
            in_transformers(tmp_path), {k: v.bfloat16() for k, v in weights(model).items()}
        )


def test_searched_scales(tmp_path):
    for name in "nvfp4", "int4-bf16":
        kbit.quantize(model := dense(), name)
        kbit.save(model, tmp_path, layout=LAYOUT)
        assert_vllm_takes(tmp_path)
        assert_equal(weights(kbit.load(tmp_path)), weights(model))


@pytest.mark.filterwarnings("error:.*vLLM")
def test_fp8_activations(tmp_path):
    model = exported(moe("mixtral").float(), tmp_path, format="fp8", activations="fp8")
    (group,) = stored(tmp_path)[1]["config_groups"].values()
    assert group["input_activations"]["strategy"] == "token"
    loaded = kbit.load(tmp_path)
    assert loaded.model.layers[0].self_attn.q_proj.format.name == "fp8_w8a8"
    assert_close(logits(loaded), logits(model), 1e-3)


def test_a_quantized_head(tmp_path):
    model = exported(dense(tie_word_embeddings=False), tmp_path, format=INT4, head=INT4)
    assert "lm_head.weight_packed" in stored(tmp_path)[0]
    model.config.tie_word_embeddings = True
    with pytest.raises(ValueError, match="embeddings in place of lm_head"):
        kbit.save(model, tmp_path, layout=LAYOUT)


def test_a_model_that_was_published_under_other_names(tmp_path):
    text = transformers.LlamaConfig(**SIZES, vocab_size=300, num_attention_heads=4)
    vision = transformers.CLIPVisionConfig(**SIZES, num_attention_heads=4, image_size=32)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=299)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    kbit.quantize(model, INT4, method="rtn", skip="vision_tower", overrides={"*.down_proj": UINT4})
    kbit.save(model, tmp_path, layout=LAYOUT)
    assert "language_model.model.layers.0.mlp.up_proj.weight_packed" in stored(tmp_path)[0]
    assert_vllm_takes(tmp_path)
    assert_equal(weights(kbit.load(tmp_path)), weights(model))
    assert_close(logits(type(model).from_pretrained(tmp_path)), logits(model), 0.03)


@pytest.mark.filterwarnings("ignore:transformers 5.27")
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("mixtral", name) for name in ("int4", "zero points", "nvfp4")),
        *(("qwen2_moe", name) for name in ("int4", "w8a8", "mxfp4")),
    ],
)
def test_experts(tmp_path, kind, name):
    model = exported(moe(kind, shared_expert_intermediate_size=128), tmp_path, **PLANS[name])
    expert = "block_sparse_moe.experts.5.w3" if kind == "mixtral" else "mlp.experts.5.up_proj"
    assert f"model.layers.0.{expert}.weight_scale" in stored(tmp_path)[0]
    if name == "nvfp4":  # now each expert has its own global scales
        kbit.save(kbit.load(tmp_path), tmp_path / "again", layout=LAYOUT)
        assert_equal(weights(kbit.load(tmp_path / "again")), weights(model))
    if name == "int4":
        assert_equal(
            in_transformers(tmp_path), {k: v.bfloat16() for k, v in weights(model).items()}
        )


def test_experts_apart_from_the_rest(tmp_path):
    exported(moe("mixtral"), tmp_path, format=INT4, overrides={"*.experts.*": None})
    assert "model.layers.0.block_sparse_moe.experts.0.w1.weight" in stored(tmp_path)[0]
    model = exported(moe("mixtral"), tmp_path, format=INT4, overrides={"self_attn": UINT4})
    assert_equal(in_transformers(tmp_path), {k: v.bfloat16() for k, v in weights(model).items()})


def test_warns_where_a_reader_would_differ_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="global scale of NVFP4 experts"):
        exported(moe("qwen3_moe"), tmp_path, format="nvfp4")
    model = moe("qwen3_moe", num_hidden_layers=2)
    with pytest.warns(UserWarning, match="experts of all layers in one format"):
        exported(model, tmp_path, format=INT4, overrides={"layers.1.mlp.experts": "sint8-bf16"})
    with pytest.warns(UserWarning, match="threshold=0"):
        exported(dense(), tmp_path, format="int8")
    with pytest.warns(UserWarning, match="will round the input of .*experts"):
        exported(moe("qwen3_moe"), tmp_path, format="fp8_tiles")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*vLLM")
        exported(dense(), tmp_path, **PLANS["w8a8"])


@pytest.mark.parametrize("published", [True, False])
def test_a_copy_of_the_source(tmp_path, published):
    source, target = tmp_path / "source", tmp_path / "target"
    moe("qwen3_moe").save_pretrained(source, save_original_format=published)
    config = files.read_json(source / files.CONFIG)
    files.write_json(config | {"dtype": "float32"}, source / files.CONFIG)
    kbit.quantize(model := open_float_model(source), INT4, method="rtn")
    with publishing(model, source, source, target, LAYOUT):
        pass
    assert_vllm_takes(target)
    assert_equal(weights(kbit.load(target)), weights(model))
    assert_equal(in_transformers(target), {k: v.bfloat16() for k, v in weights(model).items()})


def test_gptq_is_converted_without_loss(tmp_path):
    want = checkpoint(tmp_path, gptq())
    with pytest.raises(ValueError, match="or cast the model to float16"):
        kbit.save(kbit.load(tmp_path, dtype=torch.bfloat16), tmp_path / "out", layout=LAYOUT)
    kbit.save(kbit.load(tmp_path, dtype=torch.float16), tmp_path / "out", layout=LAYOUT)
    assert_vllm_takes(tmp_path / "out")
    key = "model.layers.0.mlp.down_proj.weight"
    assert_equal(in_transformers(tmp_path / "out")[key], want.state_dict()[key].half())


def test_loads_without_kbit(tmp_path):
    exported(dense(), tmp_path, format=UINT4)
    script = f"""
import sys, torch, transformers
sys.modules["kbit"] = None
model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
torch.save(model(torch.arange(1, 25).view(2, 12)).logits, {str(tmp_path / "logits.pt")!r})
"""
    run_python("-c", script)
    kbit.dequantize(model := kbit.load(tmp_path))
    assert_equal(torch.load(tmp_path / "logits.pt"), logits(model))


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (dense, {"format": Format("int4", 128)}, 'float32 scales.*"int4-bf16" with block_size=128'),
        (dense, {"format": "nf4"}, 'no such codes; quantize to "int4-bf16" with block_size=64'),
        (dense, {"format": "affine4"}, 'whole numbers; quantize to "uint4-bf16"'),
        (dense, {"format": Format("int4", nested=True)}, "two levels"),
        (dense, {"format": Format("int4-bf16", 96)}, "cross the ends of its rows of 128"),
        (dense, {"format": Format("int4-bf16", 16)}, "groups of 32, 64, 128"),
        (dense, {"format": "uint8-bf16"}, 'no zero points in 8 bits; quantize to "sint8-bf16"'),
        (dense, {"format": "int4-bf16-actorder"}, "activation order"),
        (dense, {"format": "fp8"}, '"fp8_tiles"'),
        (dense, {"format": INT4, "skip": "k_proj"}, "k_proj is float"),
        (dense, {"format": INT4, "overrides": {"*.up_proj": UINT4}}, "up_proj is int4 in groups"),
        (dense, {"format": INT4, "embeddings": INT4}, "embed_tokens.*leave it float"),
        (lambda: dense(intermediate_size=192), {"format": "fp8_tiles"}, "192 rows"),
        (lambda: tiny_model("gpt2"), {"format": "int4"}, "c_attn.*neither an nn.Linear"),
        (lambda: moe("mixtral", hidden_size=64), {"format": UINT4}, "hidden size"),
        (
            lambda: moe("mixtral"),
            {"format": INT4, "overrides": {"*.down_proj": None}},
            "as one mixture",
        ),
        (lambda: moe("gpt_oss"), {"format": "mxfp4"}, "a layer for each expert"),
        (lambda: moe("llama4_text"), {"format": UINT4}, "Llama 4"),
    ],
)
def test_refused_before_any_work_and_before_writing(tmp_path, build, options, message):
    model = build()
    own = [options.get(name) for name in ("head", "embeddings", "convolutions", "overrides")]
    usual = None, None, "rtn", None, None, options.get("skip", ())
    with pytest.raises(ValueError, match=message):
        check_plan(model, make_plan(model, make_recipe(options["format"], *usual, *own)).formats)
    kbit.quantize(model, method="rtn", **options)
    with pytest.raises(ValueError, match=message):
        kbit.save(model, tmp_path / "a" / "b", layout=LAYOUT)
    assert not [*tmp_path.iterdir()]


def test_a_plan_that_fits():
    model = moe("mixtral")
    names = [name for name, _ in model.named_parameters() if "proj" in name]
    assert check_plan(model, {name.removesuffix(".weight"): INT4 for name in names}) is None


def test_nvfp4_that_cannot_share_a_global_scale(tmp_path):
    model = dense()
    attention = model.model.layers[0].self_attn
    for name in "q_proj", "k_proj", "v_proj":
        setattr(attention, name, kbit.nn.QuantLinear.from_linear(getattr(attention, name), "nvfp4"))
    with pytest.raises(ValueError, match=r"q_proj .* one global scale"):
        kbit.save(model, tmp_path, layout=LAYOUT)
    model = dense()
    model.model.layers[0].mlp.up_proj.weight.data *= 2**14
    with pytest.raises(ValueError, match=r"gate_proj .*(one global scale|takes for zero)"):
        exported(model, tmp_path, format="nvfp4")


def test_other_refusals(tmp_path):
    with pytest.raises(ValueError, match="no quantized layer"):
        kbit.save(model := dense(), tmp_path, layout=LAYOUT)
    kbit.quantize(model, INT4, method="rtn")
    with pytest.raises(ValueError, match="unknown layout 'awq'"):
        kbit.save(model, tmp_path, layout="awq")
    with pytest.raises(ValueError, match="needs a folder"):
        kbit.save(model, tmp_path / "a.safetensors", layout=LAYOUT)
    with pytest.raises(ValueError, match="for transformers models"):
        kbit.save(model.model.layers, tmp_path, layout=LAYOUT)
    with pytest.raises(ValueError, match="merge_lora"):
        kbit.save(peft.get_peft_model(model, peft.LoraConfig()), tmp_path, layout=LAYOUT)
    assert not [*tmp_path.iterdir()]
