"""Time `generate` with and without `kbit.optimize`: python benchmarks/generation.py [MODEL...]

On a GPU, the model has the shape of Llama-3-8B and random weights. On a CPU, name real ones.
"""

import copy
import sys

import torch
import transformers

import kbit
from kbit.bench.language_model import measure, time_generation, time_prompt

SHAPE = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}


def prepared(dense, format, optimized, **options):
    model = copy.deepcopy(dense)
    if format:
        kbit.quantize(model, format, method="rtn", **options)
    kbit.optimize(model, optimized)
    return model


def on_gpu():
    config = transformers.LlamaConfig(max_position_embeddings=8192, **SHAPE)
    with torch.device("cuda"):
        dense = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    print("Model | Batch 1 | Of the bandwidth | Batch 16 | After 4096 tokens | Prompt of 2048, ms")
    for name, format, optimized, options in [
        ("bf16", None, False, {}),
        ("NF4", "nf4", False, {}),
        ("bf16, optimized", None, True, {}),
        ("NF4, optimized", "nf4", True, {}),
        ("NF4, int8 head, optimized", "nf4", True, {"head": "int8"}),
    ]:
        model, tokens = prepared(dense, format, optimized, **options), 256 if optimized else 16
        one, _, share = measure(model, 1, 128, tokens, 16)
        many = 16 * tokens / time_generation(model, 16, 128, tokens)
        late = time_generation(model, 1, 4096, tokens + 2) - time_generation(model, 1, 4096, 2)
        cells = one, 100 * share, many, tokens / late, 1e3 * time_prompt(model, 2048)
        print(name, *(f"{cell:.0f}" for cell in cells), sep=" | ", flush=True)


def on_cpu(name):
    dense = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    print(f"{name} | Generated | Prompt of 512")
    for label, optimized, in_int8 in [
        ("NF4", False, False),
        ("NF4, optimized", True, False),
        ("NF4, optimized, int8 activations", True, True),
    ]:
        model = prepared(dense, "nf4", optimized, head="int8", embeddings="int8")
        with kbit.int8_activations(in_int8):
            generated, read, _ = measure(model, 1, 2, 64 if optimized else 16, 512)
        print(label, f"{generated:.0f}", f"{read:.0f}", sep=" | ", flush=True)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for each in sys.argv[1:]:
        on_cpu(each)
    if not sys.argv[1:]:
        on_gpu()
