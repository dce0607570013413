"""What a whole model gets for another runtime: GGUF's mixes, W8A8 in FP8, and NVFP4's factors."""

import copy
import math

import pytest
import torch
from expert_support import mixture
from fused_support import assert_generates_like, decoder, expecting, generated, optimized
from support import assert_close, assert_equal, exact_linear, logits, relative_error, tiny_model
from torch import nn

import kbit


def types_of(report):
    return {layer.name.removeprefix("model."): layer.format.name for layer in report.quantized}


@pytest.mark.parametrize("tied", [False, True])
def test_q4_k_m(tied):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 8}
    model = tiny_model(tie_word_embeddings=tied, **sizes)
    types = types_of(kbit.quantize(model, "q4_k_m", method="rtn"))
    finer = [
        f"layers.{i}.{own}" for i in (0, 3, 6, 7) for own in ("self_attn.v_proj", "mlp.down_proj")
    ]
    assert {name for name, own in types.items() if own != "q4_k"} == {
        *finer,
        "embed_tokens" if tied else "lm_head",
    }
    assert {*types.values()} == {"q4_k", "q6_k"}
    assert "embed_tokens" in types


def test_what_is_asked_for_wins_over_a_mix():
    options = {"head": "q8_0", "overrides": {"v_proj": "q4_1"}, "skip": "layers.0"}
    types = types_of(kbit.quantize(tiny_model(), "q5_k_m", **options))
    assert (types["embed_tokens"], types["layers.1.self_attn.v_proj"]) == ("q8_0", "q4_1")
    assert not [name for name in types if "layers.0" in name]


@pytest.mark.parametrize(
    ("asked", "given"),
    [("q2_k", "iq4_nl"), ("q4_k", "q5_0"), ("q5_k", "q5_1"), ("q6_k", "q8_0"), ("q4_1", "q4_1")],
)
def test_rows_are_whole_blocks(asked, given):
    model = nn.Sequential(nn.Linear(256, 96), nn.Linear(96, 40), nn.Linear(40, 8))
    report = kbit.quantize(model, asked)
    assert types_of(report) == {"0": asked, "1": given}
    assert "Skipped 2: GGUF's blocks do not divide its rows" in str(report)


@pytest.mark.parametrize("rows", [1, 40])
def test_w8a8_rounds_each_token(device, rows, tmp_path):
    dense = nn.Sequential(nn.Linear(96, 48)).to(device)
    report = kbit.quantize(model := copy.deepcopy(dense), "fp8", activations="fp8")
    assert "a scale per channel" in str(report)
    x = torch.randn(rows, 96, device=device) * torch.logspace(-6, 6, rows, device=device)[:, None]
    scales = x.abs().amax(1, True) / 448
    rounded, weight = (
        (x / scales).to(torch.float8_e4m3fn).float() * scales,
        model[0].quantized_weight,
    )
    y = model(x.requires_grad_())
    assert weight.scales.shape == (48,)
    assert_close(y, exact_linear(rounded, weight, model[0].bias))
    assert_close(torch.autograd.grad(y.sum(), x)[0], weight.dequantize().sum(0).expand(rows, -1))
    assert_equal(model(0 * x), model[0].bias.expand(rows, -1))
    kbit.save(model, tmp_path)
    assert_equal(kbit.load(tmp_path, dense)(x), y)


@pytest.mark.parametrize("build", [lambda: decoder(format=None), mixture])
def test_w8a8_in_fused_blocks(build):
    """A value near a tie may round the other way, so it is compared with what no rounding gives."""
    kbit.quantize(plain := build(), "fp8", activations="fp8", overrides={"k_proj": "q8_0"})
    kbit.dequantize(unrounded := copy.deepcopy(plain))
    with expecting():
        got = generated(optimized(plain), 2).logits[1]
    want, other = (generated(model, 2).logits[1] for model in (plain, unrounded))
    assert relative_error(got, want) < 0.2 * relative_error(other, want)


@pytest.mark.parametrize(
    "options",
    [{"format": "nf4"}, {"format": None}, {"block_size": 64}, {"activations": "int8"}],
    ids=str,
)
def test_activations_that_do_not_go_with_the_format(options):
    with pytest.raises(ValueError, match="activations"):
        kbit.quantize(tiny_model(), **{"format": "fp8", "activations": "fp8"} | options)


@pytest.mark.parametrize("format", ["q4_k_m", "q3_k_s", "q4_0", "uint4-fp16"])
def test_fused_blocks_take_them(format):
    plain = decoder("qwen2", format, hidden_size=256)
    assert_generates_like(optimized(plain), plain)


@pytest.mark.parametrize("method", ["rtn", "search"])
def test_nvfp4_has_powers_of_two_and_is_as_accurate(method):
    dense = tiny_model()
    report = kbit.quantize(model := copy.deepcopy(dense), "nvfp4", method=method)
    for layer in report.quantized:
        assert math.log2(model.get_submodule(layer.name).quantized_weight.outer_scales[0]) % 1 == 0
        weight = dense.get_submodule(layer.name).weight
        alone = kbit.quantize_tensor(weight, "nvfp4", method=method).dequantize()
        assert layer.error < 1.03 * relative_error(alone, weight)
    assert_close(logits(model), logits(dense), 0.3)
