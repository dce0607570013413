"""The GPUs that kernels are compiled for, with the limits that their makers state."""

from typing import NamedTuple

import torch

from kbit.kernels import gpu


def gpu_architecture():
    """The one that kbit takes this machine's GPU for, or 0."""
    return gpu.architecture(torch.device("cuda")) if torch.cuda.is_available() else 0


class Gpu(NamedTuple):
    architecture: int
    processors: int
    shared_limit: int


GPUS = {
    "sm_75": Gpu(75, 40, 64 * 1024),  # T4
    "sm_80": Gpu(80, 108, 163 * 1024),  # A100
    "sm_86": Gpu(86, 82, 99 * 1024),  # RTX 3090
    "sm_89": Gpu(89, 128, 99 * 1024),  # RTX 4090
    "sm_90": Gpu(90, 132, 227 * 1024),  # H100
    "sm_100": Gpu(100, 148, 227 * 1024),  # B200
    "sm_120": Gpu(120, 170, 99 * 1024),  # RTX 5090
    "gfx90a": Gpu(0, 110, 64 * 1024),  # MI250
    "gfx942": Gpu(0, 304, 64 * 1024),  # MI300
    "gfx1100": Gpu(0, 96, 64 * 1024),  # RX 7900
}
