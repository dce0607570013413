import copy

import pytest
import torch
from support import assert_close, assert_equal, assert_learns, logits, relative_error, tiny_model

import kbit
from kbit.nn import QuantLinear

peft = pytest.importorskip("peft")


def adapted(kind="llama", format="nf4", device="cpu", size=0.01, **options):
    """A quantized model whose adapters' update is far below a step, and its float original."""
    model = tiny_model(kind).to(device)
    original = copy.deepcopy(model)
    kbit.quantize(model, format)
    targets = ["q_proj", "o_proj"] if kind == "mixtral" else "all-linear"
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(std=size / 10) if "lora_B" in name else None
    return model.eval(), original


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("dora", [False, True])
def test_lora_trains_on_quant_linear_and_merges_exactly(tmp_path, device, kind, dora):
    model = adapted(kind, device=device, size=0, use_dora=dora)[0].train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_learns(model, kbit.optim.AdamW8bit(model.parameters(), 1e-2))
    want = logits(model.eval())
    merged, report = kbit.merge_lora(model)
    assert report.survived == pytest.approx(1, abs=1e-4)
    merged.save_pretrained(tmp_path)
    assert_close(logits(type(merged).from_pretrained(tmp_path)), want, 1e-4)


@pytest.mark.parametrize("format", ["nf4", "fp4", "int8", "affine4", "ternary"])
def test_stochastic_requantizing_keeps_a_small_update(device, format):
    model = adapted(format=format, device=device, size=0.03)[0]
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    before, update = layer.base_layer.weight + 0, layer.get_delta_weight("default")
    merged, report = kbit.merge_lora(model, requantize=True)
    layer = merged.model.layers[0].mlp.up_proj
    assert (type(layer), layer.format.name) == (QuantLinear, format)
    survived = ((layer.weight - before) * update).sum() / update.square().sum()
    assert report.layers["model.layers.0.mlp.up_proj"] == pytest.approx(survived.item(), abs=1e-3)
    # The outermost levels cannot move outward, and two of ternary's three are such.
    assert report.survived == pytest.approx(0.72 if format == "ternary" else 0.97, abs=0.1)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_requantizing_afresh_from_the_original(tmp_path, kind):
    model, original = adapted(kind, size=0.03)
    original.save_pretrained(tmp_path)
    exact = kbit.merge_lora(copy.deepcopy(model), original=original)[0]
    merged, report = kbit.merge_lora(model, requantize=True, original=tmp_path)
    assert report.survived == pytest.approx(1, abs=0.1)
    assert "of the update survived" in str(report)
    kbit.quantize(exact, "nf4")
    assert_equal(logits(merged), logits(exact))


def test_pefts_own_merge_is_refused_and_unloading_works():
    model = adapted()[0]
    want = logits(model)
    with pytest.raises(RuntimeError, match="merge_lora"):
        model.merge_and_unload()
    assert_equal(logits(model), want)
    assert relative_error(logits(model.unload()), want) > 1e-4


def test_refusals_change_nothing():
    model, original = adapted()
    want = logits(model)
    with pytest.raises(TypeError, match="PeftModel"):
        kbit.merge_lora(original)
    with pytest.raises(ValueError, match="in the original model"):
        kbit.merge_lora(model, original=tiny_model(intermediate_size=32))
    assert_equal(logits(model), want)
    model.base_model.model.model.layers[1].mlp.up_proj.lora_A.default.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        kbit.merge_lora(model)


def as_if_trained(model):
    for name, parameter in model.named_parameters():
        parameter.data.normal_(std=0.05) if "lora_" in name else None
    return model.eval()


@pytest.mark.parametrize("head", [None, "int8"])
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_merging_into_one_side_of_a_tie_unties_it(tmp_path, head, target):
    kbit.quantize(model := tiny_model(), head=head)
    model = as_if_trained(peft.get_peft_model(model, peft.LoraConfig(target_modules=[target])))
    want = logits(model)
    kbit.merge_lora(model)[0].save_pretrained(tmp_path)
    assert_close(logits(kbit.load(tmp_path)), want, 1e-5)


@pytest.mark.parametrize("inject", [lambda c, m: m.add_adapter(c), peft.inject_adapter_in_model])
def test_merging_without_a_wrapper(tmp_path, inject):
    kbit.quantize(model := tiny_model())
    inject(peft.LoraConfig(target_modules=["q_proj"]), model)
    want = logits(as_if_trained(model))
    kbit.merge_lora(model)[0].save_pretrained(tmp_path)
    assert_close(logits(kbit.load(tmp_path)), want, 1e-5)


def test_merging_into_a_convolution():
    model, x = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3)), torch.randn(1, 8, 5, 5)
    kbit.quantize(model, convolutions="int8")
    model = as_if_trained(peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"])))
    want = model(x)
    assert_close(kbit.merge_lora(model)[0](x), want, 1e-5)


def test_a_layer_that_would_round_the_sum_is_refused():
    kbit.qat.prepare(model := tiny_model(), "int4")
    model = as_if_trained(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])))
    want = logits(model)
    with pytest.raises(TypeError, match="freeze a QAT model first"):
        kbit.merge_lora(model)
    assert_equal(logits(model), want)
