"""Choose the 8-bit codes of nested scales.

For ordinary weights this is bitsandbytes' rule: subtract the mean and take the nearest codes. With
scales of very different sizes that rule gives negative, infinite or wildly wrong scales, so each
step has a safeguard. None of them changes how a file is decoded.
"""

import torch
from torch import Tensor

from kbit.formats import codebooks
from kbit.formats.encoder import encoder_for
from kbit.formats.format import SCALES_PER_OUTER
from kbit.formats.tensor import Layout
from kbit.kernels import dispatch
from kbit.kernels.interface import NESTING_TOLERANCE

_FLOAT32_MAX = torch.finfo(torch.float32).max


def nest_scales(scales: Tensor, dtype: torch.dtype) -> tuple[list[Tensor], Tensor | None]:
    """The four parts that store `scales`, and the scales to encode again with, if any differ."""
    if not (scales.is_cuda and torch.cuda.is_current_stream_capturing()):
        parts, stored_well = _about_the_mean(scales, min(torch.finfo(dtype).max, _FLOAT32_MAX))
        if stored_well:
            return parts, None
        if not scales.isfinite().all():
            raise ValueError("nested scales cannot hold a NaN or an infinity; use plain scales")

    # A few huge scales can drag the mean far above all others.
    codes, *tables = encode_nested(scales, _mean(scales).minimum(4 * _geometric_mean(scales)))
    decoded = _decode(codes, *tables)
    # The table ascends, so the next code gives the next scale.
    too_small = (decoded < scales / 2) & (codes < 255)
    overflows = decoded.to(dtype).isinf() & (codes > 0)
    codes = codes + too_small.to(torch.uint8) - overflows.to(torch.uint8)
    decoded = _decode(codes, *tables)
    is_off = (decoded / scales - 1).abs() > NESTING_TOLERANCE
    return [codes, *tables], decoded.where(is_off, scales)


def encode_nested(scales: Tensor, offset: Tensor) -> list[Tensor]:
    encoder = encoder_for(codebooks.dynamic(), scales.device)
    codes, outer = dispatch.quantize(scales - offset, encoder, SCALES_PER_OUTER)
    return [codes, outer, encoder.codebook.clone(), offset]


def _decode(codes: Tensor, outer: Tensor, codebook: Tensor, offset: Tensor) -> Tensor:
    layout = Layout("dynamic8", SCALES_PER_OUTER, False, codes.shape)
    decoded: Tensor = torch.ops.kbit.dequantize([codes, outer, codebook], *layout, torch.float32)
    return decoded.add_(offset)


def _about_the_mean(scales: Tensor, limit: float) -> tuple[list[Tensor], Tensor]:
    """As `Backend.nest` defines it."""
    if fused := dispatch.nest(scales, encoder_for(codebooks.dynamic(), scales.device), limit):
        return fused
    parts = encode_nested(scales, _mean(scales))
    decoded = _decode(*parts)
    is_close = (decoded - scales).abs() <= NESTING_TOLERANCE * scales
    return parts, (is_close & (decoded <= limit)).all()


def _mean(scales: Tensor) -> Tensor:
    # A float64 sum does not overflow, and rounds to the same float32 on each device that has one.
    total = scales.sum(0, keepdim=True, dtype=torch.float32 if scales.is_mps else torch.float64)
    return total.div_(max(len(scales), 1)).float()


def _geometric_mean(scales: Tensor) -> Tensor:
    """Of those that are not zero. A float's bits are close to its logarithm, and sum exactly."""
    sample = scales[:: len(scales) >> 12 | 1]  # an odd step, so as to meet every column
    mean_bits = sample.view(torch.int32).sum() // sample.count_nonzero().clamp_min(1)
    return mean_bits.to(torch.int32).view(torch.float32)
