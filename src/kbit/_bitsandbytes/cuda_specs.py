"""What PyTorch knows of the machine's GPUs."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class CUDASpecs:
    highest_compute_capability: tuple[int, int]
    cuda_version_string: str
    cuda_version_tuple: tuple[int, int]

    @property
    def has_imma(self) -> bool:
        """Whether the GPU has int8 tensor cores."""
        return bool(torch.version.hip) or self.highest_compute_capability >= (7, 5)


def get_compute_capabilities() -> list[tuple[int, int]]:
    return sorted(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))


def get_cuda_version_tuple() -> tuple[int, int] | None:
    """Of the CUDA or ROCm that PyTorch was built with."""
    if not (version := torch.version.cuda or torch.version.hip):
        return None
    major, minor, *_ = version.split(".")
    return int(major), int(minor)


def get_cuda_version_string() -> str | None:
    """Such as `"128"` for 12.8."""
    version = get_cuda_version_tuple()
    return "".join(map(str, version)) if version else None


def get_cuda_specs() -> CUDASpecs | None:
    """None without a GPU."""
    text, version = get_cuda_version_string(), get_cuda_version_tuple()
    if not (text and version and torch.cuda.is_available()):
        return None
    return CUDASpecs(get_compute_capabilities()[-1], text, version)


def get_rocm_gpu_arch() -> str:
    if not (torch.version.hip and torch.cuda.is_available()):
        return "unknown"
    return str(torch.cuda.get_device_properties(0).gcnArchName).partition(":")[0]
