"""Whole objects as `torch.save` stores them. `python tests/pickle_support.py FOLDER` adds a set.

A pickle names the module of each class in it, private ones too, and holds private attributes.
"""

import copy
import sys
import tempfile
from pathlib import Path

import torch
from golden_support import NETWORKS, SCHEMES, output, prepared, train
from optim_support import NAMES, build, drive, start
from support import LAYER_FORMATS, tiny_model
from torch import nn

import kbit
from kbit import qat
from kbit.optim.optimizer import Optimizer1State, Optimizer2State


def call(layer, x):
    """Any of the layers below, on 70 rows: enough for LLM.int8 to round them."""
    if isinstance(layer, kbit.nn.QuantExperts):
        return nn.functional.linear(x, layer[1])
    if size := getattr(layer, "kernel_size", None):
        x = x[:5].view(1, 5, *[(64,), (8, 8), (4, 4, 4)][len(size) - 1])
    return output(layer, x)


def _own_layers():
    """A pickle holds all formats alike, so these are one for each set of parts."""
    names = "nf4", "int8", "affine4", "nvfp4", "q4_k", "uint4-fp16-actorder", "fp8_w8a8"
    formats = [*map(kbit.Format, names), *LAYER_FORMATS[-3:]]
    found = {f"QuantLinear {f}": kbit.nn.QuantLinear(64, 2, format=f) for f in formats}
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
    found = {f"qat {name}": prepared(name) for name in SCHEMES}
    found["qat int8"] = qat.Linear(64, 2, weights="int8", activations="int8")
    found["qat Embedding"] = qat.Embedding(5, 24)
    for n in 1, 2, 3:
        found[f"qat Conv{n}d"] = getattr(qat, f"Conv{n}d")(5, 1, 4, activations="int4")
        found[f"qat ConvTranspose{n}d"] = getattr(qat, f"ConvTranspose{n}d")(5, 1, 1)
    for name, layer in list(found.items()):
        call(layer, x)
        qat.freeze(found.setdefault(f"frozen {name}", copy.deepcopy(layer.eval())))
    return found


class Scaled(nn.Embedding):
    """Someone's subclass, whose own arithmetic is kept when it is packed."""

    def forward(self, ids):
        return super().forward(ids) * 3


def _networks(x):
    """Whole models, with their hooks. They name classes of the tests too."""
    import pickle_support  # or a class would be pickled as one of `__main__`

    found = {f"qat {name}": train(prepared(name), x) for name in NETWORKS}
    for name, network in list(found.items()):
        qat.freeze(found.setdefault(f"frozen {name}", copy.deepcopy(network)))
    kbit.quantize(model := nn.Sequential(pickle_support.Scaled(5, 32)), embeddings="int8")
    found["subclass"] = model[0]
    return {name: (network, x, output(network, x)) for name, network in found.items()}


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
        "Route": kbit.which_backend(x[:, :63], kbit.quantize_tensor(x[:2, :63])),
        "Report": kbit.quantize(copy.deepcopy(model)),
        "qat.Report": qat.prepare(model),
        "MergeReport": kbit.MergeReport(0.9, 0.1, {"a": 0.9}),
        "CheckpointError": kbit.CheckpointError("a is missing"),
        "BackendUnavailableError": kbit.BackendUnavailableError("no GPU"),
        "OptimizeReport": kbit.OptimizeReport(("a",), {"b": "it has hooks"}, None),
        "functions": [getattr(qat, name) for name in qat.__all__],
    }


def _from_transformers():
    """kbit's parts of a model. The whole would be tied to one version of transformers."""
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        tiny_model().save_pretrained(folder)
        config = kbit.KbitConfig("int4", skip="mlp")
        read = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    kbit.optimize(optimized := copy.deepcopy(read))
    block = optimized.model.layers[0]
    fused = [vars(part)["forward"].func for part in (block.input_layernorm, block.mlp)]
    packed, trained = (nn.Sequential(transformers.Conv1D(2, 64)) for _ in range(2))
    kbit.quantize(packed)
    qat.prepare(trained)
    return {"Conv1D": packed[0], "qat Conv1D": trained[0]}, {
        "quantizer": read.hf_quantizer,
        "fused": fused,
    }


def _optimizers():
    found = {name: build(name, start(shapes=[(4, 4)]), min_8bit_size=8) for name in NAMES}
    for kind, rule in (Optimizer2State, "adam"), (Optimizer1State, "momentum"):
        found[kind.__name__] = kind(rule, start(shapes=[(4, 4)]), optim_bits=8, min_8bit_size=8)
    for name, optimizer in found.items():
        drive(optimizer, 2)
        found[name] = optimizer, [p.data for p in drive(copy.deepcopy(optimizer), [2])]
    return found


def write(folder):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    x = torch.randn(70, 64)
    primitives, (transposed, others) = _primitives(), _from_transformers()
    layers = _own_layers() | _named_layers() | _trained_layers(x) | transposed
    outputs = {name: call(copy.deepcopy(layer).eval(), x) for name, layer in layers.items()}
    outputs |= {name: call_primitive(each, x) for name, each in primitives.items()}
    torch.save((layers, primitives, x, outputs), folder / "layers.pt")
    torch.save(_values(x) | others, folder / "values.pt")
    torch.save(_networks(x[:5].clone()), folder / "networks.pt")
    torch.save(_optimizers(), folder / "optimizers.pt")


def call_primitive(module, x):
    result = module(x[:2])
    return (result[0] if isinstance(result, tuple) else result).detach()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
