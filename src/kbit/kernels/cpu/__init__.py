"""The C++ core, built at install time from csrc/. Argument blocks follow csrc/api.h."""

import functools
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.codebooks import Encoder
from kbit.formats.packing import ceil_div, packed_size
from kbit.kernels.cpu import library
from kbit.kernels.interface import KERNEL_TYPES, DequantizeKernel, LinearKernel, linear_args

BITS = dict.fromkeys(("quantize", "plan_dequantize", "plan_linear"), (4,))

# Where PyTorch has wider vectors than the core, its dense matmul wins at many rows.
_MAX_ROWS_IF_NARROWER = 32
_address = Tensor.data_ptr


@functools.cache
def _best() -> tuple[str, library.Kernels]:
    return next(iter(library.available().items()))


def load() -> str:
    return _best()[0]


def runs_on(device: torch.device) -> bool:
    return device.type == "cpu"


def _check(succeeded: bool) -> None:
    if not succeeded:
        raise MemoryError("kbit's CPU kernel could not get memory or threads")


def quantize(
    values: Tensor, encoder: Encoder, block_size: int, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    count, find_scales = len(values), scales is None
    codes = values.new_empty(packed_size(count, encoder.bits), dtype=torch.uint8)
    if scales is None:
        scales = values.new_empty(ceil_div(count, block_size), dtype=torch.float32)
    addresses = map(_address, (values, codes, scales, encoder.boundaries, encoder.order))
    sizes = block_size, count, find_scales, KERNEL_TYPES.index(values.dtype)
    _check(_best()[1].quantize(struct.pack("5Q4q", *addresses, *sizes)))
    return codes, scales


def plan_dequantize(weight: QuantizedTensor, dtype: torch.dtype) -> DequantizeKernel:
    shape, pack = weight.shape, struct.Struct("7Q3q" if weight.format.nested else "4Q24x3q").pack
    sizes = weight.format.block_size.bit_length() - 1, weight.numel(), KERNEL_TYPES.index(dtype)

    def kernel(parts: Sequence[Tensor]) -> Tensor:
        out = parts[0].new_empty(shape, dtype=dtype)
        _check(_best()[1].dequantize(pack(_address(out), *map(_address, parts), *sizes)))
        return out

    return kernel


def plan_linear(x: Tensor, weight: QuantizedTensor) -> LinearKernel | None:
    height, width = weight.shape
    rows = x.numel() // width
    instruction_set, kernels = _best()
    narrower = instruction_set != torch.backends.cpu.get_cpu_capability().lower()
    if width % 32 or (narrower and rows > _MAX_ROWS_IF_NARROWER):
        return None
    pack, sizes = linear_args(weight, rows)
    sizes += struct.pack("q", KERNEL_TYPES.index(x.dtype))
    out_shape, linear = (*x.shape[:-1], height), kernels.linear

    def kernel(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        y = x.new_empty(out_shape)
        bias_at = 0 if bias is None else _address(bias)
        _check(linear(pack(_address(x), bias_at, _address(y), *map(_address, parts)) + sizes))
        return y

    return kernel
