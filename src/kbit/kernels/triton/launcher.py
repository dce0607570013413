"""Launch Triton kernels without the argument analysis that their wrapper repeats on each call."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from kbit._torch import current_gpu, current_stream
from kbit.kernels import gpu
from kbit.kernels.interface import BackendUnavailableError, failure
from kbit.kernels.memory import address_of
from kbit.kernels.triton.cache import despite_cache

INTERPRETED = triton.knobs.runtime.interpret  # as it stands when kernels are defined

_DEFAULT_STAGES = 3
_MAX_LAUNCHERS = 4096
launchers: dict[object, Callable[..., None]] = {}


def launch_jit(
    kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **options: Any
) -> Any:
    """Run `kernel` on its first argument's device. Unfused arithmetic keeps decoding bit-exact."""
    if INTERPRETED and first.dtype == torch.bfloat16:
        raise BackendUnavailableError("Triton's interpreter computes wrong bfloat16 results")
    options["enable_fp_fusion"] = False
    if not (architecture := gpu.architecture(first.device)):
        options.pop("maxnreg", None)  # only NVIDIA's compiler knows it
    elif gpu.forced_architecture():
        options["arch"] = f"sm{architecture}"
    try:
        with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
            return _fitted(kernel[grid], first, *args, **options)
    except Exception as error:  # Triton's compilers and drivers raise all kinds
        raise _failure(kernel, error) from error


def _fitted(run: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Each stage of a loop's pipeline takes shared memory, so a small GPU gets fewer."""
    try:
        return despite_cache(run, *args, **options)
    except triton.OutOfResources:
        if (stages := options.get("num_stages", _DEFAULT_STAGES)) == 1:
            raise
    return _fitted(run, *args, **options | {"num_stages": stages - 1})


def _failure(kernel: Any, error: Exception) -> RuntimeError:
    cause: BaseException = error
    while cause.__cause__:  # the outer ones only quote the source
        cause = cause.__cause__
    return failure(f"{kernel.__name__}: {type(cause).__name__}: {cause}")


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    tensors: Sequence[Tensor | None],
    *sizes: float,
    varying: Sequence[Any] = (),
    **options: Any,
) -> None:
    """Run a kernel whose arguments are tensors, then numbers, then `varying`, then constants."""
    dtypes = tuple([None if tensor is None else tensor.dtype for tensor in tensors])
    key = (id(kernel), grid, dtypes, sizes, *options.items())
    run = launchers.get(key) or keep(key, planned(kernel, grid, dtypes, *sizes, **options))
    run(*tensors, varying=varying)


def tile_for(size: int) -> int:
    """The least power of two that holds it. Triton's own function takes microseconds."""
    return 1 << (size - 1).bit_length()


def keep(key: object, run: Callable[..., None]) -> Callable[..., None]:
    if len(launchers) >= _MAX_LAUNCHERS:
        launchers.clear()
    launchers[key] = run
    return run


def planned(
    kernel: Any,
    grid: tuple[int, ...],
    dtypes: Sequence[torch.dtype | None],
    *sizes: float,
    **options: Any,
) -> Callable[..., None]:
    """A launcher that takes the leading tensor arguments, with all others fixed.

    The tensors' memory is read as `dtypes`. Those that are left out at the end are None. Floats
    that come after `sizes` can be given in each call, as `varying`.
    """
    constants = [options[name] for name in kernel.arg_names if name in options]
    runners: dict[tuple[Any, ...], Any] = {}
    x, y, z = (*grid, 1, 1)[:3]

    def run(first: Tensor, *others: Tensor | None, varying: Sequence[Any] = ()) -> None:
        tensors = (first, *others, *[None] * (len(dtypes) - 1 - len(others)))
        addresses = [None if t is None else t.data_ptr() or address_of(t) for t in tensors]
        # Triton compiles for each device and pattern of alignments.
        key = (device := first.get_device(), *[address and address % 16 for address in addresses])
        if (runner := runners.get(key)) and device == current_gpu():
            start, _, fixed = runner
            try:
                stream = current_stream(device)
                start(x, y, z, stream, *fixed, *addresses, *sizes, *varying, *constants)
            except RuntimeError as error:
                raise _failure(kernel, error) from error
            return
        typed = [
            tensor
            if tensor is None or tensor.dtype == dtype
            else tensor.view(-1).view(dtype or tensor.dtype)
            for tensor, dtype in zip(tensors, dtypes, strict=True)
        ]
        compiled = launch_jit(kernel, grid, *typed, *sizes, *varying, **options)  # type: ignore[arg-type]
        if compiled:  # as PyTorch's compiler calls it: without the hooks of Triton's profiler
            fixed = compiled.function, compiled.packed_metadata, None, None, None
            runners[key] = compiled.run, compiled, fixed

    return run
