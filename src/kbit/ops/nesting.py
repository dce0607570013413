"""Choose the 8-bit codes of nested scales.

For ordinary weights this is bitsandbytes' rule: subtract the mean and take the nearest codes. With
scales of very different sizes that rule gives negative, infinite or wildly wrong scales, so each
step has a safeguard. None of them changes how a file is decoded.
"""

import torch
from torch import Tensor

from kbit.formats import codebooks
from kbit.formats.format import SCALES_PER_OUTER
from kbit.formats.scales import decode_nested
from kbit.kernels import dispatch


def nest_scales(scales: Tensor, dtype: torch.dtype) -> tuple[list[Tensor], Tensor]:
    """The four parts that store `scales`, and the scales to encode the values with."""
    capturing = scales.is_cuda and torch.cuda.is_current_stream_capturing()
    if not capturing and not scales.isfinite().all():
        raise ValueError("nested scales cannot hold a NaN or an infinity; use plain scales")
    encoder = codebooks.encoder_for(codebooks.dynamic(), scales.device)
    offset = _offset(scales)
    codes, outer = dispatch.quantize(scales - offset, encoder, SCALES_PER_OUTER)

    # The table ascends, so the next code gives the next scale.
    decoded = decode_nested(codes, outer, encoder.codebook, offset)
    too_small = (decoded < scales / 2) & (codes < 255)
    overflows = decoded.to(dtype).isinf() & (codes > 0)
    codes = codes + too_small.to(torch.uint8) - overflows.to(torch.uint8)

    # A block whose scale is stored badly takes codes that suit the stored scale.
    decoded = decode_nested(codes, outer, encoder.codebook, offset)
    encode_with = torch.where((decoded - scales).abs() > scales / 16, decoded, scales)
    return [codes, outer, encoder.codebook.clone(), offset], encode_with


def _offset(scales: Tensor) -> Tensor:
    """The mean scale, unless a few huge ones drag it far above the geometric mean."""
    # Sums in float64 do not overflow, and round to the same float32 on each device that has them.
    wide = scales.float() if scales.is_mps else scales.double()
    used = wide > 0
    typical = (wide.where(used, 1).log().sum() / used.sum().clamp_min(1)).exp()
    return torch.minimum(wide.sum() / max(len(wide), 1), 4 * typical).float().reshape(1)
