"""The one place that picks a backend."""

import contextlib
import importlib
import os
import threading
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.codebooks import Encoder
from kbit.formats.tensor import Layout, assemble, layout_of
from kbit.kernels.interface import KERNEL_TYPES, Backend, BackendUnavailableError, LinearKernel

BACKENDS = ("cuda", "triton", "cpu", "reference")
_PREFERENCE = {"cuda": ("cuda", "triton"), "cpu": ("cpu",)}


class Status(NamedTuple):
    backend: Backend | None
    detail: str
    """What was loaded, or why nothing was."""


class Plan(NamedTuple):
    """How a matmul runs: in one fused kernel, or as a dequantize and a dense matmul."""

    backend: str
    fused: bool
    kernel: LinearKernel


plans: dict[Hashable, LinearKernel] = {}
"""Planned matmuls by call signature. They depend on the choice of backend, which clears them."""

_forced = os.environ.get("KBIT_BACKEND") or None
_statuses: dict[str, Status] = {}
_warned: set[str] = set()
_loading = threading.RLock()


def status(name: str) -> Status:
    """Load a backend on first use. Triton and NVRTC are not imported before that."""
    if name not in _statuses:
        if name not in BACKENDS:
            raise ValueError(f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
        with _loading:
            try:
                backend = cast(Backend, importlib.import_module(f"kbit.kernels.{name}"))
                _statuses[name] = Status(backend, backend.load())
            except (BackendUnavailableError, ImportError, OSError) as error:
                _statuses[name] = Status(None, str(error))
    return _statuses[name]


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run all operations in the block, in every thread, on one backend.

    `name` is `"cuda"`, `"triton"`, `"cpu"` or `"reference"`. If that backend cannot serve a
    tensor, the call raises. The environment variable `KBIT_BACKEND` does this for a whole process.
    """
    global _forced
    _require(name)
    previous, _forced = _forced, name
    plans.clear()
    try:
        yield
    finally:
        _forced = previous
        plans.clear()


def _require(name: str) -> Backend:
    backend, detail = status(name)
    if backend is None:
        raise BackendUnavailableError(f"the {name} backend is unavailable: {detail}")
    return backend


def pick(device: torch.device, bits: int) -> tuple[str, Backend]:
    """The best backend for codes of this width on this device."""
    if _forced and not _require(_forced).runs_on(device):
        raise BackendUnavailableError(f"the {_forced} backend was forced, but cannot use {device}")
    for name in (_forced,) if _forced else _PREFERENCE.get(device.type, ()):
        backend, detail = status(name)
        if backend is None and name not in _warned:
            _warned.add(name)
            message = f"kbit's {name} backend is unavailable, so a slower one runs: {detail}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        if backend is not None and backend.runs_on(device) and bits in backend.BITS:
            return name, backend
    return "reference", _require("reference")


def quantize(
    values: Tensor, encoder: Encoder, block_size: int, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if not values.numel():
        return values.new_empty(0, dtype=torch.uint8), values.new_empty(0, dtype=torch.float32)
    if values.dtype not in KERNEL_TYPES:
        values = values.float()
    _, backend = pick(values.device, encoder.bits)
    return backend.quantize(values.contiguous().view(-1), encoder, block_size, scales)


def dequantize(weight: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    if not weight.numel():
        return weight.codes.new_empty(weight.shape, dtype=dtype)
    _, backend = pick(weight.device, weight.format.bits)
    if dtype not in KERNEL_TYPES:
        return backend.dequantize(weight, torch.float32).to(dtype)
    return backend.dequantize(weight, dtype)


def dense_dtype(x: Tensor) -> torch.dtype:
    """The dtype for a dense matmul with `x`. On AVX2, 16-bit ones are six times slower."""
    return torch.promote_types(x.dtype, torch.float32) if x.device.type == "cpu" else x.dtype


def plan_linear(x: Tensor, weight: QuantizedTensor) -> Plan:
    name, backend = pick(x.device, weight.format.bits)
    fusable = x.dtype in KERNEL_TYPES and x.numel() and weight.numel()
    if fusable and (kernel := backend.plan_linear(x, weight)):
        return Plan(name, True, kernel)
    return Plan(name, False, _plan_dense(layout_of(weight), dense_dtype(x)))


def _plan_dense(layout: Layout, dtype: torch.dtype) -> LinearKernel:
    def kernel(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        weight = dequantize(assemble(layout, parts, dtype), dtype)
        bias = None if bias is None else bias.to(dtype)
        return torch.nn.functional.linear(x.to(dtype), weight, bias).to(x.dtype)

    return kernel
