"""Heads, embeddings, convolutions, overrides, and layers with arithmetic of their own."""

import copy

import pytest
import torch
import transformers
from route_support import with_decoded_weights
from support import assert_close, assert_equal, logits, through_disk, tiny_model
from torch import nn

import kbit
from kbit.nn import QuantConv2d, QuantEmbedding, QuantLinear


def formats(report):
    return {layer.name: layer.format.name for layer in report.quantized}


@pytest.mark.parametrize("asked", ["head", "embeddings"])
def test_a_tied_head_has_one_copy_of_the_codes(asked, device, tmp_path):
    original = tiny_model()
    kbit.quantize(model := copy.deepcopy(original), "nf4", **{asked: "int8"})
    kbit.save(model, tmp_path)
    want = logits(with_decoded_weights(original, model))
    for each in model.to(device), kbit.load(tmp_path, device=device), through_disk(model, False):
        assert isinstance(each.get_input_embeddings(), QuantEmbedding)
        assert each.lm_head.codes is each.get_input_embeddings().codes
        assert_close(logits(each), want, 1e-4)
    assert (tmp_path / "model.safetensors").stat().st_size < 90_000


def test_an_untied_head_leaves_the_embedding():
    model = tiny_model(tie_word_embeddings=False)
    assert formats(kbit.quantize(model, head="int8"))["lm_head"] == "int8"
    assert type(model.get_input_embeddings()) is nn.Embedding


@pytest.mark.parametrize("kind", ["bert", "llama", "gpt2"])
def test_the_first_parameter_still_tells_the_dtype(kind):
    kbit.quantize(model := tiny_model(kind).bfloat16(), embeddings="int8")
    assert next(model.parameters()).dtype == torch.bfloat16


def test_a_tied_weight_takes_one_format():
    with pytest.raises(ValueError, match="share one weight"):
        kbit.quantize(tiny_model(), head="int8", embeddings="nf4")


def test_later_overrides_win():
    overrides = {"*.down_proj": "int8", "layers.0": None, "layers.0.mlp.up_proj": "int2"}
    found = formats(kbit.quantize(tiny_model(), "nf4", overrides=overrides))
    assert found["model.layers.1.mlp.down_proj"] == "int8"
    assert found["model.layers.1.mlp.up_proj"] == "nf4"
    assert {n: f for n, f in found.items() if ".0." in n} == {"model.layers.0.mlp.up_proj": "int2"}


@pytest.mark.parametrize(
    ("overrides", "error"),
    [({"typo": "int8"}, ValueError), ({"mlp": "nf5"}, ValueError), (["mlp"], TypeError)],
)
def test_a_bad_override_changes_nothing(overrides, error):
    before = logits(model := tiny_model())
    with pytest.raises(error):
        kbit.quantize(model, overrides=overrides)
    assert_equal(logits(model), before)


def test_convolutions_get_a_scale_per_output_channel():
    original = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect", groups=2))
    original[0].weight.data *= 10 ** torch.arange(8.0).view(8, 1, 1, 1)
    kbit.quantize(model := copy.deepcopy(original), convolutions="int8")
    assert isinstance(model[0], QuantConv2d)
    x = torch.randn(1, 4, 6, 6)
    for got, want in zip(model(x)[0], original(x)[0], strict=True):
        assert_close(got, want, 0.01)


def test_a_subclass_keeps_its_arithmetic():
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * self.factor

    class Squashed(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    original = nn.Sequential(Scaled(10, 64), Squashed(64, 64), nn.Linear(64, 64))
    original[0].factor, ids = 8, torch.arange(10)
    report = kbit.quantize(model := copy.deepcopy(original), embeddings="int8")
    assert [layer.name for layer in report.skipped] == ["1"]
    assert_close(model(ids), want := with_decoded_weights(original, model)(ids), 1e-5)
    kbit.dequantize(model)
    assert type(model[0]) is Scaled
    assert_close(model(ids), want, 1e-5)
    assert_close(QuantEmbedding.from_embedding(original[0], "int8")(ids), original[0](ids), 0.01)


def test_falcons_plain_subclass_is_quantized():
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 99}
    model = transformers.FalconModel(transformers.FalconConfig(**sizes))
    assert len(kbit.quantize(model).quantized) == 4
    assert isinstance(through_disk(model, False).h[0].mlp.dense_h_to_4h, QuantLinear)


def test_any_model_may_keep_layers_in_float32():
    model = nn.ModuleDict({"time": nn.Linear(64, 64), "body": nn.Linear(64, 64)})
    model._keep_in_fp32_modules = ["time"]
    assert [*formats(kbit.quantize(model))] == ["body"]


@pytest.mark.parametrize(
    "options",
    [
        {"head": "int8", "overrides": {"mlp": "nf3", "layers.0.mlp": None}},
        {"format": "q4_k_m"},
        {"format": "fp8", "activations": "fp8"},
    ],
)
def test_the_config_quantizes_as_the_function_does(tmp_path, options):
    (model := tiny_model()).save_pretrained(tmp_path)
    kbit.quantize(model, **options)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=kbit.KbitConfig(**options))
    assert_equal(loaded.state_dict(), model.state_dict())


def test_padding_has_no_effect_on_calibration():
    original, ids = tiny_model(), torch.randint(3, 128, (16, 48))
    mask, states = (torch.arange(48) < torch.randint(12, 36, (16, 1))).long(), []
    for filler in 5, 77:
        batch = {"input_ids": ids.masked_fill(mask == 0, filler), "attention_mask": mask}
        kbit.quantize(model := copy.deepcopy(original), method="gptq", calibration=[batch])
        states.append(model.state_dict())
    assert_equal(*states)


def test_calibration_data_are_cast_for_a_half_model():
    original, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).half(), torch.randn(256, 64)
    models = [copy.deepcopy(original) for _ in range(2)]
    for model, data in zip(models, (x, x.half()), strict=True):
        kbit.quantize(model, method="gptq", calibration=[data])
    assert_equal(*(model.state_dict() for model in models))
