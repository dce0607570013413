"""The time and the peak memory of a QLoRA step, for measure.py. Each contestant gets a process.

On a GPU, the model has Llama-3-8B's shape and random weights, and peers take part if they are
installed. On a CPU it is real. As a script, this compares the losses of two runs instead.
"""

import argparse
import importlib.util
import inspect
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import kbit
from kbit.bench.timing import eager_us
from kbit.tree.heap import trim_heap

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M"
OWN = "kbit", "kbit, optimized"
PEERS = {"bitsandbytes with Liger": "liger_kernel", "Unsloth": "unsloth"}


def with_unsloth():
    """It must be imported before transformers, and opens only a folder with a tokenizer."""
    from unsloth import FastLanguageModel  # noqa: I001
    import bitsandbytes
    import transformers
    from whole_models import llama, random_model

    with tempfile.TemporaryDirectory() as folder:
        random_model(llama()).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(REAL_MODEL).save_pretrained(folder)
        model, _ = FastLanguageModel.from_pretrained(
            folder, 8192, torch.bfloat16, load_in_4bit=True
        )
    # Its own kind of checkpointing would move activations to RAM.
    model = FastLanguageModel.get_peft_model(model, r=16, use_gradient_checkpointing=True).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    return model, bitsandbytes.optim.AdamW8bit(trained, lr=3e-4)


def build(contestant, checkpointing=True, is_real=False):
    """Rank 16 on all linear layers of a model in NF4 with double quantization, and AdamW8bit."""
    if contestant == "Unsloth":
        return with_unsloth()
    import peft
    from whole_models import llama, random_model

    torch.manual_seed(0)
    library, is_real = kbit, is_real or not torch.cuda.is_available()
    model = kbit.load(REAL_MODEL, dtype=torch.float32) if is_real else random_model(llama())
    if contestant in PEERS:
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


def measure(model, optimizer):
    """On a GPU the memory includes the weights. On a CPU it is what the steps add."""
    cells = {}
    for shape in [(2, 256)] if model.device.type == "cpu" else [(2, 512), (2, 2048), (1, 8192)]:
        ids = torch.randint(1000, 30000, shape, device=model.device)
        if ids.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        trim_heap()
        Path("/proc/self/clear_refs").write_text("5") if ids.is_cpu else None
        before = resident("VmRSS")
        time = eager_us({"": [lambda ids=ids: step(model, optimizer, ids)]}, ids.device, 3, 1)[""]
        peak = torch.cuda.max_memory_allocated() if ids.is_cuda else resident("VmHWM") - before
        cells["{} x {} tokens".format(*shape)] = f"{time / 1e3:.0f} ms, {peak / 2**30:.2f} GiB"
    return cells


def row(contestant, checkpointing):
    label = contestant if checkpointing else f"{contestant}, without checkpointing"
    return {"QLoRA step": label} | measure(*build(contestant, checkpointing))


def curve(contestant):
    """The losses of 200 steps on Python's `argparse`, in windows of 64 tokens."""
    model, optimizer = build(contestant, checkpointing=False, is_real=True)
    tokenizer = kbit.load_tokenizer(REAL_MODEL)
    tokens = tokenizer(inspect.getsource(argparse), return_tensors="pt").input_ids.to(model.device)
    return [step(model, optimizer, ids).item() for ids in tokens.split(64, 1)[:200]]


def alone(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def fine_tuning():
    if not torch.cuda.is_available():
        return [alone(row, each, checkpointing) for checkpointing in (True, False) for each in OWN]
    peers = [name for name, package in PEERS.items() if importlib.util.find_spec(package)]
    return [alone(row, each, True) for each in (*OWN, *peers)]


if __name__ == "__main__":
    losses = torch.tensor([alone(curve, each) for each in OWN])
    for name, own in zip(OWN, losses, strict=True):
        print(name, *(f"{part.mean():.4f}" for part in own.split(50)), sep=" | ")
    print(f"The largest difference in a step is {losses.diff(dim=0).abs().max():.4f}")
