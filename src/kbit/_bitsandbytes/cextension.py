"""What programs ask about the native library of bitsandbytes. kbit has none of its C functions."""

from collections.abc import Callable
from typing import NoReturn

import torch

from .cuda_specs import CUDASpecs, get_cuda_specs, get_cuda_version_tuple, get_rocm_gpu_arch

__all__ = ["BNB_BACKEND", "HIP_ENVIRONMENT", "ROCM_GPU_ARCH", "BNBNativeLibrary", "lib"]
__all__ += ["CUDASpecs", "get_cuda_specs", "get_cuda_version_tuple", "get_rocm_gpu_arch"]


class BNBNativeLibrary:
    """Programs look functions up as they are imported, so only a call raises."""

    compiled_with_cuda = torch.cuda.is_available()

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("_"):
            raise AttributeError(name)

        def refuse(*args: object) -> NoReturn:
            raise RuntimeError(
                f"kbit stands in for bitsandbytes, and has no C function {name}; "
                "use bitsandbytes.functional"
            )

        return refuse

    __getitem__ = __getattr__


def _backend() -> str:
    if HIP_ENVIRONMENT:
        return "ROCm"
    if torch.cuda.is_available():
        return "CUDA"
    return "XPU" if torch.xpu.is_available() else "CPU"


HIP_ENVIRONMENT = bool(torch.version.hip)
BNB_BACKEND, ROCM_GPU_ARCH = _backend(), get_rocm_gpu_arch()
lib = BNBNativeLibrary()
