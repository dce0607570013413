"""`method="distill"`, and the parts that it adds to GPTQ."""

import copy
import sys

import pytest
import torch
from support import assert_close, assert_equal, relative_error, run_python, tiny_model
from torch import nn

import kbit
from kbit import Format
from kbit.layouts import read_tensor, write_tensor
from kbit.methods.curvature import in_groups
from kbit.methods.gains import gain_run, refitted, with_gains
from kbit.methods.gptq import Gptq
from kbit.ptq import distillation, evaluation
from kbit.ptq.data import hold_out
from kbit.ptq.losses import Output
from kbit.ptq.sensitivity import group_sizes

FORMATS = [
    *map(
        Format,
        [
            "nf4",
            "q4_0",
            "q4_1",
            "q2_k",
            "q6_k",
            "iq4_xs",
            "uint4-bf16",
            "affine3",
            "int8",
            "binary",
        ],
    )
]
FORMATS += [Format("nf3", nested=True), Format("int4", 100), Format("mxfp4"), Format("fp8_tiles")]


def text(count=8):
    return list(torch.randint(30, (count, 4, 24)))


def correlated(rows, width):
    return torch.randn(rows, 24) @ torch.randn(24, width) + torch.randn(rows, width)


@torch.no_grad()
def divergence(original, model, ids):
    return evaluation.divergence(*(m(ids).logits.log_softmax(-1) for m in (original, model)))


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_rows_make_up_for_each_other(device, format):
    x, after = correlated(600, 256).to(device), correlated(600, 40).to(device)
    weight, groups, errors = torch.randn(40, 256, device=device), in_groups(after.T, 32), []
    for outputs in None, groups @ groups.mT:
        (observer := Gptq(256, device)).add(x)
        (found,) = observer.quantize([weight], [format], [outputs])
        stored = read_tensor(write_tensor(found, "weight"), "weight").dequantize()
        errors.append((x @ (stored - weight).T @ after.T).norm())
    assert errors[1] < errors[0]


