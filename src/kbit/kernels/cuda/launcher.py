"""Load compiled kernels, and launch them on PyTorch's current stream with little overhead."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import NamedTuple

import torch
from cuda.bindings import driver

from kbit.kernels.cuda.compiler import checked, compile_cubin
from kbit.kernels.cuda.driver import call_in_context, entry_point, in_context, properties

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


class Kernel(NamedTuple):
    """The function `name` of `<name>.cu`, and how to build and launch it."""

    name: str
    defines: dict[str, int]
    grid: tuple[int, int]
    threads: int
    shared_bytes: int


@functools.cache
def _function(name: str, defines: tuple[tuple[str, int], ...], device: int) -> int:
    architecture, _, shared_limit = properties(device)
    cubin = compile_cubin(f"{name}.cu", dict(defines), architecture)

    def load() -> int:
        module = checked(driver.cuModuleLoadData(cubin))
        function = checked(driver.cuModuleGetFunction(module, name.encode()))
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, attribute, shared_limit))
        return int(function)

    return int(in_context(device, load))


def launcher(kernel: Kernel, device: int) -> Callable[[bytes], None]:
    """A function that launches the kernel with one packed struct as argument.

    The kernel must call `await_previous_kernel`.
    """
    function = _function(kernel.name, tuple(kernel.defines.items()), device)
    pointer, string = ctypes.c_void_p, ctypes.c_char_p
    launch_kernel = entry_point(
        "cuLaunchKernelEx", string, pointer, ctypes.POINTER(string), pointer
    )
    current_stream = torch._C._cuda_getCurrentRawStream
    current_device = torch._C._cuda_getDevice
    shape = (*kernel.grid, 1, kernel.threads, 1, 1, kernel.shared_bytes)
    attributes = ctypes.addressof(_OVERLAP), int(properties(device).architecture >= 90)

    def launch(args: bytes) -> None:
        config = _CONFIG.pack(*shape, current_stream(device), *attributes)
        call = config, function, string(args), None
        if current_device() != device or launch_kernel(*call):
            call_in_context(device, launch_kernel, *call)

    return launch
