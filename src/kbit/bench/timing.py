"""Two clocks. Each takes one call per copy of a weight and returns microseconds per call."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Calls = Sequence[Callable[[], object]]


def eager_us(
    contestants: dict[str, Calls], device: torch.device, rounds: int = 9, passes: int | None = None
) -> dict[str, float]:
    """Median wall clock, Python included. Contestants take turns, so that drift hits all alike."""
    few = device.type == "cuda" and all(len(calls) < 48 for calls in contestants.values())
    passes = passes or (3 if few else 1)
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds + 1):  # the first round warms up
        for name, calls in contestants.items():
            _synchronize(device)
            start = time.perf_counter()
            for call in [*calls] * passes:
                call()
            _synchronize(device)
            times[name].append((time.perf_counter() - start) * 1e6 / len(calls) / passes)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def device_us(contestants: dict[str, Calls], rounds: int = 15) -> dict[str, float]:
    """Median time on the GPU alone, from replays of a CUDA graph. The calls must be warm."""
    graphs = {name: torch.cuda.CUDAGraph() for name in contestants}
    for name, calls in contestants.items():
        with torch.cuda.graph(graphs[name]):
            for call in calls:
                call()
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, graph in graphs.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graph.replay()  # keeps the GPU busy while the timed one is launched
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) * 1e3 / len(contestants[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
