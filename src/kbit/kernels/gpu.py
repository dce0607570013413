"""Which generation of GPU the kernels are chosen for."""

import functools
import os

import torch

SHARED_LIMITS = {75: 64 * 1024, 80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024}
"""Bytes for one thread block, on each architecture that `KBIT_GPU_CAPABILITY` can stand in for."""


@functools.cache
def architecture(device: torch.device) -> int:
    """Such as 86 for sm_86, or an older one that is forced. It is 0 for all but NVIDIA's GPUs."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return min(10 * major + minor, forced_architecture() or 10 * major + minor)


def forced_architecture() -> int | None:
    if not (name := os.environ.get("KBIT_GPU_CAPABILITY")):
        return None
    known = {f"sm_{number}": number for number in SHARED_LIMITS}
    if name not in known:
        raise ValueError(f"KBIT_GPU_CAPABILITY is {name!r}; choose from {', '.join(known)}")
    return known[name]


def precedes_ampere(device: torch.device) -> bool:
    """Such a GPU has no bfloat16, and Triton does not use its tensor cores."""
    return 0 < architecture(device) < 80
