"""What the golden files hold. `python tests/golden_support.py FOLDER` writes a new set.

A set is never written again: it stands for the files that users of its version have. A new one
holds the entries of these tables that no earlier set has, so a changed layout needs a new name.
"""

import dataclasses
import sys
from pathlib import Path

import torch
from optim_support import build, drive, set_gradients, start
from safetensors.torch import save_file
from support import COMPACT_FORMATS, LAYER_FORMATS, logits, tiny_model
from torch import nn

import kbit
from kbit.distributed import layer_state
from kbit.formats.presets import PRESETS
from kbit.nn import QuantLinear
from kbit.qat import Scheme

SETS = sorted(file.parent for file in Path(__file__).parent.glob("golden/*/expected.pt"))
_NAMED_FORMATS = [*LAYER_FORMATS, *COMPACT_FORMATS]
_OTHER_PRESETS = {name for name in PRESETS if name != "dynamic8" and "custom" not in name}
_OTHER_PRESETS -= {format.name for format in _NAMED_FORMATS}
FORMATS = [*_NAMED_FORMATS, *map(kbit.Format, sorted(_OTHER_PRESETS))]
SCHEMES = {
    "binary": ("binary", "binary"),
    "ternary": ("ternary", "int4"),
    "nf4": (Scheme("nf4", granularity=32), None),
    "zero_point": (Scheme("int4", zero_point=True), Scheme("int8", zero_point=True)),
    "statistics": (Scheme("int6", scale="statistics"), Scheme("int3", scale="statistics")),
    "width": (Scheme("int4", learn_bits=True), Scheme("int5", learn_bits=True)),
    "float16": (Scheme("int4-fp16", granularity=32), None),
    "bfloat16": (Scheme("int8-bf16", zero_point=True), "int8"),
    **{name: (name, None) for name in ("q4_0", "q5_0", "q8_0")},
}
NAMED = {
    "Linear4bit": lambda: kbit.nn.LinearFP4(64, 4, quant_storage=torch.bfloat16),
    "Linear8bitLt": lambda: kbit.nn.Linear8bitLt(64, 4, has_fp16_weights=False, threshold=3.0),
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
# For each set, the layer whose state is also kept as it is gathered from FSDP2's shards.
GATHERED = "frozen ternary", "wide q4_k, blocks of 32"


class Residual(nn.Module):
    """With a BatchNorm to fold, and a sum to round."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(4, 4, 3, padding=1, bias=False), nn.BatchNorm1d(4)
        self.last = nn.Conv1d(4, 1, 16)

    def forward(self, x):
        x = x.view(-1, 4, 16)
        return self.last((self.norm(self.conv(x)) + x).relu())


class Sequences(nn.Module):
    """The layers that only `all_layers=True` quantizes."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2)
        self.lstm, self.gru, self.up = nn.LSTM(8, 4), nn.GRU(4, 4), nn.ConvTranspose1d(8, 2, 3)

    def forward(self, x):
        x = x.view(-1, 8, 8)
        return self.up(self.gru(self.lstm(self.attention(x, x, x)[0])[0])[0])


NETWORKS = {
    "residual": (Residual, {"activations": "int8", "example": torch.ones(2, 64)}),
    "sequences": (Sequences, {"all_layers": True}),
}


def prepared(name):
    if name in NETWORKS:
        kind, options = NETWORKS[name]
        kbit.qat.prepare(network := kind(), "int8", **options)
        return network
    weights, activations = SCHEMES[name]
    return kbit.qat.Linear(64, 4, weights=weights, activations=activations)


def layer_name(format):
    """A wide layer has several super-blocks or tiles."""
    is_wide = format.name.endswith(("_k", "_xs", "_tiles"))
    return f"{'wide' if is_wide else 'linear'} {format}"


def layers(names):
    """The float modules that `layers.safetensors` loads into."""
    model = nn.ModuleDict()
    for name in names:
        kind, _, detail = name.partition(" ")
        if kind == "training":
            model[name] = prepared(detail)
        elif detail in NETWORKS:
            model[name] = NETWORKS[detail][0]()
        elif kind == "conv":
            model[name] = nn.Conv1d(5, 3, 2)
        elif kind == "embedding":
            model[name] = nn.Embedding(5, 24)
        elif kind == "wide":
            model[name] = nn.Linear(256, 2)
        else:
            model[name] = NAMED[kind]() if kind in NAMED else nn.Linear(64, 4)
    return model.eval()


def output(layer, x):
    if hasattr(layer, "num_embeddings"):
        x = torch.arange(5, device=x.device)
    elif getattr(layer, "in_features", None) == 256:
        x = x[:4].view(1, 256).repeat(2, 1)
    return layer(x).detach()


def _language_model(kind, width=16, **settings):
    sizes = {"vocab_size": 32, "hidden_size": width, "num_hidden_layers": 1, "head_dim": width // 4}
    sizes |= {"max_position_embeddings": 16, "intermediate_size": width, "num_local_experts": 2}
    return tiny_model(kind, **sizes | settings, initializer_range=0.3)


def _autoencoder():
    import diffusers

    sizes = dict.fromkeys(["encoder_block_out_channels", "decoder_block_out_channels"], (16,))
    return diffusers.AutoencoderTiny(**sizes, num_encoder_blocks=(1,), num_decoder_blocks=(1,))


_ENDS = {"head": "int8", "embeddings": "int8"}
_FOR_VLLM = {"layout": "compressed-tensors"}
# What to build, the options of `kbit.quantize`, and those of `kbit.save`.
MODELS = {
    "bitsandbytes-nf4": (lambda: _language_model("llama"), {"format": "nf4", "nested": True}, {}),
    "bitsandbytes-int8": (lambda: _language_model("gpt2"), {"format": "int8"}, {}),
    "kbit-experts": (lambda: _language_model("mixtral"), {"format": "int3"}, {}),
    "kbit-renamed-experts": (lambda: _language_model("mixtral"), {"format": "int3"}, {}),
    "kbit-tied-head": (
        lambda: _language_model("llama"),
        {"format": "int4", "overrides": {"down_proj": "nf4", "k_proj": None}} | _ENDS,
        {},
    ),
    "kbit-split-experts": (
        lambda: _language_model("qwen3_moe", 32, moe_intermediate_size=32, num_experts=2),
        {"format": "q4_0", "head": "q8_0"},
        {},
    ),
    "kbit-transposed-experts": (lambda: _language_model("llama4"), {"format": "int4"}, {}),
    "kbit-stacked-experts": (lambda: _language_model("gpt_oss"), {"format": "int4"}, {}),
    "kbit-convolutions": (_autoencoder, {"format": "int4", "convolutions": "int4"}, {}),
    "compressed-tensors-w4a16": (
        lambda: _language_model("llama", 32),
        {"format": "uint4-fp16", "block_size": 32},
        _FOR_VLLM,
    ),
    "compressed-tensors-w8a8": (
        lambda: _language_model("llama"),
        {"format": "fp8", "activations": "fp8"},
        _FOR_VLLM,
    ),
    "model.gguf": (
        lambda: _language_model("llama", 32, vocab_size=264),
        {"format": "q4_0", "head": "q4_0", "embeddings": "q4_0"},
        {},
    ),
}


def model_output(model):
    if hasattr(model, "generate"):
        return logits(model)[..., :32]
    image = torch.arange(48.0, device=model.device).view(1, 3, 4, 4).sin()
    return model.decoder(model.encoder(image)).detach()


def expected_in(folder, device="cpu"):
    return torch.load(folder / "expected.pt", device, weights_only=True)


def _new(names, table):
    return [name for name in names if all(name not in expected_in(old)[table] for old in SETS)]


def _quantized(layer, format):
    weight = kbit.quantize_tensor(layer.weight, format)
    if weight.columns is not None:  # or they would be in order
        weight = dataclasses.replace(weight, columns=weight.columns.roll(5))
    return QuantLinear.from_quantized(weight, layer.bias)


def train(module, x):
    optimizer = torch.optim.Adam(module.train().parameters(), 0.03)
    for _ in range(3):
        module(x).square().sum().backward()
        optimizer.step()
    module.zero_grad()
    return module.eval()


def _write_layers(folder, x):
    formats = {layer_name(format): format for format in FORMATS}
    trained = [f"training {name}" for name in (*SCHEMES, *NETWORKS)]
    model = layers(_new([*formats, *trained], "outputs"))
    for name in [*model]:
        if name in formats:
            model[name] = _quantized(model[name], formats[name])
        else:
            frozen = model[name.replace("training", "frozen")] = layers([name])[name]
            frozen.load_state_dict(train(model[name], x).state_dict())
            kbit.qat.freeze(frozen)
    kbit.save(model, folder / "layers.safetensors")

    for layer in (model[name] for name in GATHERED if name in model):
        header = layer_state.write_header(layer._spec, layer._dtype, layer._activations.grid)
        parts = dict(layer.named_parameters()) | {"_layout": header}
        save_file(parts, folder / "gathered.safetensors")
    weights = {name: model[name].quantized_weight.dequantize() for name in model if name in formats}
    return {"outputs": {name: output(model[name], x) for name in model}, "weights": weights}


def _tokenizer():
    import tokenizers
    import transformers

    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(["the cat sat"] * 2, special_tokens=["<end>"], show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, eos_token="<end>"
    )


def _write_models(folder):
    found = {}
    for name in _new(MODELS, "logits"):
        make, options, saving = MODELS[name]
        kbit.quantize(model := make(), **options)
        tokenizer = _tokenizer() if name.endswith(".gguf") else None
        kbit.save(model, folder / name, tokenizer=tokenizer, **saving)
        found[name] = model_output(model).clone()
    return found


def _write_optimizers(folder):
    runs = {}
    for name in _new(OPTIMIZERS, "steps"):
        params = start(shapes=[(9, 30), (2, 3)])
        optimizer = build(name, params, min_8bit_size=64, **OPTIMIZERS[name])
        drive(optimizer, 3)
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