@pytest.mark.parametrize("format", FORMATS[:-2], ids=str)
def test_gains_multiply_the_values_and_can_be_found_again(format):
    tensor = kbit.quantize_tensor(torch.randn(8, 256), format)
    values, run = tensor.dequantize(), gain_run(tensor)
    gains = 1 - torch.rand(-(-values.numel() // run)) / 5
    want = values * gains.repeat_interleave(run)[: values.numel()].view(8, 256)
    assert_equal(with_gains(tensor, torch.ones_like(gains)).dequantize(), values)
    assert relative_error(with_gains(tensor, gains).dequantize(), want) < 0.02
    found = refitted(tensor, want, torch.clone, torch.ones(()))
    assert relative_error(found.dequantize(), want) < 0.02


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_distill_comes_closer_than_gptq(device, kind):
    torch.manual_seed(0)
    original, data, errors = tiny_model(kind, vocab_size=128).to(device), text(16), []
    unseen = torch.cat(text()).to(device)
    for method in "gptq", "distill":
        report = kbit.quantize(
            model := copy.deepcopy(original), "int2", method=method, calibration=data
        )
        errors.append(divergence(original, model, unseen))
    assert errors[1] < errors[0]
    assert {layer.method for layer in report.quantized} == {"distill"}
    assert report.held_out[1] < report.held_out[0]
    assert "held-out loss" in str(report)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_reported_loss_is_that_of_the_saved_model(tmp_path):
    original, data = tiny_model(vocab_size=128), text(16)  # few enough for the exact KL
    report = kbit.quantize(
        model := copy.deepcopy(original), "q4_0", method="distill", calibration=data
    )
    kbit.save(model, tmp_path)
    found = divergence(original, kbit.load(tmp_path), data[-1]) / data[-1].numel()
    assert found.item() == pytest.approx(report.held_out[1], rel=0.01)


def test_training_that_does_harm_is_dropped(monkeypatch):
    original, data, states = tiny_model(), text(4), []
    for rate in 0, 1:
        monkeypatch.setattr("kbit.ptq.tuning._RATE", rate)
        report = kbit.quantize(model := copy.deepcopy(original), method="distill", calibration=data)
        assert report.held_out[0] == report.held_out[1]
        states.append(model.state_dict())
    assert_equal(*states)


@pytest.mark.parametrize("part", ["measure", "tune_scales"])
def test_a_model_that_does_not_fit_goes_by_blocks(monkeypatch, part):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(distillation, part, fail)
    with pytest.warns(UserWarning, match="by blocks"):
        report = kbit.quantize(tiny_model(), method="distill", calibration=text(2))
    assert report.held_out is None
    assert {layer.method for layer in report.quantized} == {"distill"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_module_goes_by_its_squared_error(dtype):
    model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(True), nn.Linear(512, 8)).to(dtype)
    x, nearest = correlated(1200, 512).to(dtype), copy.deepcopy(model)
    want = model(x[1000:])
    kbit.quantize(nearest, "nf3")
    assert kbit.quantize(model, "nf3", method="distill", calibration=x[:1000]).held_out
    assert relative_error(model(x[1000:]), want) < 0.8 * relative_error(nearest(x[1000:]), want)


@pytest.mark.parametrize("kind", ["bert", pytest.param("t5", marks=pytest.mark.thorough)])
def test_padding_has_no_effect(kind):
    original, ids, states = tiny_model(kind), torch.randint(3, 128, (8, 24)), []
    mask = (torch.arange(24) < torch.randint(8, 20, (8, 1))).long()
    for filler in 5, 77:
        batch = {"input_ids": ids.masked_fill(mask == 0, filler), "attention_mask": mask}
        batch |= {"decoder_input_ids": ids} if kind == "t5" else {}
        kbit.quantize(model := copy.deepcopy(original), method="distill", calibration=[batch])
        states.append(model.state_dict())
    assert_equal(*states)


def test_groups_of_outputs_are_as_large_as_memory_allows():
    assert group_sizes({"a": 192, "b": 1536, "c": 2561}) == {"a": 192, "b": 1536, "c": 1281}
    for depth, size in (4, 2048), (32, 512), (200, 256):  # blocks of Llama-3-8B
        heights = [4096, 1024, 1024, 4096, 14336, 14336, 4096] * depth
        assert max(group_sizes(dict(enumerate(heights))).values()) == size


def test_some_data_are_held_out():
    used, apart = hold_out([{"x": torch.arange(32)}])
    assert torch.cat([batch["x"] for batch in used + apart]).tolist() == [*range(32)]
    assert (len(used), len(apart)) == (15, 1)
    assert [*map(len, hold_out([torch.ones(1, 9)]))] == [1, 0]


def test_the_loss_over_the_likeliest_classes_is_nearly_the_kl():
    p = 4 * torch.randn(64, 1000)
    p[:, 0] = -torch.inf
    q = p + 0.3 * torch.randn(64, 1000)
    exact = evaluation.divergence(p.log_softmax(1), q.log_softmax(1)) / 64
    found = Output(q, True).distance(Output(p, True).as_target())
    assert found <= exact
    assert_close(found, exact, 0.02)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_does_not_grow_with_the_number_of_batches():
    code = """
import re, torch, transformers
from pathlib import Path
from kbit.ptq import sensitivity
from kbit.ptq.job import Job
sizes = dict(hidden_size=64, intermediate_size=256, num_hidden_layers=16, num_attention_heads=2)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, **sizes))
names = [name for name, _ in model.named_modules() if name.endswith("proj")]
def track(batches, _):
    for batch in batches:
        yield batch
        print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
sensitivity.measure(model, names, [*torch.randint(512, (20, 4, 192))], [], Job(track=track))
"""
    peaks = [int(kilobytes) * 1024 for kilobytes in run_python("-c", code).split()]
    assert peaks[-1] - peaks[3] < 120e6  # about one batch's activations
