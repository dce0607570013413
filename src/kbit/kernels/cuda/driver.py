"""The CUDA driver, as PyTorch has set it up, and what it says about a device.

It is called through ctypes. The wrappers of cuda-bindings take longer than a launch, and start by
probing the driver in a way that compute-sanitizer reports as errors.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from kbit.kernels import gpu
from kbit.kernels.cuda.compiler import checked
from kbit.kernels.interface import KernelError


class Device(NamedTuple):
    """All that a choice of tiles depends on."""

    architecture: int
    processors: int
    shared_limit: int
    """Bytes of shared memory for one thread block."""


@functools.cache
def properties(device: int) -> Device:
    found: Any = torch.cuda.get_device_properties(device)  # its stub lacks the limit
    architecture = gpu.architecture(torch.device("cuda", device))
    limit = found.shared_memory_per_block_optin
    limit = min(limit, gpu.SHARED_LIMITS.get(architecture, limit))
    return Device(architecture, found.multi_processor_count, limit)


@functools.cache
def entry_point(name: str, *argument_types: Any) -> Callable[..., int]:
    try:
        entry = getattr(ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1"), name)
    except (OSError, AttributeError) as error:
        raise KernelError(f"the CUDA driver lacks {name}: {error}") from error
    if argument_types:  # without them a call is quicker, but takes no plain number as an address
        entry.argtypes = argument_types
    function: Callable[..., int] = entry
    return function


def check(status: int) -> None:
    checked((driver.CUresult(status),))


def new_handle(name: str, *arguments: Any) -> ctypes.c_void_p:
    """What the function `name` writes to its first argument."""
    handle = ctypes.c_void_p()
    check(entry_point(name)(ctypes.byref(handle), *arguments))
    return handle


@functools.cache
def _context(device: int) -> ctypes.c_void_p:
    return new_handle("cuDevicePrimaryCtxRetain", device)


@contextmanager
def context_of(device: int) -> Iterator[None]:
    """Another device may be current, or none at all in a new thread."""
    check(entry_point("cuCtxPushCurrent_v2")(_context(device)))
    try:
        yield
    finally:
        new_handle("cuCtxPopCurrent_v2")


def call_in_context(device: int, entry: Callable[..., int], *arguments: Any) -> None:
    with context_of(device):
        check(entry(*arguments))
