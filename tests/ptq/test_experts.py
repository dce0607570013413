"""Calibration of a mixture of experts."""

import copy

import pytest
import torch
from expert_support import (
    MIXTURES,
    dequantized,
    mixture,
    skip_if_unlike_the_others,
    stack_names,
    token_ids,
)
from support import assert_close, logits, relative_error

import kbit
from kbit.methods.gptq import Gptq


def structured(name, **settings):
    """Its tokens span few directions, as real ones do. That is what calibration gains from."""
    model = mixture(name, **settings)
    embedding = model.get_input_embeddings().weight.data
    embedding.copy_(torch.randn(len(embedding), 8) @ torch.randn(8, embedding.shape[1]))
    return model


def errors_by_method(model, format, data):
    """With only the stacks quantized."""
    linear = [n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
    errors = {}
    for method in "search", "gptq":
        calibration = data if method == "gptq" else None
        twin = copy.deepcopy(model)
        report = kbit.quantize(twin, format, method=method, calibration=calibration, skip=linear)
        assert [layer.method for layer in report.quantized] == [method] * 4
        first = [each(token_ids(model), output_hidden_states=True) for each in (twin, model)]
        errors[method] = relative_error(*(each.hidden_states[1].detach() for each in first))
    return errors, report, twin


@pytest.mark.parametrize("name", MIXTURES)
def test_gptq_beats_search_and_counts_the_tokens(name):
    skip_if_unlike_the_others(name)
    model = structured(name)
    errors, report, packed = errors_by_method(model, "int3", [token_ids(model, 8, 40)])
    assert errors["gptq"] < 0.9 * errors["search"]
    pairs = 8 * 40 * model.config.num_experts_per_tok
    assert {sum(layer.tokens) for layer in report.quantized} == {pairs}
    assert "experts saw" in str(report)
    assert_close(logits(packed), logits(dequantized(packed)), 1e-4)


@pytest.mark.parametrize(
    "format",
    [kbit.Format("nf3", nested=True), "affine3", "mxfp4", kbit.Format("int3", 1000)],
    ids=str,
)
def test_any_format_is_kept(format):
    model = structured("mixtral")
    errors, report, _ = errors_by_method(model, format, [token_ids(model, 8, 40)])
    assert errors["gptq"] < 0.9 * errors["search"]
    assert {layer.format for layer in report.quantized} == {
        kbit.quantize_tensor(torch.ones(8), format).format
    }


def test_an_expert_that_is_never_chosen_learns_from_the_others():
    model = structured("gpt_oss")
    bias = model.model.layers[0].mlp.router.bias.data
    bias[3], errors = -100, []
    for options in {}, {"method": "gptq", "calibration": [token_ids(model, 8, 40)]}:
        report = kbit.quantize(packed := copy.deepcopy(model), "int3", skip="self_attn", **options)
        x = model.model.layers[0].post_attention_layernorm(model.model.embed_tokens.weight)
        given = x, torch.full((len(x), 1), 3), torch.ones(len(x), 1)
        errors.append(
            relative_error(*(m.model.layers[0].mlp.experts(*given) for m in (packed, model)))
        )
    assert report.quantized[0].tokens[3] == 0
    assert "lean on a sample" in str(report)
    assert errors[1] < 0.9 * errors[0]


def test_padding_is_not_counted():
    model = mixture()
    ids = token_ids(model, 4, 20)
    batch = {"input_ids": ids, "attention_mask": (torch.arange(20) < 15).expand(4, 20).long()}
    report = kbit.quantize(model, method="gptq", calibration=[batch])
    assert {sum(layer.tokens) for layer in report.quantized if layer.tokens} == {4 * 15 * 2}


def test_one_hessian_at_a_time(monkeypatch):
    alive, most, start = set(), [], Gptq.__init__

    def counting(self, *arguments):
        start(self, *arguments)
        alive.add(id(self))
        most.append(len(alive))

    monkeypatch.setattr(Gptq, "__init__", counting)
    monkeypatch.setattr(Gptq, "__del__", lambda self: alive.discard(id(self)), raising=False)
    model = mixture(num_local_experts=16)
    kbit.quantize(model, method="gptq", calibration=[token_ids(model)])
    assert len(most) > 2 * 2 * 16
    assert max(most) <= 2


def test_the_second_stack_alone():
    model = mixture("gpt_oss")
    options = {"overrides": {"gate_up_proj": None}, "calibration": [token_ids(model)]}
    report = kbit.quantize(model, method="gptq", **options)
    assert {layer.method for layer in report.quantized} == {"gptq"}
    assert len(stack_names(model)) == 2


@pytest.mark.parametrize("name", ["qwen3_moe", "llama4_text"])
def test_bits_gives_experts_and_attention_formats_of_their_own(name):
    model = mixture(name, hidden_size=256, head_dim=64, num_experts=16, num_local_experts=16)
    report = kbit.quantize(model, bits=3.6, method="gptq", calibration=[token_ids(model, 4, 32)])
    assert report.bits_per_weight <= 3.6
    assert {layer.method for layer in report.quantized} == {"gptq"}
    stacks = {layer.format for layer in report.quantized if layer.tokens}
    assert {layer.format for layer in report.quantized if "attn" in layer.name} - stacks
