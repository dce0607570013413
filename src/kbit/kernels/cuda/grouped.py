"""The grouped matmul for few tokens: few_rows.cu, with thread blocks for each row and expert."""

import struct
from collections.abc import Sequence
from operator import mod

from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.kernels.cuda import few_rows
from kbit.kernels.cuda.driver import properties
from kbit.kernels.cuda.launcher import launcher
from kbit.kernels.cuda.linear import can_fuse
from kbit.kernels.cuda.weight import alignments, linear_args, realigned
from kbit.kernels.interface import GroupedKernel, Grouping
from kbit.kernels.memory import address_of

_ROUTING = struct.Struct("Q2q")


def plan_grouped(x: Tensor, weight: QuantizedTensor, how: Grouping) -> GroupedKernel | None:
    """Each pair reads its expert's weight, so it declines where experts have several."""
    if how.backward or how.pairs > how.experts or not can_fuse(x, weight):
        return None
    shape, device = (weight.shape[0] // how.experts, weight.shape[1]), x.device.index
    chosen = few_rows.for_pairs(how.pairs, shape, weight.format, x.dtype, properties(device))
    if chosen is None:
        return None
    launch, (pack, sizes) = launcher(chosen, device), linear_args(weight, 1)
    fixed, aligned_to = (how.experts, how.pairs // len(x)), alignments(shape[1], weight.format)

    def kernel(
        x: Tensor, ids: Tensor, parts: Sequence[Tensor], bias: Tensor | None, out: Tensor
    ) -> None:
        x_at, parts_at = address_of(x), [*map(address_of, parts)]
        if x_at % 16 or any(map(mod, parts_at, aligned_to)):
            return kernel(x.clone(), ids, realigned(parts, aligned_to), bias, out)
        args = pack(x_at, 0 if bias is None else address_of(bias), address_of(out), *parts_at)
        return launch(args + sizes + _ROUTING.pack(address_of(ids), *fixed))

    return kernel
