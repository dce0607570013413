import copy
import threading
import weakref

import pytest
import torch
from support import assert_close, assert_equal, logits, relative_error, tiny_model
from torch import nn

import kbit
from kbit.methods import CALIBRATED
from kbit.methods.gptq import Gptq


def text(count=6):
    return list(torch.randint(30, (count, 4, 24)))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert", "t5", "mixtral"])
def test_gptq_brings_a_model_closer(device, kind):
    original, data = tiny_model(kind).to(device), text()
    if kind == "t5":
        data = [{"input_ids": ids, "decoder_input_ids": ids} for ids in data]
    errors = []
    for options in {"method": "rtn"}, {"method": "gptq", "calibration": iter(data)}:
        model = copy.deepcopy(original).train()
        report = kbit.quantize(model, "nf3", **options)
        assert all(module.training for module in model.modules())
        errors.append(relative_error(logits(model.eval()), logits(original)))
    assert errors[1] < 0.85 * errors[0]
    assert {layer.method for layer in report.quantized} == {"gptq"}
    assert "By search" not in str(report)


def test_a_language_model_samples_its_own_text_and_repeats_itself():
    models = [tiny_model().bfloat16()]
    models.append(copy.deepcopy(models[0]))
    state = torch.get_rng_state()
    for model in models:
        assert {layer.method for layer in kbit.quantize(model, method="gptq").quantized} == {"gptq"}
    assert_equal(torch.get_rng_state(), state)
    assert_equal(*map(logits, models))


def test_statistics_are_held_for_one_block_at_a_time(monkeypatch):
    alive, most = weakref.WeakSet(), []

    class Counted(Gptq):
        def __init__(self, *args):
            super().__init__(*args)
            alive.add(self)
            most.append(len(alive))

    monkeypatch.setitem(CALIBRATED, "gptq", Counted)
    kbit.quantize(tiny_model(num_hidden_layers=6), method="gptq", calibration=text(2))
    assert len(most) == 6 * 4
    assert max(most) <= 5


class Branching(nn.Module):
    """Its list is no chain, one layer runs twice, and one never does."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        return self.parts[1](self.parts[0](x).relu_()) + self.parts[0](x.flip(1))


@pytest.mark.parametrize(
    "make", [Branching, lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(True), nn.Linear(64, 8))]
)
def test_any_module(make):
    model, x = make(), torch.randn(500, 8) @ torch.randn(8, 64)
    want, nearest, before = model(x), copy.deepcopy(model), x.clone()
    kbit.quantize(nearest, method="rtn")
    report = kbit.quantize(model, method="gptq", calibration=[(x, "labels")])
    assert relative_error(model(x), want) < 0.8 * relative_error(nearest(x), want)
    assert [layer.method for layer in report.quantized][2:] == ["search"] * (make is Branching)
    assert_equal(x, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gptq"}, "give calibration data"),
        ({"method": "gptq", "calibration": []}, "no calibration batches"),
        ({"method": "gptq", "calibration": "some text"}, "tokenize"),
        ({"method": "gptq", "calibration": [torch.full((2, 64), torch.nan)]}, "NaN"),
        ({"calibration": [torch.ones(2, 64)]}, "search uses none"),
        ({"bits": 1.5}, "at least"),
        ({"bits": 4, "format": "nf4"}, "chooses the formats"),
        ({"bits": float("nan")}, "positive number"),
    ],
)
def test_refusals_change_nothing(options, message):
    model = Branching()
    with pytest.raises((ValueError, TypeError), match=message):
        kbit.quantize(model, **options)
    assert repr(model) == repr(Branching())


@pytest.mark.parametrize("method", ["search", "gptq"])
def test_bits_go_where_they_matter(device, method):
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.quiet, self.loud = nn.Linear(256, 256), nn.Linear(256, 256)

        def forward(self, x):
            return self.quiet(x) + 100 * self.loud(x)

    model, x = Sum().to(device), torch.randn(64, 256)
    report = kbit.quantize(model, bits=5.5, method=method, calibration=x)
    assert (model.quiet.format.bits, model.loud.format.bits) == (2, 8)
    assert 5 < report.bits_per_weight <= 5.5
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(("kind", "bits"), [("llama", 4.5), ("mixtral", 4), ("gpt2", 6)])
def test_a_mixed_model_is_saved_under_kbits_name(tmp_path, kind, bits):
    model = tiny_model(kind)
    report = kbit.quantize(model, bits=bits, calibration=text(2))
    assert bits - 0.65 < report.bits_per_weight <= bits  # the step of one layer to int8
    kbit.save(model, tmp_path)
    assert '"quant_method": "kbit"' in (tmp_path / "config.json").read_text()
    for loaded in kbit.load(tmp_path), type(model).from_pretrained(tmp_path):
        assert_close(logits(loaded), logits(model))


def test_a_model_that_cannot_be_copied_is_calibrated_with_a_custom_codebook():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model.lock, format = threading.Lock(), kbit.Format("custom", codebook=[-1, -0.3, 0.3, 1])
    report = kbit.quantize(model, format, method="gptq", calibration=torch.randn(99, 64))
    assert {(layer.format, layer.method) for layer in report.quantized} == {(format, "gptq")}


@pytest.mark.parametrize("options", [{"method": "distill"}, {"bits": 4, "method": "gptq"}], ids=str)
def test_streamed_weights_give_the_same_as_resident_ones(monkeypatch, options):
    original, states = tiny_model().bfloat16(), []
    for smallest in 0, 2**30:
        monkeypatch.setattr("kbit.tree.running._STREAMED_FROM", smallest)
        kbit.quantize(model := copy.deepcopy(original), calibration_tokens=256, **options)
        states.append(model.state_dict())
    assert_equal(*states)


def test_a_head_is_calibrated_on_the_last_blocks_output(monkeypatch):
    model, data, seen, add = tiny_model(tie_word_embeddings=False), text(1), [], Gptq.add
    monkeypatch.setattr(Gptq, "add", lambda self, x, *rest: (seen.append(x), add(self, x, *rest)))
    kbit.quantize(model, method="gptq", head="nf4", calibration=data)
    assert_close(seen[-1], model.model(data[0]).last_hidden_state, 1e-4)
