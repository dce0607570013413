"""Launch Triton kernels, directly or through a plan that skips most of the per-call work."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from kbit.kernels.interface import BackendUnavailableError

INTERPRETED = triton.knobs.runtime.interpret  # as it stands when kernels are defined


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **options: Any) -> Any:
    """Run `kernel` on its first argument's device. Unfused arithmetic keeps decoding bit-exact."""
    if INTERPRETED and first.dtype == torch.bfloat16:
        raise BackendUnavailableError("Triton's interpreter computes wrong bfloat16 results")
    with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
        return kernel[grid](first, *args, enable_fp_fusion=False, **options)


def planned(
    kernel: Any, grid: tuple[int, ...], dtypes: Sequence[torch.dtype], *sizes: float, **options: Any
) -> Callable[..., None]:
    """`launch`, with all but the leading tensor arguments fixed, at a third of the cost per call.

    The tensors' memory is read as `dtypes`. Those that are left out at the end are None.
    """
    names = kernel.arg_names[len(dtypes) + len(sizes) :]
    constants = (*sizes, *(options[name] for name in names))
    runners: dict[tuple[object, ...], Any] = {}

    def run(*tensors: Tensor | None) -> None:
        tensors += (None,) * (len(dtypes) - len(tensors))
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        # Triton compiles for each pattern of alignments.
        key = tuple([address and address % 16 for address in addresses])
        runner, first = runners.get(key), tensors[0]
        assert first is not None
        if runner and first.get_device() == torch._C._cuda_getDevice():
            runner(*addresses, *constants)
            return
        typed = [
            tensor if tensor is None or tensor.dtype == dtype else tensor.view(-1).view(dtype)
            for tensor, dtype in zip(tensors, dtypes, strict=True)
        ]
        compiled = launch(kernel, grid, *typed, *sizes, **options)  # type: ignore[arg-type]
        if compiled:
            runners[key] = compiled[(*grid, 1, 1)[:3]]

    return run
