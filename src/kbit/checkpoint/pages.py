"""Give the pages of mapped files back to Linux. Elsewhere, that is left to the system."""

import ctypes
import mmap
import sys
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from kbit.formats.blocks import ceil_div


class MappedFiles:
    """Where files are mapped now. A page there is read again if needed; any other would be lost."""

    def __init__(self) -> None:
        maps = Path("/proc/self/maps")
        is_listed = sys.platform == "linux" and maps.exists()
        lines = [line.split() for line in maps.read_bytes().splitlines()] if is_listed else []
        spans = (fields[0].split(b"-") for fields in lines if fields[4] != b"0")  # an inode
        self._spans = [(int(start, 16), int(end, 16)) for start, end in spans]

    def release(self, tensor: Tensor) -> None:
        """All tensors of a file share one mapping, so freeing one does not give its pages back."""
        start = ceil_div(tensor.data_ptr(), mmap.PAGESIZE) * mmap.PAGESIZE
        end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if tensor.is_contiguous() and any(low <= start < end <= high for low, high in self._spans):
            _forget(start, end)

    def release_files(self, tensors: Iterable[Tensor]) -> None:
        """All pages of the files that these lie in, since Linux also maps their neighbours."""
        places = [tensor.data_ptr() for tensor in tensors]
        for low, high in self._spans:
            if any(low <= place < high for place in places):
                _forget(low, high)


def _forget(start: int, end: int) -> None:
    length = ctypes.c_size_t(end - start)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, mmap.MADV_DONTNEED)
