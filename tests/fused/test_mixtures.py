"""`kbit.optimize` on mixtures of experts."""

import copy

import pytest
import torch
from expert_support import mixture, skip_if_unlike_the_others, twins
from fused_support import assert_generates_like, optimized, prompts

import kbit

FUSED = ["mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe", "olmoe", "granitemoe", "gpt_oss"]


@pytest.mark.parametrize("name", FUSED)
def test_logits_through_a_prompt_and_40_tokens(name, device):
    skip_if_unlike_the_others(name)
    model, twin = twins(name, device=device)
    assert_generates_like(optimized(model), twin, 40)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("name", ["qwen2_moe", "gpt_oss"])
def test_16_bit_floats(name, rows, dtype, device):
    """With all experts chosen, since rounding may swap two that are nearly tied."""
    plain = mixture(name, dtype, num_experts_per_tok=6).to(device)
    kbit.quantize(plain, method="rtn")
    assert_generates_like(optimized(plain), plain, 4, **prompts(plain, rows))


@pytest.mark.parametrize("format", ["int8", "affine3", "mxfp4", kbit.Format("int4", 1000)], ids=str)
def test_formats(format, device):
    model, twin = twins("qwen3_moe", format, device)
    assert_generates_like(optimized(model), twin)


@pytest.mark.parametrize("name", ["qwen2_moe", "gpt_oss"])
def test_float_experts(name):
    assert_generates_like(optimized(plain := mixture(name)), plain)


def test_dense_and_routed_blocks_in_one_model():
    kbit.quantize(plain := mixture("glm4_moe", first_k_dense_replace=1), method="rtn")
    assert_generates_like(optimized(plain), plain)


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
@pytest.mark.parametrize(("name", "router"), [("qwen3_moe", "gate"), ("gpt_oss", "router")])
def test_adapters_on_experts_and_routers(name, router, device):
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj", f"mlp.{router}.weight"]
    config = peft.LoraConfig(target_parameters=targets, target_modules=["q_proj"])
    plain = peft.get_peft_model(twins(name, device=device)[0], config).eval()
    for key, parameter in plain.named_parameters():
        parameter.data.normal_(std=0.05) if "lora_" in key else None
    assert_generates_like(fast := optimized(plain), plain)
    with fast.disable_adapter(), plain.disable_adapter():
        assert_generates_like(fast, plain)


def _with_squared_weights(mlp):
    class Squared(type(mlp.gate)):
        def forward(self, x):
            logits, weights, ids = super().forward(x)
            return logits, weights.square(), ids

    mlp.gate.__class__ = Squared


def _with_far_clamp(mlp):
    class Clamped(type(mlp.experts)):
        def _apply_gate(self, x):
            return super()._apply_gate(x.clamp_max(100))

    mlp.experts.__class__ = Clamped


ALTERATIONS = {
    "its router is of another kind": _with_squared_weights,
    "its experts have another activation": _with_far_clamp,
    "it also has gain": lambda mlp: mlp.experts.register_buffer("gain", torch.zeros(1)),
}


@pytest.mark.parametrize("reason", ALTERATIONS)
def test_an_altered_mixture_is_left_and_is_right(reason):
    fast = optimized(plain := twins()[0])
    for model in plain, fast:
        ALTERATIONS[reason](model.model.layers[1].mlp)
    assert_generates_like(fast, plain, is_fast=False)
    assert kbit.optimize(fast).left == {"model.layers.1": reason}


def test_a_change_of_the_routing_takes_effect():
    fast = optimized(plain := twins("qwen3_moe")[0])
    for layer in *plain.model.layers, *fast.model.layers:
        layer.mlp.gate.top_k, layer.mlp.gate.norm_topk_prob = 3, False
    assert_generates_like(fast, plain)


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_moe_text", "llama4_text"])
def test_other_kinds_of_attention_take_the_ordinary_loop(name):
    report = kbit.optimize(fast := copy.deepcopy(plain := twins(name)[0]))
    assert report.obstacle
    assert_generates_like(fast, plain, is_fast=False)
