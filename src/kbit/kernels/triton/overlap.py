"""From sm_90 on, a kernel's start can overlap the end of the one before it."""

from typing import Any

import torch
import triton
import triton.language as tl

from kbit.kernels import gpu


def overlap_options(device: torch.device) -> dict[str, Any]:
    """For the launch of a kernel that calls `await_previous_kernel` before it touches memory."""
    can = gpu.architecture(device) >= 90
    return {"OVERLAP": True, "launch_pdl": True} if can else {"OVERLAP": False}


@triton.jit
def await_previous_kernel(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()  # the next one waits in its turn
        tl.extra.cuda.gdc_wait()
