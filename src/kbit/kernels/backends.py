"""The one place that loads backends, picks among them, and replaces one whose kernel fails."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import torch

from kbit._extras import require
from kbit.kernels import failures
from kbit.kernels.failures import Site
from kbit.kernels.interface import (
    OFFERED_WITH,
    Backend,
    BackendUnavailableError,
    KernelError,
    Kind,
    require_gpu,
)

BACKENDS = ("cuda", "triton", "cpu", "reference")
_PREFERENCE = {"cuda": ("cuda", "triton"), "cpu": ("cpu",)}
_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])


class Status(NamedTuple):
    backend: Backend | None
    detail: str
    """What was loaded, or why nothing was."""


plans: dict[Hashable, Any] = {}
"""Planned kernels by call signature. They depend on the choice of backend, which clears them."""

_forced = os.environ.get("KBIT_BACKEND") or None
# Blocks of `use_backend` in several threads can end in any order.
_open_blocks: dict[object, str | None] = {None: _forced}
_switching = threading.Lock()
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
                backend = _import_backend(name)
                _statuses[name] = Status(backend, backend.load())
            except (BackendUnavailableError, ImportError, OSError) as error:
                _statuses[name] = Status(None, str(error))
    return _statuses[name]


def _is_foreign(name: str) -> bool:
    """PyTorch calls AMD's GPUs "cuda" too."""
    return name == "cuda" and bool(torch.version.hip)


def _import_backend(name: str) -> Backend:
    if _is_foreign(name):
        raise BackendUnavailableError("it needs an NVIDIA GPU")
    try:
        return cast(Backend, require(f"kbit.kernels.{name}"))
    except ImportError:
        if name in _PREFERENCE["cuda"]:
            require_gpu()  # without one, installing more would not help
        raise


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Within a `with` block, run kbit's operations on one backend, in every thread.

    An operation that the backend lacks goes to the next one for that device. `KBIT_BACKEND` does
    the same for a whole process.

    Args:
        name: `"cuda"`, `"triton"`, `"cpu"`, or `"reference"` for plain PyTorch.

    Raises:
        ValueError: The name is unknown.
        BackendUnavailableError: The backend cannot run here, or an operation in the block gets a
            tensor on a device that it cannot use.
    """
    _require(name)
    with _switching:
        _open_blocks[block := object()] = name
        _force_newest()
    try:
        yield
    finally:
        with _switching:
            del _open_blocks[block]
            _force_newest()


def forced() -> str | None:
    return _forced


def _force_newest() -> None:
    global _forced
    _forced = [*_open_blocks.values()][-1]
    plans.clear()


def _require(name: str) -> Backend:
    backend, detail = status(name)
    if backend is None:
        raise BackendUnavailableError(f"the {name} backend is unavailable: {detail}")
    return backend


def candidates(operation: str, device: torch.device, codes: Kind) -> Iterator[tuple[str, Backend]]:
    """The backends that have this operation for this kind of codes, best first."""
    names: tuple[str, ...] = (*_PREFERENCE.get(device.type, ()), "reference")
    if _forced:
        if not _require(_forced).runs_on(device):
            raise BackendUnavailableError(
                f"the {_forced} backend is forced but cannot use {device}"
            )
        names = names[names.index(_forced) :] if _forced in names else (_forced, "reference")
    for name in names:
        backend, detail = status(name)
        if backend is None and name not in _warned and not _is_foreign(name):
            _warned.add(name)
            message = f"kbit's {name} backend is unavailable, so a slower one runs: {detail}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        if backend is None or Site(name, operation, codes, device) in failures.causes:
            continue
        offered = backend.OFFERS.get(OFFERED_WITH.get(operation, operation), ())
        if codes in offered and backend.runs_on(device):
            yield name, backend


def pick(operation: str, device: torch.device, codes: Kind) -> tuple[str, Backend]:
    return next(candidates(operation, device, codes))


def serving(operation: str, device: torch.device, codes: Kind) -> list[tuple[Site, Backend]]:
    """The `candidates`, remembered."""
    key = operation, device, codes
    if (found := plans.get(key)) is None:
        offering = candidates(operation, device, codes)
        found = [(Site(name, operation, codes, device), backend) for name, backend in offering]
        plans[key] = found
    return found


def retire(site: Site, error: KernelError) -> None:
    try:
        failures.record(site, error)
    finally:  # its warning may be an error
        plans.clear()


def first_result(
    offering: Iterable[tuple[Site, Backend]], *arguments: Any
) -> tuple[Site, Any] | None:
    """The result of the first backend that neither declines nor fails."""
    for site, backend in offering:
        try:
            result = getattr(backend, site.operation)(*arguments)
        except KernelError as error:
            retire(site, error)
        else:
            if result is not None or site.operation == "update":
                return site, result
    return None


def call_first(operation: str, device: torch.device, codes: Kind | None, *arguments: Any) -> Any:
    """The reference takes any call that is left, and with `codes` of None it alone is asked."""
    if codes is None:
        return getattr(_require("reference"), operation)(*arguments)
    found = first_result(serving(operation, device, codes), *arguments)
    return found and found[1]


def guarded(site: Site, kernel: _Kernel, replan: Callable[..., _Kernel]) -> _Kernel:
    """A planned GPU kernel can fail in any call. `replan` then gets the arguments of that."""
    if site.backend not in _PREFERENCE["cuda"]:
        return kernel

    def run(*arguments: Any) -> Any:
        nonlocal kernel
        try:
            return kernel(*arguments)
        except KernelError as error:
            retire(site, error)
        kernel = replan(*arguments)
        return kernel(*arguments)

    return cast(_Kernel, run)
