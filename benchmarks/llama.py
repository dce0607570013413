"""Generation and a QLoRA step on a Llama-8B-shaped model with random weights, on a GPU.

    python benchmarks/llama.py [--layers N]

It needs transformers, peft and bitsandbytes. Both libraries run through the same interface.
"""

import argparse
import copy
import functools
import gc
import logging
from types import ModuleType

import bitsandbytes
import peft
import torch
import transformers
from torch import nn

import kbit
from kbit.bench.timing import eager_us

NEW_TOKENS, TRAINED_TOKENS = 16, (2, 512)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def converted(model: nn.Module, library: ModuleType, bits: int) -> nn.Module:
    """A copy whose decoder layers are in nested NF4, or in int8 with a threshold of 6."""
    replaced = {id(parameter): parameter for parameter in model.parameters()}
    for dense in model.model.modules():
        if type(dense) is nn.Linear:
            sizes, weight = (dense.in_features, dense.out_features, False), dense.weight.data
            if bits == 4:
                layer = library.nn.Linear4bit(*sizes, weight.dtype, quant_type="nf4", device="meta")
                layer.weight = library.nn.Params4bit(weight, quant_type="nf4").to(DEVICE)
            else:
                layer = library.nn.Linear8bitLt(*sizes, False, threshold=6.0, device="meta")
                codes, scales, _ = library.functional.int8_vectorwise_quant(weight.half())
                layer.weight = library.nn.Int8Params(codes, False, CB=codes, SCB=scales)
            replaced[id(dense)] = layer.eval()
    return copy.deepcopy(model, replaced)


def time_generation(model: nn.Module) -> None:
    models = {"bf16": model}
    for library in kbit, bitsandbytes:
        models[f"{library.__name__} NF4"] = converted(model, library, 4)
        models[f"{library.__name__} int8"] = converted(model, library, 8)
    prompt = torch.randint(32000, (1, 16), device=DEVICE)
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    calls = {name: [functools.partial(m.generate, prompt, **options)] for name, m in models.items()}
    times = eager_us(calls, DEVICE, rounds=3, passes=1)
    for name, time in times.items():
        print(f"{name}: {NEW_TOKENS * 1e6 / time:.1f} tokens/s, {times['bf16'] / time:.2f}x")


def time_qlora(model: nn.Module, library: ModuleType, rounds: int) -> None:
    """Rank 16 on all linear layers, with gradient checkpointing and the library's AdamW8bit."""
    gc.collect()
    held = torch.cuda.memory_allocated()
    model = converted(model, library, 4)
    model.is_loaded_in_4bit = True
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = library.optim.AdamW8bit([p for p in model.parameters() if p.requires_grad])
    ids = torch.randint(32000, TRAINED_TOKENS, device=DEVICE)

    def step() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    if not rounds:
        return
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    time = eager_us({"": [step]}, DEVICE, rounds, passes=1)[""]
    peak = (torch.cuda.max_memory_allocated() - held) / 2**20
    print(f"{library.__name__} QLoRA step: {time / 1000:.0f} ms, {peak:.1f} MiB at the peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=32)
    logging.disable(logging.WARNING)  # bitsandbytes would spend its time on one in each call
    config = transformers.LlamaConfig(
        intermediate_size=14336, num_key_value_heads=8, num_hidden_layers=parser.parse_args().layers
    )
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.eval().requires_grad_(False)
    print(torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU", torch.__version__)
    time_generation(model)
    for library in kbit, bitsandbytes:  # so that neither pays for PyTorch's one-time workspaces
        time_qlora(model, library, rounds=0)
    for library in kbit, bitsandbytes:
        time_qlora(model, library, rounds=5)


if __name__ == "__main__":
    main()
