"""From sm_90 on, a kernel's start can overlap the end of the one before it."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from kbit.kernels import gpu


@functools.cache
def overlap_options(device: torch.device) -> Mapping[str, Any]:
    """For the launch of a kernel that calls `await_previous_kernel` before it touches memory."""
    can = gpu.architecture(device) >= 90
    return {"OVERLAP": True, "launch_pdl": True} if can else {"OVERLAP": False}


@triton.jit
def prefetch(pointers: tl.tensor, OVERLAP: tl.constexpr) -> None:
    """Into the L2 cache. That is safe whatever the previous kernel still writes."""
    if OVERLAP:
        code: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@triton.jit
def await_previous_kernel(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()  # the next one waits in its turn
        tl.extra.cuda.gdc_wait()
