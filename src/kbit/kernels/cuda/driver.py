"""The CUDA driver, as PyTorch has set it up, and what it says about a device."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from kbit.kernels.cuda.compiler import checked


class Device(NamedTuple):
    """All that a choice of tiles depends on."""

    architecture: int
    processors: int
    shared_limit: int
    """Bytes of shared memory for one thread block."""


@functools.cache
def properties(device: int) -> Device:
    found = torch.cuda.get_device_properties(device)
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    limit = int(checked(driver.cuDeviceGetAttribute(attribute, device)))
    return Device(10 * found.major + found.minor, found.multi_processor_count, limit)


@functools.cache
def entry_point(name: str, *argument_types: Any) -> Callable[..., int]:
    """The driver's function itself: its wrapper takes longer than a launch."""
    entry = getattr(ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1"), name)
    if argument_types:  # without them a call is quicker, but takes no plain number as an address
        entry.argtypes = argument_types
    function: Callable[..., int] = entry
    return function


@functools.cache
def _context(device: int) -> Any:
    return checked(driver.cuDevicePrimaryCtxRetain(device))


def in_context(device: int, action: Callable[[], Any]) -> Any:
    """Another device may be current, or none at all in a new thread."""
    checked(driver.cuCtxPushCurrent(_context(device)))
    try:
        return action()
    finally:
        checked(driver.cuCtxPopCurrent())


def call_in_context(device: int, entry: Callable[..., int], *arguments: Any) -> None:
    checked((driver.CUresult(in_context(device, lambda: entry(*arguments))),))
