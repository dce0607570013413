"""Models to and from GGUF, with the `gguf` package and transformers as the other readers."""

import copy
import os

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from gguf_support import (
    MODELS,
    VOCABULARY,
    byte_level_tokenizer,
    gemma_with_vision,
    logits,
    metadata_in,
    quantized,
    rewritten,
    saved,
    tiny_config,
    tiny_model,
    weights_in,
)
from support import assert_close, assert_same_tensor

import kbit
from kbit.checkpoint.gguf import check_exportable, rope
from kbit.checkpoint.pretrained import open_float_model
from kbit.nn import QuantEmbedding, QuantLinear
from kbit.tree.dense import packed_weight


def packed_weights(model):
    return {name: packed_weight(m) for name, m in model.named_modules() if packed_weight(m)}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return saved(quantized(tiny_model(), "q4_0"), tmp_path_factory.mktemp("gguf"))


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_comes_back_with_its_codes(name, tmp_path):
    model = quantized(tiny_model(name), "q5_1")
    loaded = kbit.load(file := saved(model, tmp_path))
    theirs, ours = packed_weights(loaded), packed_weights(model)
    assert theirs.keys() == ours.keys()
    assert "lm_head" in ours
    for key, weight in ours.items():
        assert_same_tensor(theirs[key], weight)
    assert_close(logits(loaded), logits(model), 1e-5)
    is_tied = loaded.lm_head.codes.data_ptr() == loaded.model.embed_tokens.codes.data_ptr()
    assert is_tied == model.config.tie_word_embeddings == ("output.weight" not in weights_in(file))
    again = saved(loaded, tmp_path, kbit.load_tokenizer(file), "again.gguf")
    torch.testing.assert_close(weights_in(again), weights_in(file), rtol=1e-5, atol=0)
    assert metadata_in(again) == metadata_in(file)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3-moe", "gemma-3"])
