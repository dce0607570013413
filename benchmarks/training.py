"""Time a QLoRA step and its peak memory: python benchmarks/training.py [MODEL [--curves]]

On a GPU, the model has Llama-3-8B's shape and random weights, and bitsandbytes with Liger takes
part if both are installed. On a CPU, name a real model. Each contestant gets a process.
"""

import argparse
import importlib.util
import inspect
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import peft
import torch
import transformers

import kbit
from kbit.bench.timing import eager_us
from kbit.checkpoint.pages import trim_heap

SHAPE = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
PEER = "bitsandbytes with Liger"


def build(name, contestant, checkpointing=True):
    """Rank 16 on all linear layers of a model in NF4 with double quantization, and AdamW8bit."""
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    library, models = kbit, transformers.AutoModelForCausalLM
    if name:
        model = models.from_pretrained(name, dtype=torch.float32)
    else:
        with torch.device("cuda"):
            model = models.from_config(transformers.LlamaConfig(**SHAPE), dtype=torch.bfloat16)
    if contestant == PEER:
        import bitsandbytes as library
        from liger_kernel.transformers import apply_liger_kernel_to_llama
        from llama import converted

        apply_liger_kernel_to_llama(model=(model := converted(model, library, 4)))
        model.is_loaded_in_4bit = True
    else:
        kbit.quantize(model, "nf4", nested=True, method="rtn")
    if checkpointing:
        model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    if contestant.endswith("optimized"):
        kbit.optimize(model)
    trained = [each for each in model.parameters() if each.requires_grad]
    return model, library.optim.AdamW8bit(trained, lr=3e-4)


def step(model, optimizer, ids):
    with torch.autocast("cuda", torch.bfloat16, enabled=ids.is_cuda):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(name, contestant, checkpointing, shapes):
    """On a GPU the memory includes the weights. On a CPU it is what the steps add."""
    (model, optimizer), cells = build(name, contestant, checkpointing), []
    for shape in shapes:
        ids = torch.randint(1000, 30000, shape, device=model.device)
        if ids.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        trim_heap()
        Path("/proc/self/clear_refs").write_text("5") if ids.is_cpu else None
        before = resident("VmRSS")
        time = eager_us({"": [lambda ids=ids: step(model, optimizer, ids)]}, ids.device, 3, 1)[""]
        peak = torch.cuda.max_memory_allocated() if ids.is_cuda else resident("VmHWM") - before
        cells.append(f"{time / 1e3:.0f} ms, {peak / 2**30:.2f} GiB")
    return cells


def curve(name, contestant):
    """The losses of 200 steps on Python's `argparse`, in windows of 64 tokens."""
    model, optimizer = build(name, contestant, checkpointing=False)
    tokens = kbit.load_tokenizer(name)(inspect.getsource(argparse), return_tensors="pt").input_ids
    return [step(model, optimizer, ids).item() for ids in tokens.split(64, 1)[:200]]


def alone(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?")
    parser.add_argument("--curves", action="store_true", help="Compare two runs' losses instead.")
    options, contestants = parser.parse_args(), ["kbit", "kbit, optimized"]
    if options.curves:
        losses = torch.tensor([alone(curve, options.model, each) for each in contestants])
        for contestant, own in zip(contestants, losses, strict=True):
            print(contestant, *(f"{part.mean():.4f}" for part in own.split(50)), sep=" | ")
        print(f"The largest difference in a step is {losses.diff(dim=0).abs().max():.4f}")
        return
    shapes = [(2, 256)] if options.model else [(2, 512), (2, 2048), (1, 8192)]
    if not options.model and all(map(importlib.util.find_spec, ("bitsandbytes", "liger_kernel"))):
        contestants.append(PEER)
    print("Contestant | Checkpointing", *(f"{a} x {b} tokens" for a, b in shapes), sep=" | ")
    for checkpointing in (True, False) if options.model else (True,):
        for each in contestants:
            cells = alone(measure, options.model, each, checkpointing, shapes)
            print(each, "yes" if checkpointing else "no", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
