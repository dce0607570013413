"""What the Triton kernels share: reading a weight's parts, and how a kernel is launched."""

import contextlib
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.format import SCALES_PER_OUTER
from kbit.formats.tensor import PART_NAMES
from kbit.kernels.interface import BackendUnavailableError

INTERPRETED = triton.knobs.runtime.interpret  # as it stands when kernels are defined

_SCALES_PER_OUTER = tl.constexpr(SCALES_PER_OUTER)


@triton.jit
def load_scales(
    scales: tl.tensor,
    outer_scales: tl.tensor,
    scale_codebook: tl.tensor,
    scale_offset: tl.tensor,
    block: tl.tensor,
) -> tl.tensor:
    """The float32 scales of the given blocks, which must exist."""
    scale = tl.load(scales + block)
    if outer_scales is not None:
        outer = tl.load(outer_scales + block // _SCALES_PER_OUTER)
        scale = tl.load(scale_codebook + scale.to(tl.int32)) * outer + tl.load(scale_offset)
    return scale


@triton.jit
def decode(packed: tl.tensor, codebook: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Unscaled values for a tile of bytes. The last axis grows by the codes in a byte."""
    codes = packed.to(tl.int32)
    if BITS == 4:
        codes = tl.interleave(codes >> 4, codes & 15)
    return tl.load(codebook + codes)


def part_arguments(weight: QuantizedTensor) -> list[Tensor | None]:
    return [getattr(weight, name) for name in PART_NAMES]


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **options: Any) -> None:
    """Run `kernel` on its first argument's device. Unfused arithmetic keeps decoding bit-exact."""
    if INTERPRETED and first.dtype == torch.bfloat16:
        raise BackendUnavailableError("Triton's interpreter computes wrong bfloat16 results")
    with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
        kernel[grid](first, *args, enable_fp_fusion=False, **options)
