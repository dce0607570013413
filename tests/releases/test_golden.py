"""Files that a released version wrote must open, and mean the same, in every later one."""

import pytest
import torch
from golden_support import (
    FORMATS,
    GATHERED,
    MODELS,
    OPTIMIZERS,
    SETS,
    expected_in,
    layer_name,
    layers,
    model_output,
    output,
)
from optim_support import build, moved
from safetensors.torch import load_file
from support import assert_close, assert_equal

import kbit

in_each_set = pytest.mark.parametrize("folder", SETS, ids=lambda folder: folder.name)


def entries(table):
    return [(folder, name) for folder in SETS for name in expected_in(folder)[table]]


def for_each(table):
    cases = [pytest.param(*entry, id=f"{entry[0].name}-{entry[1]}") for entry in entries(table)]
    return pytest.mark.parametrize(("folder", "name"), cases)


@pytest.fixture
def expected(folder, device):
    return expected_in(folder, device)


@pytest.mark.parametrize(
    ("table", "names"),
    [("weights", [*map(layer_name, FORMATS)]), ("logits", MODELS), ("steps", OPTIMIZERS)],
)
def test_each_kind_has_a_golden_file(table, names):
    assert {*names} == {name for _, name in entries(table)}


@in_each_set
def test_layers(folder, expected, device):
    model = kbit.load(folder / "layers.safetensors", layers(expected["outputs"]), device=device)
    for name, weight in expected["weights"].items():
        assert_equal(model[name].quantized_weight.dequantize(), weight)
    with torch.backends.cudnn.flags(allow_tf32=False):
        found = {name: output(layer, expected["x"]) for name, layer in model.items()}
    torch.testing.assert_close(found, expected["outputs"])
    if "Linear8bitLt" in model:
        assert model["Linear8bitLt"].state.threshold == 3


@in_each_set
def test_state_that_was_gathered_from_shards(folder, expected, device):
    (name,) = expected["outputs"].keys() & GATHERED
    layer = kbit.nn.QuantLinear.from_linear(layers([name])[name].to(device))
    layer.load_state_dict(load_file(folder / "gathered.safetensors"))
    assert_close(output(layer, expected["x"]), expected["outputs"][name])


@for_each("logits")
def test_models(folder, expected, device, name):
    if name == "kbit-convolutions":
        pytest.importorskip("diffusers")
    model = kbit.load(folder / name, device=device, dtype=torch.float32)
    with torch.backends.cudnn.flags(allow_tf32=False):
        found = model_output(model)
    torch.testing.assert_close(found, expected["logits"][name], rtol=0, atol=1e-3)


@for_each("steps")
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
