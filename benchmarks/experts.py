"""Time a mixture of experts against its float self: python benchmarks/experts.py [MODEL...]

On a GPU, the model has eight layers of Qwen3-30B-A3B's shape and random weights. On a CPU, name
real ones.
"""

import sys

import torch
import transformers
from generation import prepared

from kbit.bench.language_model import time_generation, time_prompt

SHAPE = {"hidden_size": 2048, "num_hidden_layers": 8, "num_attention_heads": 32, "head_dim": 128}
SHAPE |= {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
SHAPE |= {"moe_intermediate_size": 768}


def compare(dense, prompt, length):
    print(f"Model | Batch 1 | Batch 16 | Prompt of {length}")
    for name, format, optimized, options in [
        (str(dense.dtype), None, False, {}),
        ("NF4", "nf4", False, {}),
        ("NF4, optimized", "nf4", True, {}),
        ("NF4, int8 head, optimized", "nf4", True, {"head": "int8"}),
    ]:
        model = prepared(dense, format, optimized, **options) if format else dense
        tokens = 256 if optimized and dense.device.type == "cuda" else 24
        rates = [rows * tokens / time_generation(model, rows, prompt, tokens) for rows in (1, 16)]
        rates.append(length / time_prompt(model, length))
        print(name, *(f"{rate:.1f}" for rate in rates), sep=" | ", flush=True)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    models = transformers.AutoModelForCausalLM
    for each in sys.argv[1:]:
        compare(models.from_pretrained(each, dtype=torch.float32), 2, 512)
    if not sys.argv[1:]:
        with torch.device("cuda"):
            built = models.from_config(transformers.Qwen3MoeConfig(**SHAPE), dtype=torch.bfloat16)
        compare(built.eval(), 128, 2048)
