"""Have glibc give freed memory back to Linux, or keep it. Elsewhere, that is left to the system."""

import ctypes
import sys

import torch


def trim_heap() -> None:
    """glibc keeps freed temporaries, and the results that lie among them split them up."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def keep_freed_memory() -> None:
    """Have glibc reuse a layer's activations, and not map and fault them in again for each layer.

    It keeps blocks of up to the largest size that it has unmapped, and that counts up to 32 MiB.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
