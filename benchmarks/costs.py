"""What a first call costs, and how time and memory grow with size, on a GPU."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

import kbit
from kbit.bench.timing import eager_us

DEVICE = torch.device("cuda")
LLAMA_SHAPES = (4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336)


def rand(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def first_calls() -> dict[str, float]:
    """Seconds in a new process, with empty kernel caches and then with what it left in them."""
    with tempfile.TemporaryDirectory() as folder:
        caches = os.environ | dict.fromkeys(("KBIT_CACHE_DIR", "TRITON_CACHE_DIR"), folder)
        command = [sys.executable, __file__]
        return {
            name: float(subprocess.check_output(command, env=caches))
            for name in ("empty", "cached")
        }


def _serve_a_model() -> float:
    """Quantize each of Llama-8B's shapes, and multiply a prompt and a token. Layers share these."""
    weights = [rand(*shape) for shape in LLAMA_SHAPES]
    start = time.perf_counter()
    for weight in weights:
        packed = kbit.quantize_tensor(weight, nested=True)
        for rows in 100, 1:
            kbit.linear(weight[:rows], packed)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def growth() -> dict[str, dict[str, float]]:
    """Time and added memory for a weight ten times as tall as 28672 x 8192, over that one's."""
    small, large = _costs(28672), _costs(286720)
    return {
        name: {kind: large[name][kind] / cost for kind, cost in costs.items()}
        for name, costs in small.items()
    }


def _costs(height: int) -> dict[str, dict[str, float]]:
    weight, x = torch.nn.Parameter(rand(height, 8192)), rand(256, 8192)
    weight.grad, packed = torch.randn_like(weight), kbit.quantize_tensor(weight)
    calls: dict[str, Callable[[], object]] = {
        "quantize": lambda: kbit.quantize_tensor(weight),
        "a matmul of 1 row": lambda: kbit.linear(x[:1], packed),
        "a matmul of 256 rows": lambda: kbit.linear(x, packed),
        "an AdamW8bit step": kbit.optim.AdamW8bit([weight]).step,
    }
    found = {}
    for name, call in calls.items():
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        time = eager_us({name: [call]}, DEVICE, passes=10)[name]
        found[name] = {"time": time, "memory": torch.cuda.max_memory_allocated() - held}
    return found


if __name__ == "__main__":
    print(_serve_a_model())
