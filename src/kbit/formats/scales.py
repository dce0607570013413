"""Scale encodings: plain float32, or nested 8-bit codes with float32 scales of their own."""

import torch
from torch import Tensor

from kbit.formats.format import SCALES_PER_OUTER
from kbit.formats.tensor import QuantizedTensor


def block_scales(tensor: QuantizedTensor, blocks: Tensor | None = None) -> Tensor:
    """The float32 scale of each block, or of those at the flat indices `blocks`.

    A nested scale's product is rounded before the sum; a kernel must not fuse the two.
    """
    outer, codebook, offset = tensor.outer_scales, tensor.scale_codebook, tensor.scale_offset
    stored = tensor.scales if blocks is None else tensor.scales.index_select(0, blocks)
    if outer is None or codebook is None or offset is None:
        return stored
    if blocks is None:
        blocks = torch.arange(len(stored), device=stored.device)
    return codebook[stored.to(torch.int32)] * outer[blocks // SCALES_PER_OUTER] + offset
