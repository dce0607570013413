"""An optimized model gives the plain one's logits, and leaves alone what it does not recognise."""

import copy

import pytest
import torch
import transformers
from architecture_support import TooOdd, architectures, tiny_architecture
from fused_support import (
    ARCHITECTURES,
    TOLERANCE,
    assert_generates_like,
    decoder,
    expecting,
    generated,
    optimized,
    prompts,
)
from support import DTYPES, assert_close, logits, tiny_model
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama

import kbit
from kbit.ptq.evaluation import divergence
from kbit.ptq.text import read_text


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_through_a_prompt_and_100_tokens(name, device):
    plain = decoder(name, device=device, dtype=torch.bfloat16 if device.type == "cuda" else None)
    assert_generates_like(optimized(plain), plain, 100)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", [None, "int8", "nf3", "affine4", "nvfp4"])
def test_formats_and_dtypes(format, dtype, device):
    plain = decoder("qwen2", format, device, dtype)
    assert_generates_like(optimized(plain), plain)


@pytest.mark.parametrize("rows", [1, 5, 20, 70])
def test_a_mix_of_formats_at_any_batch_size(rows, device):
    plain = decoder(format=None, device=device, dtype=torch.half if device.type == "cuda" else None)
    overrides = {"k_proj": "sint8", "layers.0.mlp.up_proj": None, "down_proj": "int2"}
    kbit.quantize(plain, nested=True, head="sint8", embeddings="int8", overrides=overrides)
    assert_generates_like(optimized(plain), plain, 4, **prompts(plain, rows))


def test_each_layer_has_its_own_activation_order(device):
    format = kbit.Format("uint4-fp16-actorder", 32)
    plain = decoder("qwen2", format, device, torch.half if device.type == "cuda" else None)
    for layer in plain.modules():
        if isinstance(layer, kbit.nn.QuantLinear):
            layer.columns.copy_(torch.randperm(layer.in_features))
    assert_generates_like(optimized(plain), plain)


def test_gemma_3_with_its_vision_tower(device):
    plain = tiny_architecture("gemma3")[0].to(device)
    assert_generates_like(optimized(plain), plain)


def _with_extra_term(layer):
    class Extra(type(layer)):
        def forward(self, hidden_states, **options):
            return super().forward(hidden_states, **options) + 0.01 * hidden_states.roll(1, -1)

    layer.__class__ = Extra


ALTERATIONS = {
    "is no RMSNorm": lambda layer: setattr(layer, "input_layernorm", nn.LayerNorm(128, bias=False)),
    "activation is ReLU": lambda layer: setattr(layer.mlp, "act_fn", nn.ReLU()),
    "also has gain": lambda layer: setattr(layer.mlp, "gain", nn.Parameter(torch.zeros(1))),
    "also has steer": lambda layer: setattr(layer, "steer", torch.zeros(128)),
    "has been replaced": lambda layer: setattr(layer.mlp, "forward", torch.tanh),
    "computes something else": _with_extra_term,
}


@pytest.mark.parametrize("reason", ALTERATIONS)
@pytest.mark.parametrize("when", ["before", "after"])
def test_an_altered_block_is_left_and_is_right(reason, when):
    plain = decoder()
    fast = optimized(plain) if when == "after" else copy.deepcopy(plain)
    for model in plain, fast:
        ALTERATIONS[reason](model.model.layers[1])
    if when == "before":
        report = kbit.optimize(fast)
        assert report.fused == ("model.layers.0",)
        assert reason in report.left["model.layers.1"]
        assert reason in str(report)
    assert_generates_like(fast, plain, is_fast=False)


def _with_own_attention(model, patch):
    def doubled(module, query, *arguments, **options):
        return sdpa_attention_forward(module, 2 * query, *arguments, **options)

    transformers.AttentionInterface.register("doubled", doubled)
    model.set_attn_implementation("doubled")


def _with_dropout(model, patch):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.5), model
    )


PATCHES = {
    "attention": _with_own_attention,
    "last norm": lambda model, _: setattr(model.model.norm, "forward", torch.tanh),
    "activation": lambda model, _: setattr(model.model.layers[0].mlp.act_fn, "forward", torch.relu),
    "class": lambda _, patch: patch.setattr(modeling_llama.LlamaMLP, "forward", lambda _, x: x),
    "function": lambda _, p: p.setattr(modeling_llama, "apply_rotary_pos_emb", lambda *a: a[:2]),
    "pruning": lambda model, _: model.model.layers.pop(1),
    "dropout": _with_dropout,
}


@pytest.mark.parametrize("patch", PATCHES)
def test_a_later_patch_takes_effect(patch, monkeypatch):
    fast = optimized(plain := decoder())
    for model in plain, fast:
        PATCHES[patch](model, monkeypatch)
    assert_close(logits(fast), logits(plain), TOLERANCE[plain.dtype])
    # Without a rotary embedding, a block is still one that can be fused.
    assert_generates_like(fast, plain, is_fast=patch == "function")


def test_the_layers_named_as_in_bitsandbytes():
    plain = decoder("qwen2", None)
    for name, layer in [*plain.model.layers.named_modules()]:
        if isinstance(layer, nn.Linear):
            own = kbit.nn.Linear4bit(*layer.weight.shape[::-1], layer.bias is not None, torch.half)
            own.load_state_dict(layer.state_dict())
            plain.model.layers.set_submodule(name, own.to("cpu"))
    got, want = (generated(model, 2).logits[1] for model in (optimized(plain), plain))
    assert_close(got, want, TOLERANCE[torch.half])


@pytest.mark.parametrize("kind", ["gpt2", "t5", None])
def test_other_models_get_a_reason(kind):
    report = kbit.optimize(tiny_model(kind) if kind else nn.Linear(2, 2))
    assert not report.fused
    assert report.obstacle


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", architectures())
def test_no_architecture_changes(name):
    try:
        plain = tiny_architecture(name)[0]
    except TooOdd as error:
        pytest.skip(str(error))
    report = kbit.optimize(fast := copy.deepcopy(plain))
    if name == "qwen3_omni_moe_thinker":
        pytest.skip("its default configuration cannot take an attention mask")
    if report.obstacle is None:
        assert_generates_like(fast, plain)
    elif report.fused:
        with torch.no_grad():
            got, want = (model(**prompts(model))[0] for model in (fast, plain))
        assert_close(got, want, TOLERANCE[want.dtype])


@pytest.mark.hub
@pytest.mark.thorough
def test_a_real_model_keeps_its_distribution():
    name, start, count = "HuggingFaceTB/SmolLM2-360M-Instruct", 128, 256
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    kbit.quantize(plain, "nf4", method="rtn", head="int8")
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(name)(read_text()).input_ids])

    def follow(so_far, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, ids[:, so_far.shape[1], None], 0)

    def distributions(model):
        output = generated(model, count, input_ids=ids[:, :start], logits_processor=[follow])
        return torch.cat(output.logits).double().log_softmax(-1)

    want, fast = distributions(plain), optimized(plain)
    for in_int8, limit in (False, 1e-5), (True, 1e-2):
        with kbit.int8_activations(in_int8), expecting():
            kl = float(divergence(want, distributions(fast))) / count
        print(f"KL {kl:.2g}")
        assert kl < limit