def test_transformers_reads_the_weights_that_kbit_holds(name, tmp_path):
    pytest.importorskip("transformers", "5.27")  # older ones cannot tell the version of gguf
    # transformers does not read the experts' width, and takes its default.
    model = quantized(tiny_model(name, moe_intermediate_size=768), "q4_0")
    file = saved(model, tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=file.name, dtype=torch.float32
    )
    kbit.dequantize(model)
    torch.testing.assert_close(theirs.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_types_go_by_tensor_and_float_ones_keep_their_size(tmp_path):
    model = tiny_model(width=256, num_hidden_layers=1).bfloat16()
    kbit.quantize(model, "q4_k", method="rtn", head="q6_k", overrides={"*.v_proj": "int4-fp16"})
    file = saved(model, tmp_path)
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(file).tensors}
    names = "token_embd", "blk.0.attn_v", "blk.0.ffn_up", "output_norm", "output"
    assert [types[f"{name}.weight"] for name in names] == ["BF16", "Q4_0", "Q4_K", "F32", "Q6_K"]
    assert metadata_in(file)["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    loaded = kbit.load(file)
    assert loaded.dtype == torch.float32
    assert logits(kbit.load(file, dtype=torch.bfloat16)).dtype == torch.bfloat16
    assert saved(loaded, tmp_path, name="again.gguf").stat().st_size == file.stat().st_size


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_float_model_keeps_its_dtype(dtype, tmp_path):
    model = tiny_model("qwen3-moe").to(dtype)
    loaded = kbit.load(saved(model, tmp_path))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_experts_that_were_left_on_disk_are_written(tmp_path):
    tiny_model("qwen3-moe").save_pretrained(tmp_path / "float")
    model = open_float_model(tmp_path / "float")
    check_exportable(model, byte_level_tokenizer())
    kbit.quantize(model, "q8_0", method="rtn", skip="layers.0")
    assert type(model.model.layers[0].mlp.experts.gate_up_proj).__name__ == "LazyWeight"
    assert_close(logits(kbit.load(saved(model, tmp_path))), logits(model), 1e-5)


def test_of_gemma_with_vision_the_language_model_is_written(tmp_path):
    model = gemma_with_vision()
    with pytest.warns(UserWarning, match="without its vision encoder"):
        file = saved(model, tmp_path)
    assert_close(logits(kbit.load(file)), logits(model), 1e-5)


def test_gemma_without_sliding_layers_has_no_window(tmp_path):
    model = tiny_model("gemma-3", num_hidden_layers=2, layer_types=["full_attention"] * 2)
    file = saved(model, tmp_path)
    assert not any("window" in key for key in metadata_in(file))
    assert_close(logits(kbit.load(file)), logits(model), 1e-5)


def test_a_sliding_window_that_llama_cpp_lacks_limits_the_context(tmp_path):
    with pytest.warns(UserWarning, match="window's 64 tokens"):
        file = saved(tiny_model("mistral", sliding_window=64), tmp_path)
    assert metadata_in(file)["llama.context_length"] == 64


@pytest.mark.parametrize(("size", "factor", "high"), [(128, 8.0, 4.0), (64, 32.0, 4.0), (64, 4, 9)])
def test_llama_3s_scaling_is_recovered_from_its_factors(size, factor, high):
    scaling = {"rope_type": "llama3", "factor": factor, "original_max_position_embeddings": 8192}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": high}
    plain = {"rope_type": "default", "rope_theta": 5e5}
    unscaled, scaled = (
        transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(
            tiny_config(head_dim=size, max_position_embeddings=2**17, rope_parameters=parameters)
        ).inv_freq
        for parameters in (plain, plain | scaling)
    )
    torch.testing.assert_close(rope.factors_of(plain | scaling, size), unscaled / scaled)
    found = rope.llama_3_scaling(unscaled / scaled, 5e5)
    assert found.pop("rope_type") == scaling.pop("rope_type")
    assert found == pytest.approx(scaling, rel=1e-4)


def test_a_loaded_file_is_optimized_tuned_merged_and_written_again(file, tmp_path):
    model, ids = kbit.load(file), torch.tensor([[*range(5, 45)]])
    assert isinstance(model.model.embed_tokens, QuantEmbedding)
    plain = model.generate(ids, max_new_tokens=4, do_sample=False)
    assert len(kbit.optimize(model).fused) == 2
    assert model.generate(ids, max_new_tokens=4, do_sample=False).equal(plain)

    before = model(ids, labels=ids).loss.item()
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.Adam([p for p in tuned.parameters() if p.requires_grad], 1e-2)
    for _ in range(10):
        tuned(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with pytest.raises(ValueError, match="merge_lora"):
        saved(tuned, tmp_path)
    merged = kbit.merge_lora(tuned, requantize=True)[0]
    again = kbit.load(saved(merged, tmp_path, kbit.load_tokenizer(file)))
    kbit.optimize(merged, enabled=False)
    assert logits(again).equal(logits(merged))
    assert again(ids, labels=ids).loss < before - 1


def test_it_goes_into_a_given_model_and_into_a_folder(file, tmp_path):
    model, expected = kbit.load(file, tiny_model()), logits(kbit.load(file))
    assert isinstance(model.lm_head, QuantLinear)
    assert logits(model).equal(expected)
    kbit.save(kbit.load(file), tmp_path, tokenizer=kbit.load_tokenizer(file))
    assert logits(kbit.load(tmp_path)).equal(expected)


def test_split_files_are_one_model(file, tmp_path):
    rewritten(file, tmp_path / "m.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    for source in tmp_path, first, third:
        assert logits(kbit.load(source)).equal(logits(kbit.load(file)))
    assert kbit.load_tokenizer(second).eos_token == "<|im_end|>"
    second.unlink()
    with pytest.raises(kbit.CheckpointError, match=f"{second.name} is missing"):
        kbit.load(tmp_path)
    with pytest.raises(kbit.CheckpointError, match="one of 3 parts"):
        kbit.load(first.rename(tmp_path / "renamed.gguf"))


def test_a_quantized_router_is_decoded(tmp_path):
    file, key = saved(tiny_model("qwen3-moe"), tmp_path), "blk.0.ffn_gate_inp.weight"
    blocks = gguf.quantize(weights_in(file)[key].numpy(), gguf.GGMLQuantizationType.Q8_0)
    other = rewritten(file, tmp_path / "other.gguf", tensors={key: (blocks, "Q8_0")})
    assert kbit.load(other).model.layers[0].mlp.gate.weight.equal(weights_in(other)[key])


_ONES = np.ones(8, np.float32)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "phi3"}, {}, "is 'phi3'; kbit opens Llama"),
        ({"general.type": "adapter"}, {}, "is 'adapter'"),
        ({"llama.expert_count": 8}, {}, "llama.expert_count .* mixture of experts"),
        ({"llama.rope.dimension_count": 8}, {}, "llama.rope.dimension_count .* is 8"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "is 'longrope'"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal .* variant"),
        ({"llama.logit_scale": 0.5}, {}, "llama.logit_scale .* variant"),
        ({"llama.block_count": None}, {}, "llama.block_count .* is missing"),
        ({"llama.block_count": 2**30}, {}, "llama.block_count .* at most 1024"),
        ({"llama.block_count": 1}, {}, "blk.1.attn_k.weight .* is not a tensor of"),
        ({"llama.attention.head_count_kv": [2, 2]}, {}, "head_count_kv .* not a valid int"),
        ({"llama.embedding_length": 2**30}, {}, r"token_embd.weight .* shape \(640, 64\)"),
        ({"tokenizer.ggml.eos_token_id": VOCABULARY}, {}, "eos_token_id .* 640 tokens"),
        ({}, {"blk.1.ffn_up.weight": None}, "blk.1.ffn_up.weight .* is missing"),
        ({}, {"rope_freqs.weight": (_ONES.cumsum()[::-1], "F32")}, "rope_freqs.weight .* Llama 3"),
        ({}, {"output_norm.weight": (_ONES, "F32")}, r"output_norm.weight .* shape \(8,\)"),
        ({}, {"output.weight": (np.ones((640, 36), np.uint8), "NVFP4")}, "output.weight .* NVFP4"),
        (
            {},
            {"output.weight": (np.full((640, 36), 255, np.uint8), "Q4_0")},
            "output.weight .* NaN",
        ),
    ],
)
def test_what_is_not_supported_is_refused_by_name(file, tmp_path, metadata, tensors, message):
    with pytest.raises(kbit.CheckpointError, match=message):
        kbit.load(rewritten(file, tmp_path / "other.gguf", metadata, tensors))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("llama", {"vocab_size": 300}, "embedding has 300 rows"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ("qwen2", {"rope_parameters": MODELS["llama-3"][1]["rope_parameters"]}, "'llama3'"),
        ("qwen2", {"head_dim": 32}, "heads are 128 wide"),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": None}}, "factor = None"),
        ("gemma-3", {"num_hidden_layers": 2}, "no layer with full attention"),
        ("qwen3", {"attention_bias": True}, "attention_bias is True"),
        ("qwen3-moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("qwen3-moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma-3", {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar is 7"),
    ],
)
def test_a_model_that_llama_cpp_would_run_otherwise_is_refused(name, settings, message):
    with pytest.raises(ValueError, match=f"cannot be written as GGUF: .*{message}"):
        check_exportable(tiny_model(name, **settings), byte_level_tokenizer())


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    model, tokenizer = tiny_model(), byte_level_tokenizer()
    before = (file := saved(model, tmp_path)).read_bytes()
    with_bias = copy.deepcopy(model)
    with_bias.lm_head = torch.nn.Linear(64, VOCABULARY)
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12))
    for other, options, message in [
        (quantized(copy.deepcopy(model), "nf4"), {}, "embed_tokens.weight is nf4: .* q4_k"),
        (with_bias, {}, "llama.cpp has no lm_head.bias"),
        (gpt2, {}, "it is a gpt2 model"),
        (model.model, {}, "not a causal language model"),
        (torch.nn.Linear(4, 4), {}, "not a model of transformers"),
        (model, {"tokenizer": None}, "pass tokenizer="),
        (model, {"layout": "compressed-tensors"}, "cannot have the layout"),
    ]:
        with pytest.raises(ValueError, match=message):
            kbit.save(other, file, **{"tokenizer": tokenizer} | options)
    with pytest.raises(IsADirectoryError):
        kbit.save(model, tmp_path, tokenizer=tokenizer, layout="gguf")

    def fill_the_disk(*_):
        raise OSError("no space")

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        kbit.save(model, file, tokenizer=tokenizer)
    assert (os.listdir(tmp_path), file.read_bytes()) == ([file.name], before)
