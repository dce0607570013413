"""Other quantizers, run as their users would. Each puts its weights, decoded, into a float model.

Each returns the bits per weight of the decoder's linear layers, which are all that it replaces.
"""

import subprocess
import tempfile
from pathlib import Path

import torch
import transformers

import kbit
from kbit.ptq.plan import make_plan
from kbit.ptq.recipe import make_recipe
from kbit.tree import layers

GROUP_SIZE = 64
# One round of AutoRound is a step on this many sequences, for each block.
AUTO_ROUND = {"iters": 100, "batch_size": 4}


def linear_layers(model):
    return [*make_plan(model, make_recipe(None, None, None, "rtn", None, None, ())).sharers]


def _take_from(path, model):
    packed = kbit.load(path)
    weights = {name: packed.get_submodule(name).quantized_weight for name in linear_layers(model)}
    for name, weight in weights.items():
        layers.weight_of(model, name).data.copy_(weight.dequantize(torch.float32))
    bits = sum(weight.format.bits_per_weight * weight.numel() for weight in weights.values())
    return bits / sum(weight.numel() for weight in weights.values())


def bitsandbytes(model, format, _):
    import bitsandbytes.functional as peer

    name, _, nested = format.partition(" ")
    for each in linear_layers(model):
        weight = layers.weight_of(model, each).data
        packed = peer.quantize_4bit(weight.contiguous(), None, None, 64, bool(nested), name)
        weight.copy_(peer.dequantize_4bit(*packed))
    return kbit.Format(name, nested=bool(nested)).bits_per_weight


def llama_cpp(model, format, data):
    """With `data`, it first makes an importance matrix. Its programs must be on the PATH."""
    tokenizer = kbit.load_tokenizer(model.name_or_path)
    threads = str(torch.get_num_threads())
    with tempfile.TemporaryDirectory() as folder:
        kbit.save(model, source := Path(folder, "float.gguf"), tokenizer=tokenizer)
        options = (
            ["--imatrix", data.cached("imatrix.gguf", _imatrix, source, tokenizer)] if data else []
        )
        target = Path(folder, "packed.gguf")
        _run("llama-quantize", *options, source, target, format.upper(), threads)
        return _take_from(target, model)


def _imatrix(data, file, source, tokenizer):
    (text := source.with_name("text")).write_text("\n".join(tokenizer.batch_decode(data.tokens)))
    options = "--no-ppl", "--parse-special", "-t", torch.get_num_threads()
    _run("llama-imatrix", "-m", source, "-f", text, "-o", file, *options)


def _run(*command):
    subprocess.run([*map(str, command)], check=True, capture_output=True)


def auto_round(model, format, data):
    from auto_round import AutoRound

    options = {"bits": int(format[3]), "group_size": GROUP_SIZE, "sym": True, "amp": False}
    options |= {"dataset": list(data.tokens.split(1)), "device_map": model.device.type}
    options |= dict(zip(("nsamples", "seqlen"), data.tokens.shape, strict=True))
    own, tokenizer = _again(model)
    with tempfile.TemporaryDirectory() as folder:
        AutoRound(own, tokenizer, **options, **AUTO_ROUND).quantize_and_save(
            folder, format="auto_round"
        )
        return _take_from(next(Path(folder).rglob("config.json")).parent, model)


def llm_compressor(model, format, data):
    import datasets
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    weights = {"num_bits": int(format[3]), "group_size": GROUP_SIZE, "strategy": "group"}
    weights |= {"symmetric": True, "observer": "mse"}
    groups = {"linear": {"targets": ["Linear"], "weights": weights}}
    rows = {"input_ids": data.tokens, "attention_mask": torch.ones_like(data.tokens)}
    options = dict(
        zip(("num_calibration_samples", "max_seq_length"), data.tokens.shape, strict=True)
    )
    options |= {"dataset": datasets.Dataset.from_dict(rows)}
    own, tokenizer = _again(model)
    with tempfile.TemporaryDirectory() as folder:
        recipe = GPTQModifier(config_groups=groups, ignore=["lm_head"])
        oneshot(own, processor=tokenizer, recipe=recipe, output_dir=folder, **options)
        _take_from(folder, model)
    return weights["num_bits"] + 16 / GROUP_SIZE  # a 16-bit model's scales would be so


def _again(model):
    read = transformers.AutoModelForCausalLM.from_pretrained
    return read(model.name_or_path, dtype=model.dtype), kbit.load_tokenizer(model.name_or_path)


PEERS = {
    "bitsandbytes": bitsandbytes,
    "llama.cpp": lambda model, format, _: llama_cpp(model, format, None),
    "llama.cpp+imatrix": llama_cpp,
    "AutoRound": auto_round,
    "llm-compressor": llm_compressor,
}
