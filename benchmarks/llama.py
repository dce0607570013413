"""Generation and a QLoRA step on a Llama-8B-shaped model with random weights, on a GPU.

It needs transformers, peft and bitsandbytes. Both libraries run through the same interface.
"""

import copy
import functools
import gc
from types import ModuleType

import bitsandbytes
import peft
import torch
import transformers
from torch import nn

import kbit
from kbit.bench.timing import device_us, eager_us

PROMPT_TOKENS, TRAINED_TOKENS = (1, 16), (2, 512)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@functools.cache
def dense_model() -> nn.Module:
    config = transformers.LlamaConfig(intermediate_size=14336, num_key_value_heads=8)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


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


def contestants(*libraries: ModuleType, bits: tuple[int, ...] = (4, 8)) -> dict[str, nn.Module]:
    models = {"dense": dense_model()}
    for library in libraries:
        for width in bits:
            name = f"{library.__name__} {'NF4' if width == 4 else 'int8'}"
            models[name] = converted(dense_model(), library, width)
    return models


def tokens_per_second(
    models: dict[str, nn.Module], tokens: int, rounds: int, static: bool = False
) -> dict[str, float]:
    def generate(model: nn.Module, cache: transformers.Cache | None, **options: object) -> None:
        if static:
            cache.reset()
        options |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        model.generate(prompt, past_key_values=cache, **options)

    prompt, calls = torch.randint(32000, PROMPT_TOKENS, device=DEVICE), {}
    for name, model in models.items():
        # One cache serves all calls, since a CUDA graph is tied to its addresses.
        cache = (
            transformers.StaticCache(model.config, PROMPT_TOKENS[1] + tokens) if static else None
        )
        calls[name] = [functools.partial(generate, model, cache)]
    return {name: tokens * 1e6 / us for name, us in eager_us(calls, DEVICE, rounds, 1).items()}


def eager() -> dict[str, float]:
    return tokens_per_second(contestants(kbit, bitsandbytes), tokens=8, rounds=9)


def compiled() -> dict[str, float]:
    """With a static cache, transformers compiles the step and replays it as a CUDA graph."""
    return tokens_per_second(contestants(kbit, bits=(4,)), tokens=128, rounds=3, static=True)


@torch.no_grad()
def steps_per_second(models: dict[str, nn.Module], compile: bool) -> dict[str, float]:
    """Of a step with a static cache, replayed as a CUDA graph."""

    def step(model: nn.Module, cache: transformers.Cache, token: torch.Tensor) -> None:
        token.copy_(model(token, past_key_values=cache).logits.argmax(-1))

    prompt, calls = torch.randint(32000, PROMPT_TOKENS, device=DEVICE), {}
    for name, model in models.items():
        cache = transformers.StaticCache(model.config, max_cache_len=128)
        model(prompt, past_key_values=cache)
        stepper = torch.compile(model, fullgraph=True) if compile else model
        calls[name] = [functools.partial(step, stepper, cache, prompt[:, :1].clone())]
        calls[name][0]()
    return {name: 1e6 / us for name, us in device_us(calls).items()}


def replayed() -> dict[str, float]:
    return steps_per_second(contestants(kbit), compile=False)


def compiled_step() -> dict[str, float]:
    return steps_per_second(contestants(kbit, bits=(4,)), compile=True)


def qlora() -> dict[str, dict[str, float]]:
    for library in kbit, bitsandbytes:  # so that neither pays for PyTorch's one-time workspaces
        train(dense_model(), library, rounds=1)
    return {library.__name__: train(dense_model(), library, 5) for library in (kbit, bitsandbytes)}


def train(model: nn.Module, library: ModuleType, rounds: int) -> dict[str, float]:
    """Rank 16 on all linear layers, with gradient checkpointing and the library's AdamW8bit."""
    gc.collect()
    torch.cuda.empty_cache()  # or a larger free block could be counted in full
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
    torch.cuda.reset_peak_memory_stats()
    time = eager_us({"": [step]}, DEVICE, rounds, passes=1)[""]
    return {"us": time, "bytes": torch.cuda.max_memory_allocated() - held}
