"""Load compiled kernels, and launch them on PyTorch's current stream with little overhead."""

import ctypes
import functools
import os
import struct
from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver

from kbit.kernels.cuda.compiler import checked, compile_cubin

# CUlaunchConfig: grid, block, bytes of shared memory, stream, attributes and their count.
_CONFIG = struct.Struct("7IPPI4x")
# A CUlaunchAttribute that lets a kernel start while the one before it on the stream finishes.
_OVERLAP = ctypes.create_string_buffer(
    struct.pack(
        "I4xI60x",
        driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        1,
    )
)


@functools.cache
def _launch_kernel_ex() -> Callable[..., int]:
    """The driver's entry point itself: its wrapper takes longer than the launch."""
    entry = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuLaunchKernelEx
    entry.argtypes = (
        ctypes.c_char_p,
        ctypes.c_void_p,
        ctypes.POINTER(ctypes.c_char_p),
        ctypes.c_void_p,
    )
    return entry


def architecture(device: int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def shared_memory_limit(device: int) -> int:
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    return int(checked(driver.cuDeviceGetAttribute(attribute, device)))


@functools.cache
def _context(device: int) -> Any:
    """The context that PyTorch uses too."""
    return checked(driver.cuDevicePrimaryCtxRetain(device))


def _in_context(device: int, action: Callable[[], Any]) -> Any:
    checked(driver.cuCtxPushCurrent(_context(device)))
    try:
        return action()
    finally:
        checked(driver.cuCtxPopCurrent())


@functools.cache
def _function(name: str, defines: tuple[tuple[str, int], ...], device: int) -> int:
    cubin = compile_cubin(f"{name}.cu", dict(defines), architecture(device))

    def load() -> int:
        module = checked(driver.cuModuleLoadData(cubin))
        function = checked(driver.cuModuleGetFunction(module, name.encode()))
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, attribute, shared_memory_limit(device)))
        return int(function)

    return int(_in_context(device, load))


def launcher(
    name: str,
    defines: dict[str, int],
    device: int,
    grid: tuple[int, int],
    threads: int,
    shared_bytes: int,
) -> Callable[[bytes], None]:
    """A function that launches kernel `name` of `<name>.cu` with one packed struct as argument.

    From sm_90 on the kernel may start early, so it must run `griddepcontrol.wait` before it
    reads or writes global memory.
    """
    function = _function(name, tuple(defines.items()), device)
    launch_kernel_ex = _launch_kernel_ex()
    current_stream = torch._C._cuda_getCurrentRawStream
    current_device = torch._C._cuda_getDevice
    shape = (*grid, 1, threads, 1, 1, shared_bytes)
    attributes = ctypes.addressof(_OVERLAP), int(architecture(device) >= 90)

    def launch(args: bytes) -> None:
        config = _CONFIG.pack(*shape, current_stream(device), *attributes)
        call = config, function, ctypes.c_char_p(args), None
        # Another device may be current, or none at all in a new thread.
        if current_device() != device or launch_kernel_ex(*call):
            checked((driver.CUresult(_in_context(device, lambda: launch_kernel_ex(*call))),))

    return launch
