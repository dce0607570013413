"""Scale encodings: plain float32, or nested 8-bit codes with float32 scales of their own."""

import torch
from torch import Tensor

from kbit.formats.format import SCALES_PER_OUTER
from kbit.formats.tensor import QuantizedTensor


def decode_nested(codes: Tensor, outer_scales: Tensor, codebook: Tensor, offset: Tensor) -> Tensor:
    """Float32 scales. The product is rounded before the sum; a kernel must not fuse the two."""
    values = codebook.index_select(0, codes.to(torch.int32))
    groups = torch.nn.functional.pad(values, (0, -len(codes) % SCALES_PER_OUTER))
    return (groups.view(-1, SCALES_PER_OUTER) * outer_scales[:, None] + offset).view(-1)[
        : len(codes)
    ]


def block_scales(tensor: QuantizedTensor, blocks: Tensor | None = None) -> Tensor:
    """The float32 scale of each block, or of those at the flat indices `blocks`."""
    outer, codebook, offset = tensor.outer_scales, tensor.scale_codebook, tensor.scale_offset
    stored = tensor.scales if blocks is None else tensor.scales.index_select(0, blocks)
    if outer is None or codebook is None or offset is None:
        return stored
    if blocks is None:
        return decode_nested(stored, outer, codebook, offset)
    return codebook[stored.to(torch.int32)] * outer[blocks // SCALES_PER_OUTER] + offset
