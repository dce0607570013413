"""Whole jobs on Apple's GPU, or without one on a simulation of its limits."""

import copy

import pytest
import torch
from apple_support import MPS, CpuGenerator, SimulatedMps
from support import LAYER_FORMATS, assert_close, assert_equal, logits, tiny_model

import kbit
from kbit import functional as F
from kbit.cli import trials
from kbit.formats import e4m3
from kbit.ops import modes
from kbit.ptq import evaluation


@pytest.fixture(autouse=True)
def _mps(monkeypatch):
    if torch.backends.mps.is_available():
        yield
        return
    if not hasattr(torch.overrides, "redispatch_function"):
        pytest.skip("the simulation needs a newer PyTorch")
    monkeypatch.setattr(modes, "has_function_mode", lambda: False)
    monkeypatch.setattr(torch, "Generator", CpuGenerator)
    with SimulatedMps():
        yield


def test_the_limits_hold():
    x = torch.ones(4, 64).to(MPS)
    assert str(kbit.which_backend(x, kbit.quantize_tensor(x))) == "reference + dense matmul"
    for refused in x.double, x.numpy, lambda: x.to(torch.float8_e4m3fn), lambda: x + torch.ones(64):
        with pytest.raises((TypeError, RuntimeError)):
            refused()


def test_e4m3_by_arithmetic_is_that_of_pytorch():
    halves = torch.arange(0x5F01, dtype=torch.int16).view(torch.float16).float()  # 0 to 448
    sizes = torch.cat([halves, halves.nextafter(halves + 1), halves.nextafter(halves * 0)])
    codes = sizes.to(torch.float8_e4m3fn)
    assert_equal(e4m3.codes_of(sizes.to(MPS)).cpu(), codes.view(torch.uint8))
    assert_equal(e4m3.nearest(-sizes.to(MPS)).cpu(), -codes.float())


@pytest.mark.parametrize("method", ["rtn", "search"])
@pytest.mark.parametrize("format", [*LAYER_FORMATS, "q4_k", "q6_k", "fp8_tiles"], ids=str)
def test_formats(format, method):
    values = torch.randn(4, 256)
    got, want = (
        kbit.quantize_tensor(each, format, method=method) for each in (values.to(MPS), values)
    )
    assert got.device == MPS
    errors = [(each.dequantize().cpu() - values).norm() for each in (got, want)]
    assert_close(*errors, 1e-3)


@pytest.mark.parametrize("name", trials.TRIALS)
def test_each_kind_of_kernel(name):
    assert trials.fault_of(name, MPS, torch.float16) is None


def test_functions_of_bitsandbytes():
    values, rand = torch.randn(5000), torch.rand(1024)
    assert_equal(F.estimate_quantiles(values.to(MPS)).cpu(), F.estimate_quantiles(values))
    codes = F.quantize_blockwise(values.to(MPS), rand=rand.to(MPS))[0]
    assert_equal(codes.cpu(), F.quantize_blockwise(values, rand=rand)[0])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"format": "nf4", "nested": True, "method": "gptq"}),
        ("llama", {"format": "q4_0", "method": "distill"}),
        ("llama", {"bits": 4.5, "head": "int8"}),
        ("gpt2", {"format": "int8"}),
        ("mixtral", {"format": "int4", "method": "gptq"}),
    ],
)
def test_a_model_is_quantized_judged_saved_and_run(tmp_path, kind, options):
    original = tiny_model(kind, num_hidden_layers=1)
    model, ids = copy.deepcopy(original).to(MPS), torch.randint(300, (4, 16))
    is_calibrated = options.get("method") or "bits" in options
    kbit.quantize(model, **options, **({"calibration": [*ids.split(1)]} if is_calibrated else {}))
    quality = evaluation.compare(original.to(MPS), model, [*ids], lambda: None)
    assert 0 < quality.kl < 0.01
    kbit.save(model, tmp_path)
    assert_close(logits(model).cpu(), logits(kbit.load(tmp_path)), 1e-4)
    loaded = kbit.load(tmp_path, device=MPS)
    kbit.optimize(loaded)
    assert_close(logits(loaded).cpu(), logits(model).cpu(), 1e-4)


@pytest.mark.parametrize("format", ["fp8_w8a8", "nvfp4"])
def test_files_with_float8_are_written_and_read(tmp_path, format):
    kbit.quantize(model := tiny_model(num_hidden_layers=1).to(MPS), format, method="rtn")
    kbit.save(model, tmp_path, layout="compressed-tensors")
    assert_close(logits(kbit.load(tmp_path, device=MPS)).cpu(), logits(model).cpu(), 1e-4)


def test_adapters_train_and_merge():
    import peft

    def trained(device):
        torch.manual_seed(0)
        kbit.quantize(base := tiny_model(num_hidden_layers=1), "nf4", method="rtn")
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")).to(device)
        kbit.optimize(model)
        optimizer, ids = kbit.optim.AdamW8bit(model.parameters(), min_8bit_size=1), torch.arange(16)
        for _ in range(2):
            model(ids[None].to(device)).logits.square().mean().backward()
            optimizer.step()
        result = logits(model).cpu()
        kbit.merge_lora(model)
        return result

    assert_close(trained(MPS), trained("cpu"), 1e-3)


def test_quantization_aware_training():
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Conv2d(8, 4, 1))
    x = torch.randn(2, 3, 8, 8).to(MPS)
    kbit.qat.prepare(net.to(MPS), weights="int4", activations="int8")
    net(x).sum().backward()
    want = net.eval()(x).cpu()
    kbit.qat.freeze(net)
    assert_close(net(x).cpu(), want, 1e-5)
