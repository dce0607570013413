"""Load compiled kernels, and launch them on PyTorch's current stream with little overhead."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from cuda.bindings import driver
from torch import Tensor

from kbit._torch import current_gpu, current_stream, empty_on_current_gpu
from kbit.kernels.cuda.compiler import compile_cubin
from kbit.kernels.cuda.driver import (
    call_in_context,
    check,
    context_of,
    entry_point,
    new_handle,
    properties,
)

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
def _function(name: str, defines: tuple[tuple[str, int], ...], device: int) -> ctypes.c_void_p:
    architecture, _, shared_limit = properties(device)
    major, minor = torch.cuda.get_device_capability(device)  # newer, if an older one is forced
    cubin = compile_cubin(f"{name}.cu", dict(defines, ARCH=architecture), 10 * major + minor)
    attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    with context_of(device):
        module = new_handle("cuModuleLoadData", cubin)
        function = new_handle("cuModuleGetFunction", module, name.encode())
        check(entry_point("cuFuncSetAttribute")(function, int(attribute), shared_limit))
    return function


def launcher(kernel: Kernel, device: int) -> Callable[[bytes], None]:
    """A function that launches the kernel with one packed struct as argument.

    The kernel must call `await_previous_kernel`.
    """
    function = _function(kernel.name, tuple(kernel.defines.items()), device)
    launch_kernel = entry_point("cuLaunchKernelEx")
    shape = (*kernel.grid, 1, kernel.threads, 1, 1, kernel.shared_bytes)
    attributes = ctypes.addressof(_OVERLAP), int(properties(device).architecture >= 90)
    config_for = functools.lru_cache(8)(lambda stream: _CONFIG.pack(*shape, stream, *attributes))
    one_argument = ctypes.c_char_p * 1

    def launch(args: bytes) -> None:
        call = config_for(current_stream(device)), function, one_argument(args), None
        if current_gpu() != device or launch_kernel(*call):
            call_in_context(device, launch_kernel, *call)

    return launch


def zeroer(device: int) -> Callable[[int, int], None]:
    """A function that clears so many bytes at an address, in less time than PyTorch takes."""
    pointer = ctypes.c_void_p
    fill = entry_point("cuMemsetD8Async", pointer, ctypes.c_ubyte, ctypes.c_size_t, pointer)

    def clear(address: int, size: int) -> None:
        call = address, 0, size, current_stream(device)
        if current_gpu() != device or fill(*call):
            call_in_context(device, fill, *call)

    return clear


def allocator(shape: Sequence[int], dtype: torch.dtype, device: int) -> Callable[[], Tensor]:
    """Makes empty tensors, if it can as compiled code does: that takes half the time."""
    plain = functools.partial(torch.empty, shape, dtype=dtype, device=torch.device("cuda", device))
    if empty_on_current_gpu is None:
        return plain
    arguments = tuple(shape), torch.empty(shape, device="meta").stride(), dtype
    return lambda: empty_on_current_gpu(*arguments) if current_gpu() == device else plain()
