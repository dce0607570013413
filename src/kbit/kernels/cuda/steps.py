"""The matmuls of a fused block that share an input, as one launch."""

import functools
import struct
from operator import mod

from torch import Tensor

from kbit.formats.tensor import assemble
from kbit.kernels.cuda import few_rows, many_rows
from kbit.kernels.cuda.driver import properties
from kbit.kernels.cuda.launcher import Kernel, launcher
from kbit.kernels.cuda.linear import can_fuse
from kbit.kernels.cuda.tensor_maps import ALIGNMENT
from kbit.kernels.cuda.weight import alignments, linear_args
from kbit.kernels.memory import address_of
from kbit.kernels.steps import Project, Run, Step

_FOLLOWING_BYTES = 2**22
_FEW_ROWS = 16  # up to these, few_rows.cu does more of its work while the previous kernel runs


def plan_step(step: Step) -> Run | None:
    if not isinstance(step, Project):
        return None
    x, args, formats = step.x, b"", set()
    for (spec, parts, bias), out in zip(step.matrices, step.outs, strict=True):
        if spec is None or not can_fuse(x, weight := assemble(spec, parts, x.dtype)):
            return None
        if any(map(mod, map(address_of, parts), alignments(x.shape[1], weight.format))):
            return None
        pack, sizes = linear_args(weight, len(x))
        addresses = address_of(x), 0 if bias is None else address_of(bias), address_of(out)
        args += pack(*addresses, *map(address_of, parts)) + sizes
        formats.add(weight.format)
    heights, device = [out.shape[1] for out in step.outs], x.device.index
    case = len(x), (sum(heights), x.shape[1]), formats.pop(), x.dtype, properties(device)
    if formats:
        return None
    if len(x) > _FEW_ROWS and (kernel := many_rows.choose(*case)):
        kernel = many_rows.for_step(kernel, heights)
        args = _tensor_maps(kernel, step) + args + bytes(ALIGNMENT)
    elif kernel := few_rows.choose(*case):
        kernel = few_rows.for_step(kernel, heights)
        args += _hint(step.following, kernel.grid[0])
    return kernel and functools.partial(launcher(kernel, device), args)


def _tensor_maps(kernel: Kernel, step: Project) -> bytes:
    codes = b""
    for matrix in step.matrices:
        x_map, codes_map = many_rows.mappers(kernel, len(step.x), matrix.shape, step.x.device.index)
        codes += codes_map(address_of(matrix.parts[0]))
    return x_map(address_of(step.x)) + codes


def _hint(following: Tensor | None, blocks: int) -> bytes:
    if following is None or address_of(following) % 16:
        return bytes(16)
    share = min(following.nbytes, _FOLLOWING_BYTES) // (128 * blocks) * 128
    return struct.pack("Qq", address_of(following), share)
