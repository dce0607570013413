"""The matmuls of a fused block that share an input, as one launch of few_rows.cu."""

import functools
import struct

from torch import Tensor

from kbit.formats.tensor import assemble
from kbit.kernels.cuda import few_rows
from kbit.kernels.cuda.driver import properties
from kbit.kernels.cuda.launcher import launcher
from kbit.kernels.cuda.linear import can_fuse
from kbit.kernels.cuda.weight import linear_args
from kbit.kernels.memory import address_of
from kbit.kernels.steps import Project, Run, Step

_FOLLOWING_BYTES = 2**22
_MOST_ROWS = 16  # beyond these, many_rows.cu gains more than a shared launch does


def plan_step(step: Step) -> Run | None:
    if not isinstance(step, Project) or len(x := step.x) > _MOST_ROWS:
        return None
    args, formats = b"", set()
    for (spec, parts, bias), out in zip(step.matrices, step.outs, strict=True):
        if spec is None or address_of(parts[0]) % 16:
            return None
        if not can_fuse(x, weight := assemble(spec, parts, x.dtype)):
            return None
        pack, sizes = linear_args(weight, len(x))
        addresses = address_of(x), 0 if bias is None else address_of(bias), address_of(out)
        args += pack(*addresses, *map(address_of, parts)) + sizes
        formats.add(weight.format)
    heights, device = [out.shape[1] for out in step.outs], x.device.index
    case = len(x), (sum(heights), x.shape[1]), formats.pop(), x.dtype, properties(device)
    if formats or (kernel := few_rows.choose(*case)) is None:
        return None
    kernel = few_rows.for_step(kernel, heights)
    return functools.partial(launcher(kernel, device), args + _hint(step.following, kernel.grid[0]))


def _hint(following: Tensor | None, blocks: int) -> bytes:
    if following is None or address_of(following) % 16:
        return bytes(16)
    share = min(following.nbytes, _FOLLOWING_BYTES) // (128 * blocks) * 128
    return struct.pack("Qq", address_of(following), share)
