"""Whole objects as `torch.save` stores them. `python tests/pickle_support.py FOLDER` adds a set.

A pickle names the module of each class in it, private ones too, and holds private attributes.
"""

import copy
import sys
import tempfile
from pathlib import Path

import torch
from golden_support import SCHEMES, output
from optim_support import NAMES, build, drive, start
from support import LAYER_FORMATS, tiny_model
from torch import nn

import kbit
from kbit import qat


def call(layer, x):
    """Any of the layers below, on 70 rows: enough for LLM.int8 to round them."""
    if isinstance(layer, kbit.nn.QuantExperts):
        return nn.functional.linear(x, layer[1])
    if size := getattr(layer, "kernel_size", None):
        x = x[:5].view(1, 5, *[(64,), (8, 8), (4, 4, 4)][len(size) - 1])
    return output(layer, x)


def _own_layers():
    found = {f"QuantLinear {f}": kbit.nn.QuantLinear(64, 2, format=f) for f in LAYER_FORMATS}
    found["threshold"] = kbit.nn.QuantLinear(64, 2, format="int8", threshold=1.5)
    for n in 1, 2, 3:
        found[f"QuantConv{n}d"] = getattr(kbit.nn, f"QuantConv{n}d")(5, 1, 4, format="int4")
    found["QuantEmbedding"] = kbit.nn.QuantEmbedding(5, 24, "int8")
    found["QuantExperts"] = kbit.nn.QuantExperts(kbit.quantize_tensor(torch.randn(4, 64)), 2)
    return found


def _named_layers():
    found = {
        name: getattr(kbit.nn, name)(*((5, 32) if "Embedding" in name else (64, 2))).to("cpu")
        for name in kbit.nn.__all__
        if "Params" not in name and "Quant" not in name
    }
    found["frozen Linear8bitLt"] = kbit.nn.Linear8bitLt(64, 2, True, False, 1.5).to("cpu")
    found["frozen SwitchBack"] = kbit.nn.SwitchBackLinear(64, 2)
    found["frozen SwitchBack"].prepare_for_eval()
    for name in "LinearNF4", "frozen Linear8bitLt", "Embedding8bit":
        found[f"shardable {name}"] = copy.deepcopy(found[name])
        kbit.make_shardable(found[f"shardable {name}"])
    return found


def _trained_layers(x):
    found = {
        f"qat {name}": qat.Linear(64, 2, weights=weights, activations=activations)
        for name, (weights, activations) in SCHEMES.items()
    }
    found["qat int8"] = qat.Linear(64, 2, weights="int8", activations="int8")
    found["qat Embedding"] = qat.Embedding(5, 24)
    for n in 1, 2, 3:
        found[f"qat Conv{n}d"] = getattr(qat, f"Conv{n}d")(5, 1, 4, activations="int4")
    for name, layer in list(found.items()):
        call(layer, x)
        qat.freeze(found.setdefault(f"frozen {name}", copy.deepcopy(layer.eval())))
    return found


def _primitives():
    def scale(restriction):
        return qat.ParameterScaling(0.5, restrict_scaling_impl=restriction)

    plain = qat.IntQuant(True, True, float_to_int_impl=qat.FloorSte())
    width, zero = qat.BitWidthParameter(4), qat.ZeroZeroPoint()
    names = [name for name in qat.__all__ if name.endswith("Ste") or name == "Identity"]
    return {
        "binary": qat.BinaryQuant(scale(qat.LogFloatRestrictValue())),
        "clamped": qat.ClampedBinaryQuant(scale(qat.PowerOfTwoRestrictValue())),
        "ternary": qat.TernaryQuant(scale(qat.FloatRestrictValue()), 0.5),
        "integer": qat.RescalingIntQuant(
            plain, qat.ConstScaling(2.0), qat.IntScaling(True, True), zero, width
        ),
    } | {name: getattr(qat, name)() for name in names if "Clamp" not in name}


def _values(x):
    """What functions return, and what else has no forward pass."""
    model = nn.Sequential(nn.Embedding(5, 64), nn.Linear(64, 2))
    weight = kbit.quantize_tensor(x[:2], kbit.Format("custom", 32, codebook=[-1, 0, 2]))
    return {
        "QuantizedTensor": weight,
        "QuantState": kbit.functional.quantize_nf4(x[:2], compress_statistics=True),
        "Format": kbit.Format("mxfp4"),
        "Scheme": qat.Scheme("int4", granularity=32),
        "Route": kbit.which_backend(x, weight),
        "Report": kbit.quantize(copy.deepcopy(model)),
        "qat.Report": qat.prepare(model),
        "MergeReport": kbit.MergeReport(0.9, 0.1, {"a": 0.9}),
        "CheckpointError": kbit.CheckpointError("a is missing"),
        "BackendUnavailableError": kbit.BackendUnavailableError("no GPU"),
        "functions": [getattr(qat, name) for name in qat.__all__],
    }


def _from_transformers():
    """kbit's parts of a model. The whole would be tied to one version of transformers."""
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        tiny_model().save_pretrained(folder)
        config = kbit.KbitConfig("int4", skip="mlp")
        read = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    packed, trained = (nn.Sequential(transformers.Conv1D(2, 64)) for _ in range(2))
    kbit.quantize(packed)
    qat.prepare(trained)
    return {"Conv1D": packed[0], "qat Conv1D": trained[0]}, read.hf_quantizer


def _optimizers():
    found = {}
    for name in NAMES:
        optimizer = build(name, start(shapes=[(4, 4)]), min_8bit_size=8)
        drive(optimizer, 2)
        found[name] = optimizer, [p.data for p in drive(copy.deepcopy(optimizer), [2])]
    return found


def write(folder):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    x = torch.randn(70, 64)
    primitives, (transposed, quantizer) = _primitives(), _from_transformers()
    layers = _own_layers() | _named_layers() | _trained_layers(x) | transposed
    outputs = {name: call(copy.deepcopy(layer).eval(), x) for name, layer in layers.items()}
    outputs |= {name: call_primitive(each, x) for name, each in primitives.items()}
    torch.save((layers, primitives, x, outputs), folder / "layers.pt")
    torch.save(_values(x) | {"quantizer": quantizer}, folder / "values.pt")
    torch.save(_optimizers(), folder / "optimizers.pt")


def call_primitive(module, x):
    result = module(x[:2])
    return (result[0] if isinstance(result, tuple) else result).detach()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
