"""Files that a released version wrote must open, and mean the same, in every later one."""

from pathlib import Path

import pytest
import torch
from golden_support import MODELS, OPTIMIZERS, layers, output
from optim_support import build, moved
from safetensors.torch import load_file
from support import LAYER_FORMATS, assert_close, assert_equal, logits

import kbit

SETS = sorted((Path(__file__).parents[1] / "golden").iterdir())


@pytest.fixture(params=SETS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture
def expected(folder, device):
    return torch.load(folder / "expected.pt", device, weights_only=True)


def test_every_format_has_a_golden_file():
    saved = [torch.load(folder / "expected.pt", weights_only=True)["weights"] for folder in SETS]
    assert {f"linear {format}" for format in LAYER_FORMATS} <= set().union(*saved)


def test_layers(folder, expected, device):
    model = kbit.load(folder / "layers.safetensors", layers(expected["outputs"]), device=device)
    for name, weight in expected["weights"].items():
        assert_equal(model[name].quantized_weight.dequantize(), weight)
    with torch.backends.cudnn.flags(allow_tf32=False):
        found = {name: output(layer, expected["x"]) for name, layer in model.items()}
    torch.testing.assert_close(found, expected["outputs"])
    assert model["Linear8bitLt"].state.threshold == 3


def test_state_that_was_gathered_from_shards(folder, expected, device):
    layer = kbit.nn.QuantLinear(64, 4, device=device)
    layer.load_state_dict(load_file(folder / "gathered.safetensors"))
    assert_close(layer(expected["x"]), expected["outputs"]["frozen ternary"])


@pytest.mark.parametrize("name", MODELS)
def test_models(folder, expected, device, name):
    torch.testing.assert_close(
        logits(kbit.load(folder / name, device=device)), expected["logits"][name], rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(folder, expected, name):
    before, grads, after = expected["steps"][name]
    params = [torch.nn.Parameter(values.clone()) for values in before]
    saved = torch.load(folder / f"{name}.pt", weights_only=True)
    optimizer = build(name, params, lr=1.0, min_8bit_size=64)
    optimizer.load_state_dict(saved)
    assert_equal(optimizer.state_dict()["state"], saved["state"])
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    optimizer.step()
    # A step is a small difference of float32 weights, and Muon's comes from bfloat16 matmuls.
    assert_close(moved(params, before), moved(after, before), 0.05 if "Muon" in name else 1e-3)
