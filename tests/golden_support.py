"""What the golden files hold. `python tests/golden_support.py FOLDER` writes a new set.

A set is never written again: it stands for the files that users of its version have.
"""

import sys
from pathlib import Path

import torch
from optim_support import build, drive, set_gradients, start
from safetensors.torch import save_file
from support import LAYER_FORMATS, logits, tiny_model
from torch import nn

import kbit
from kbit.distributed import layer_state
from kbit.nn import QuantLinear
from kbit.qat import Scheme

SCHEMES = {
    "binary": ("binary", "binary"),
    "ternary": ("ternary", "int4"),
    "nf4": (Scheme("nf4", granularity=32), None),
    "zero_point": (Scheme("int4", zero_point=True), Scheme("int8", zero_point=True)),
    "statistics": (Scheme("int6", scale="statistics"), Scheme("int3", scale="statistics")),
    "width": (Scheme("int4", learn_bits=True), Scheme("int5", learn_bits=True)),
}
NAMED = {
    "Linear4bit": lambda: kbit.nn.LinearFP4(64, 4, quant_storage=torch.bfloat16),
    "Linear8bitLt": lambda: kbit.nn.Linear8bitLt(64, 4, has_fp16_weights=False, threshold=3.0),
}
MODELS = {
    "bitsandbytes-nf4": ("llama", kbit.Format("nf4", nested=True)),
    "bitsandbytes-int8": ("gpt2", "int8"),
    "kbit-experts": ("mixtral", "int3"),
}
OPTIMIZERS = {
    "AdamW8bit": {"amsgrad": True, "percentile_clipping": 5},
    "Adam32bit": {},
    "AdEMAMix8bit": {"t_alpha": 10},
    "Adagrad8bit": {},
    "LAMB8bit": {},
    "LARS8bit": {},
    "Lion8bit": {"block_wise": False},
    "Muon8bit": {},
    "RMSprop8bit": {"centered": True, "momentum": 0.5},
    "SGD8bit": {},
}


def layers(names):
    """The float modules that `layers.safetensors` loads into."""
    model = nn.ModuleDict()
    for name in names:
        kind, _, detail = name.partition(" ")
        if kind == "training":
            weights, activations = SCHEMES[detail]
            model[name] = kbit.qat.Linear(64, 4, weights=weights, activations=activations)
        elif kind == "conv":
            model[name] = nn.Conv1d(5, 3, 2)
        elif kind == "embedding":
            model[name] = nn.Embedding(5, 24)
        else:
            model[name] = NAMED[kind]() if kind in NAMED else nn.Linear(64, 4)
    return model.eval()


def output(layer, x):
    is_table = hasattr(layer, "num_embeddings")
    return layer(torch.arange(5, device=x.device) if is_table else x).detach()


def _write_layers(folder, x):
    formats = {f"linear {format}": format for format in LAYER_FORMATS}
    trained = [f"training {name}" for name in SCHEMES]
    model = layers([*formats, *NAMED, *trained, "conv", "embedding", "tied"]).to("cpu")
    for name, format in formats.items():
        model[name] = QuantLinear.from_linear(model[name], format)
    model["conv"] = kbit.nn.QuantConv1d.from_conv(model["conv"], "int8")
    model["embedding"] = kbit.nn.QuantEmbedding.from_embedding(model["embedding"], "int4")
    model["tied"] = model["linear int8"]
    for name in trained:
        optimizer = torch.optim.Adam(model[name].train().parameters(), 0.03)
        for _ in range(3):
            model[name](x).square().sum().backward()
            optimizer.step()
        frozen = model[name.replace("training", "frozen")] = layers([name])[name]
        frozen.load_state_dict(model[name].eval().state_dict())
        kbit.qat.freeze(frozen)
    kbit.save(model, folder / "layers.safetensors")

    layer = model["frozen ternary"]
    header = layer_state.write_header(layer._spec, layer._dtype, layer._activations.grid)
    save_file(dict(layer.named_parameters()) | {"_layout": header}, folder / "gathered.safetensors")
    weights = {name: model[name].quantized_weight.dequantize() for name in formats}
    return {"outputs": {name: output(model[name], x) for name in model}, "weights": weights}


def _write_models(folder):
    found = {}
    for name, (kind, format) in MODELS.items():
        sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1}
        sizes |= {"max_position_embeddings": 16, "intermediate_size": 16, "num_local_experts": 2}
        kbit.quantize(model := tiny_model(kind, **sizes, initializer_range=0.3), format)
        kbit.save(model, folder / name)
        found[name] = logits(model)
    return found


def _write_optimizers(folder):
    runs = {}
    for name, options in OPTIMIZERS.items():
        optimizer = build(name, start(shapes=[(9, 30), (2, 3)]), min_8bit_size=64, **options)
        params = drive(optimizer, 3)
        torch.save(optimizer.state_dict(), folder / f"{name}.pt")
        before = [param.detach().clone() for param in params]
        set_gradients(params, 3)
        optimizer.step()
        runs[name] = before, [param.grad for param in params], [param.data for param in params]
    return runs


def write(folder):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    expected = _write_layers(folder, x := torch.randn(5, 64))
    expected |= {"x": x, "logits": _write_models(folder), "steps": _write_optimizers(folder)}
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
