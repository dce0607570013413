"""Objects that a released version pickled must open, and behave the same, in every later one."""

import functools
from pathlib import Path

import pytest
import torch
from golden_support import output
from optim_support import NAMES, drive, moved, params_of
from pickle_support import call, call_primitive
from support import assert_close, assert_equal, run_python, through_disk
from torch import nn

import kbit
from kbit.fused.hooks import is_fused
from kbit.optim import optimizer as bases

SETS = sorted((Path(__file__).parents[1] / "golden").glob("*/pickles"))


def in_sets(sets):
    return pytest.mark.parametrize("folder", sets, ids=lambda folder: folder.parent.name)


def load(file):
    return torch.load(file, weights_only=False)


@in_sets(SETS)
def test_layers(folder, device):
    layers, primitives, x, outputs = load(folder / "layers.pt")
    held = {type(layer) for layer in layers.values()}
    assert {getattr(kbit.nn, name) for name in kbit.nn.__all__ if "Params" not in name} <= held
    for name, layer in layers.items():
        for each in layer.eval(), through_disk(layer, weights_only=False):
            each.load_state_dict(layer.state_dict())
            torch.testing.assert_close(call(each, x), outputs[name], msg=name)
        assert call(layer.to(device), x.to(device)).device.type == device.type
    for name, module in primitives.items():
        assert_equal(call_primitive(module, x), outputs[name])
    assert layers["threshold"].threshold == 1.5
    kbit.dequantize(model := nn.Sequential(layers["Conv1D"]))
    assert type(model[0]).__name__ == "Conv1D"


@in_sets(SETS[1:])
def test_networks(folder):
    for name, (network, x, want) in load(folder / "networks.pt").items():
        for each in network, through_disk(network, weights_only=False):
            torch.testing.assert_close(output(each, x), want, msg=name)
        if name.startswith("qat"):
            kbit.qat.freeze(network)
            assert_close(output(network, x), want, 1e-5)


@in_sets(SETS[1:])
def test_what_optimize_leaves_in_a_model(folder):
    found = load(folder / "values.pt")
    assert str(found["OptimizeReport"]).startswith("Fused 1 of 2 blocks")
    assert all(is_fused(functools.partial(forward)) for forward in found["fused"])


@in_sets(SETS)
def test_values(folder):
    found, x = load(folder / "values.pt"), load(folder / "layers.pt")[2][:2]
    format = kbit.Format("custom", 32, codebook=[-1, 0, 2])
    assert found["QuantizedTensor"].format == format
    assert_equal(
        found["QuantizedTensor"].dequantize(), kbit.quantize_tensor(x, format).dequantize()
    )
    assert found["QuantState"][1] == kbit.functional.quantize_nf4(x, compress_statistics=True)[1]
    assert found["Format"] == kbit.Format("mxfp4")
    assert found["Scheme"] == kbit.qat.Scheme("int4", granularity=32)
    assert str(found["Route"]) == "cpu + dense matmul"
    assert str(found["Report"]).startswith("Quantized 1 layers to nf4, blocks of 64")
    assert str(found["qat.Report"]).startswith("2 quantized layers")
    assert found["MergeReport"] == kbit.MergeReport(0.9, 0.1, {"a": 0.9})
    for name in "CheckpointError", "BackendUnavailableError":
        assert type(found[name]) is getattr(kbit, name)
    assert set(found["functions"]) <= {getattr(kbit.qat, name) for name in kbit.qat.__all__}
    assert found["quantizer"].is_serializable()
    assert type(config := found["quantizer"].quantization_config) is kbit.KbitConfig
    assert (config.format, config.skip) == ("int4", ["mlp"])


@in_sets(SETS)
def test_optimizers(folder):
    found = load(folder / "optimizers.pt")
    assert found.keys() <= {*NAMES, *bases.__all__}
    for name, (optimizer, after) in found.items():
        assert type(optimizer) is getattr(kbit.optim if name in NAMES else bases, name)
        before = [param.detach().clone() for param in params_of(optimizer)]
        got = moved(drive(optimizer, [2]), before)
        # A step is a small difference of float32 weights, and Muon's comes from bfloat16 matmuls.
        assert_close(got, moved(after, before), 0.05 if "Muon" in name else 1e-3)


@in_sets(SETS)
def test_nothing_needs_importing_first(folder):
    code = "import sys, torch; print(len(torch.load(sys.argv[1], weights_only=False)))"
    assert run_python("-c", code, folder / "layers.pt").strip() == "4"
