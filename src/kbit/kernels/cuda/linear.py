"""The fused matmul of 16-bit floats with a quantized weight."""

from collections.abc import Callable, Sequence
from operator import mod

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.kernels.cuda import few_rows, many_rows, persistent
from kbit.kernels.cuda.driver import properties
from kbit.kernels.cuda.launcher import Kernel, allocator, launcher
from kbit.kernels.cuda.tensor_maps import ALIGNMENT, mapper
from kbit.kernels.cuda.weight import alignments, can_read, linear_args, realigned
from kbit.kernels.interface import LinearKernel
from kbit.kernels.memory import address_of


def can_fuse(x: Tensor, weight: QuantizedTensor) -> bool:
    has_bfloat16 = properties(x.device.index).architecture >= 80
    is_native = x.dtype == torch.float16 or (x.dtype == torch.bfloat16 and has_bfloat16)
    return is_native and can_read(weight.shape[1], weight.format)


def plan_linear(x: Tensor, weight: QuantizedTensor) -> LinearKernel | None:
    if not can_fuse(x, weight):
        return None
    rows, device = x.numel() // weight.shape[1], x.device.index
    case = rows, weight.shape, weight.format, x.dtype, properties(device)
    chosen = persistent.choose(*case) or many_rows.choose(*case) or few_rows.choose(*case)
    if chosen is None:
        return None
    launch, (pack, sizes) = launcher(chosen, device), linear_args(weight, rows)
    maps = None
    if chosen.name != "few_rows":
        maps = _tensor_maps(chosen, rows, weight.shape, device)
        sizes += bytes(ALIGNMENT)  # the driver reads the struct's padding too
    new_output = allocator((*x.shape[:-1], weight.shape[0]), x.dtype, device)
    aligned_to = alignments(weight.shape[1], weight.format)

    def kernel(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        x_at, parts_at = address_of(x), [*map(address_of, parts)]
        if x_at % 16 or any(map(mod, parts_at, aligned_to)):
            return kernel(x.clone(), realigned(parts, aligned_to), bias)
        y_at = (y := new_output()).data_ptr()
        args = pack(x_at, 0 if bias is None else address_of(bias), y_at, *parts_at) + sizes
        launch(maps(x_at, parts_at[0], y_at) + args if maps else args)
        return y

    return kernel


def _tensor_maps(
    kernel: Kernel, rows: int, shape: Sequence[int], device: int
) -> Callable[[int, int, int], bytes]:
    """A function from the addresses of x, the codes and y to what precedes the kernel's `Args`."""
    x_map, codes_map = many_rows.mappers(kernel, rows, shape, device)
    if kernel.name == "many_rows":
        return lambda x, codes, _: x_map(x) + codes_map(codes)
    y_map = mapper(device, (rows, shape[0]), (64, 64), 2)
    return lambda x, codes, y: x_map(x) + codes_map(codes) + y_map(y)
