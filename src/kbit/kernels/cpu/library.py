"""Find and load the C++ core, and lend it PyTorch's threads."""

import ctypes
import functools
import importlib.util
import os
import sys

from kbit._torch import LIBRARY
from kbit.kernels.interface import BackendUnavailableError

INSTRUCTION_SETS = ("avx512", "avx512bw", "avx2", "neon", "portable")  # best first
_INTERFACE_VERSION = 6

_Entry = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p)


class Kernels(ctypes.Structure):
    """`Kernels` of api.h. Each entry takes its argument struct as bytes."""

    _fields_ = tuple(
        (name, _Entry)
        for name in (
            "quantize",
            "dequantize",
            "linear",
            "int8_activation_linear",
            "grouped",
            "quantize_rows",
            "int8_matmul",
            "round_to_grid",
            "best_scales",
            "update",
            "run_steps",
        )
    )


def _path() -> str:
    # Named like an extension module so that Python's finders locate it, in editable installs too.
    spec = importlib.util.find_spec("kbit.kernels.cpu._core")
    if spec is None or spec.origin is None:
        raise BackendUnavailableError(
            "the C++ core was not built, which slows matmuls, quantizing and optimizer steps on "
            "the CPU; reinstall kbit with pip where there is a C++17 compiler: GCC or Clang, and "
            "on Windows a MinGW-w64 build of either"
        )
    return spec.origin


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(_path())
    # An editable install keeps its binary when the source moves on.
    if getattr(library, "kbit_interface_version", int)() != _INTERFACE_VERSION:
        raise BackendUnavailableError("the C++ core is out of date; reinstall kbit with pip")
    library.kbit_kernels.restype = ctypes.POINTER(Kernels)
    library.kbit_set_thread_pool.restype = None
    library.kbit_set_thread_pool(_torch_parallel_for())
    if sys.platform != "win32":
        # OpenMP's threads do not survive a fork, and a child that waits for them hangs.
        os.register_at_fork(after_in_child=lambda: library.kbit_set_thread_pool(None))
    return library


def _torch_parallel_for() -> ctypes.c_void_p:
    return ctypes.cast(ctypes.CDLL(LIBRARY).torch_parallel_for, ctypes.c_void_p)


def available() -> dict[str, Kernels]:
    """The kernels that this processor can run, best first."""
    found = {name: _library().kbit_kernels(name.encode()) for name in INSTRUCTION_SETS}
    return {name: pointer.contents for name, pointer in found.items() if pointer}
