"""A packed weight as the `Weight` of csrc/api.h, and which ones the core's matmuls take."""

import struct
from collections.abc import Callable

from kbit.formats import QuantizedTensor
from kbit.formats.scales import PackedScales, Scales, TiledScales, TwoLevelScales
from kbit.formats.tensor import PART_NAMES, block_length
from kbit.kernels import interface
from kbit.kernels.interface import KERNEL_TYPES, has_row_scales, kind_of

_PARTS = PART_NAMES[: PART_NAMES.index("outer_zeros") + 1]
_KINDS = {TwoLevelScales: 3, PackedScales: 4, TiledScales: 5}  # EncodingKind


def _encoding(numbers: Scales | None) -> bytes:
    if numbers is None:
        return bytes(32)
    kind = _KINDS.get(type(numbers)) or KERNEL_TYPES.index(numbers.dtype)
    if not isinstance(numbers, PackedScales):
        return struct.pack("q24x", kind)
    return struct.pack("4q", kind, numbers.bits, numbers.lowest, numbers.per_outer.bit_length() - 1)


def weight_args(weight: QuantizedTensor, tensors: int) -> tuple[Callable[..., bytes], bytes]:
    """As the interface's, with what the core has beyond that."""
    pack, sizes = interface.weight_args(weight, tensors, _PARTS)
    scales, (zeros, is_zero_point, sign) = weight.format._parts.scales, weight.format._parts.offset
    rest = struct.pack("2q", 0 if is_zero_point or not zeros else sign, (1, *weight.shape)[-1])
    return pack, sizes + _encoding(scales) + _encoding(zeros) + rest


def can_multiply(weight: QuantizedTensor) -> bool:
    if kind_of(weight.format) == "other":
        return False
    width, size = weight.shape[1], block_length(weight)
    in_blocks = size >= (32 if weight.format.bits == 8 else 16) and size.bit_count() == 1
    return (width % 32 == 0 and in_blocks) or (width % 8 == 0 and has_row_scales(weight))
