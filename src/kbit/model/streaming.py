"""Quantize a checkpoint on disk without ever holding its float weights in memory."""

import ctypes
import mmap
import operator
import sys
from typing import Any

from torch import Tensor

from kbit.formats.blocks import ceil_div
from kbit.model.quantization import Progress, quantize
from kbit.nn.base import PackedLayer
from kbit.ptq.report import Report
from kbit.tree import experts, layers


def quantize_and_release(model: Any, progress: Progress, **options: Any) -> Report:
    """`quantize` for a model from `open_float_model`, whose float weights nobody else holds."""
    weights = {name: m.weight for name, m in model.named_modules() if layers.is_linear(m)}
    weights |= experts.all_stacks(model)

    def release(name: str, done: int, total: int) -> None:
        if isinstance(operator.attrgetter(name)(model), PackedLayer):
            _discard_pages(weights.pop(name))
        _trim_heap()
        progress(name, done, total)

    return quantize(model, progress=release, **options)


def _trim_heap() -> None:
    """glibc keeps a layer's freed temporaries, and the codes that lie among them split them up."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _discard_pages(tensor: Tensor) -> None:
    """All tensors of a file share one mapping, so freeing one does not give its pages back."""
    if sys.platform == "linux" and tensor.is_contiguous():
        start = ceil_div(tensor.data_ptr(), mmap.PAGESIZE) * mmap.PAGESIZE
        length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if length > 0:
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED
            )
