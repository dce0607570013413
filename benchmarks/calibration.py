"""Time `gptq` on a GPU, and its peak memory there: python benchmarks/calibration.py [BLOCKS]

The model has Llama-3-8B's shape and random weights, stays in RAM, and writes its own text.
"""

import sys
import time

import torch
import transformers
from generation import SHAPE

import kbit


def measure(blocks: int) -> tuple[float, int]:
    """Seconds and bytes."""
    config = transformers.LlamaConfig(num_hidden_layers=blocks, **SHAPE)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.eval().cpu()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    kbit.quantize(model, "nf4", method="gptq", compute_device="cuda")
    return time.perf_counter() - start, torch.cuda.max_memory_allocated()


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 32
    seconds, peak = measure(count)
    print(
        f"{torch.cuda.get_device_name()}: {count} blocks, {seconds:.0f} s, {peak / 2**30:.1f} GiB"
    )
