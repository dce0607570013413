"""Choose the 8-bit codes of nested scales.

For ordinary weights this is bitsandbytes' rule: subtract the mean and take the nearest codes. With
scales of very different sizes that rule gives negative, infinite or wildly wrong scales, so each
step has a safeguard. None of them changes how a file is decoded.
"""

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor, codebooks
from kbit.formats.encoder import encoder_for
from kbit.formats.format import SCALES_PER_OUTER
from kbit.kernels import dispatch

_TOLERANCE = 1 / 16  # how far off a stored scale may be before its block is encoded again


def nest_scales(scales: Tensor, dtype: torch.dtype) -> tuple[list[Tensor], Tensor | None]:
    """The four parts that store `scales`, and the scales to encode again with, if any differ."""
    encoder = encoder_for(codebooks.dynamic(), scales.device)
    offset = _offset(scales)
    codes, outer = dispatch.quantize(scales - offset, encoder, SCALES_PER_OUTER)
    tables = outer, encoder.codebook.clone(), offset
    decoded = _decode(codes, *tables)
    if not (scales.is_cuda and torch.cuda.is_current_stream_capturing()):
        if _stored_well(decoded, scales, dtype):
            return [codes, *tables], None
        if not scales.isfinite().all():
            raise ValueError("nested scales cannot hold a NaN or an infinity; use plain scales")

    # The table ascends, so the next code gives the next scale.
    too_small = (decoded < scales / 2) & (codes < 255)
    overflows = decoded.to(dtype).isinf() & (codes > 0)
    codes = codes + too_small.to(torch.uint8) - overflows.to(torch.uint8)
    decoded = _decode(codes, *tables)
    return [codes, *tables], decoded.where((decoded / scales - 1).abs() > _TOLERANCE, scales)


def _decode(codes: Tensor, outer: Tensor, codebook: Tensor, offset: Tensor) -> Tensor:
    format = Format("dynamic8", SCALES_PER_OUTER)
    stored = QuantizedTensor(format, codes.shape, torch.float32, codes, outer, codebook)
    return stored.dequantize().add_(offset)


def _stored_well(decoded: Tensor, scales: Tensor, dtype: torch.dtype) -> bool:
    if not len(scales):
        return True
    least, most, largest = torch.stack([*(decoded / scales).aminmax(), decoded.max()]).tolist()
    return bool(
        1 - _TOLERANCE <= least <= most <= 1 + _TOLERANCE and largest <= torch.finfo(dtype).max
    )


def _offset(scales: Tensor) -> Tensor:
    """The mean scale, unless a few huge ones drag it far above the geometric mean."""
    # A float64 sum does not overflow, and rounds to the same float32 on each device that has one.
    total = scales.sum(dtype=torch.float32 if scales.is_mps else torch.float64)
    # A float's bits are close to its logarithm, and their sum is exact.
    sample = scales[:: len(scales) >> 12 | 1]  # an odd step, so as to meet every column
    mean_bits = sample.view(torch.int32).sum() // sample.count_nonzero().clamp_min(1)
    typical = mean_bits.to(torch.int32).view(torch.float32)
    return torch.minimum((total / max(len(scales), 1)).float(), 4 * typical).reshape(1)
