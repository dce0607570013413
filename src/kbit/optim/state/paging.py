"""Decide which optimizer state stays on a GPU. The rest goes to pinned host memory.

Kernels read and write pinned memory directly, so a step needs no room on the GPU for it.
"""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

_USABLE = 0.9  # of the memory that PyTorch may have; the rest is for fragmentation and growth
_BEFORE_A_STEP = 0.1  # of the room, while it is unknown what a forward pass takes

_pagers: weakref.WeakValueDictionary[torch.device, "Pager"] = weakref.WeakValueDictionary()


def pager_for(device: torch.device) -> "Pager":
    """The one that all living paged optimizers share, so that they do not claim the same room."""
    return _pagers.setdefault(device, Pager(device))


class Pager:
    """State gets the memory that the rest of the program has not needed at its peak."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sizes: dict[int, int] = {}  # of the state on the GPU, by id
        self._peak = self._needed = self._room = 0
        self._host_in_use = False

    def survey(self, stepping: bool) -> None:
        """Work out the room anew. It is negative if state has to leave."""
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        allocated, reserved = (stats[f"{kind}_bytes"]["all"] for kind in ("allocated", "reserved"))
        free, total = torch.cuda.mem_get_info(self._device)
        cap = total * torch.cuda.get_per_process_memory_fraction(self._device)
        resident = sum(self._sizes.values())
        # An unchanged peak may include state that has left since.
        seen = allocated["current" if allocated["peak"] == self._peak else "peak"]
        needed = max(self._needed, seen - resident)
        self._room = int(_USABLE * min(cap, free + reserved["current"])) - needed - resident
        self._host_in_use = False
        if stepping:
            self._peak, self._needed = allocated["peak"], needed
        else:
            self._room = int(self._room * _BEFORE_A_STEP)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = self._try_gpu(shape, dtype)
        return self._on_host(shape, dtype) if tensor is None else tensor

    def settle(self, tensor: Tensor) -> Tensor:
        """`tensor`, or a copy of it in the place where it now belongs."""
        if tensor.is_cpu:
            moved = self._try_gpu(tensor.shape, tensor.dtype)
            self._host_in_use |= moved is None
            return tensor if moved is None else moved.copy_(tensor)
        if tensor.device != self._device:
            return tensor
        if id(tensor) not in self._sizes:  # a copy that someone else made
            self._count(tensor)
        if self._room >= 0:
            return tensor
        self._room += tensor.nbytes
        return self._on_host(tensor.shape, tensor.dtype).copy_(tensor)

    def wait(self) -> None:
        if self._host_in_use:
            torch.cuda.current_stream(self._device).synchronize()

    def _try_gpu(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        if torch.Size(shape).numel() * dtype.itemsize > self._room:
            return None
        try:
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
        except torch.OutOfMemoryError:  # the room was there only in pieces
            self._needed, self._room = self._needed + self._room, 0
            return None
        self._room -= tensor.nbytes
        self._count(tensor)
        return tensor

    def _count(self, tensor: Tensor) -> None:
        self._sizes[id(tensor)] = tensor.nbytes
        weakref.finalize(tensor, self._sizes.pop, id(tensor), None)

    def _on_host(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self._host_in_use = True
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
