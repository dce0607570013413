"""Which of GGUF's types holds a quantized tensor without loss, and the tensor in that type."""

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor, codebooks
from kbit.formats.blocks import chunks
from kbit.formats.packing import pack, unpack
from kbit.formats.tensor import block_length, block_scales, block_zeros
from kbit.layouts.gguf import TYPES, empty

_BLOCK = 32
_SYMMETRIC = {"q4_0": range(-8, 8), "q5_0": range(-16, 16), "q8_0": range(-128, 128)}
_WITH_OFFSETS = {"q4_1": range(16), "q5_1": range(32)}
_BY_CODEBOOK = {codebooks.IQ4: "iq4_nl", codebooks.E2M1: "mxfp4"}


def type_for(tensor: QuantizedTensor) -> str:
    """The smallest type that decodes to the same values. A ValueError says why there is none."""
    format, width = tensor.format, tensor.shape[-1]
    name = format.name if format.name in TYPES else _type_of_codes(tensor)
    if width % (values := TYPES[name].values):
        raise ValueError(f"its rows have {width} values, and {name} needs a multiple of {values}")
    if not _is_ready(tensor):
        if tensor.columns is not None:
            raise ValueError("its columns are in activation order")
        if (size := block_length(tensor)) % _BLOCK:
            raise ValueError(f"its groups have {size} values, and not a multiple of {_BLOCK}")
        _scales_and_offsets(tensor, name)
    return name


def fitted(tensor: QuantizedTensor) -> QuantizedTensor:
    """The same values in the type that `type_for` gives."""
    name = type_for(tensor)
    if _is_ready(tensor):
        return tensor
    result, size = empty(name, tensor.shape, tensor.device), block_length(tensor)
    for part, numbers in _scales_and_offsets(tensor, name).items():
        own = getattr(result, part)
        own.copy_(numbers.repeat_interleave(size // _BLOCK)[: len(own)])
    bits, new_bits = tensor.format.bits, result.format.bits
    table = torch.arange(16) if name in _BY_CODEBOOK.values() else _levels(tensor)
    table = (table + {"q4_0": 8, "q5_0": 16}.get(name, 0)).to(tensor.device, torch.int16)
    zero_points = _zero_points(tensor)
    for values, blocks in chunks(tensor.numel(), size):
        start, stop = values.start, min(values.stop, tensor.numel())
        codes = unpack(tensor.codes[start * bits // 8 : stop * bits // 8], bits, stop - start)
        new = table[codes.int()]
        if zero_points is not None:
            new -= zero_points[blocks].short().repeat_interleave(size)[: len(new)]
        packed = pack(new.to(torch.uint8), new_bits)
        result.codes[start * new_bits // 8 : stop * new_bits // 8] = packed
    return result


def _is_ready(tensor: QuantizedTensor) -> bool:
    """MXFP4's scales have an outer factor here, for which GGUF has no place."""
    if tensor.format.name != "mxfp4":
        return tensor.format.name in TYPES
    assert tensor.outer_scales is not None
    assert tensor.scale_offset is not None
    return bool((tensor.outer_scales == 1).all() and tensor.scale_offset == 0)


def _levels(tensor: QuantizedTensor) -> Tensor:
    """The value of each code before scaling."""
    if tensor.codebook is not None:
        return tensor.codebook.cpu()
    signed = torch.arange(256).to(torch.uint8).view(torch.int8)
    return signed.float() * tensor.format._parts.codes.unit


def _zero_points(tensor: QuantizedTensor) -> Tensor | None:
    return block_zeros(tensor) if tensor.format._parts.offset.is_zero_point else None


def _type_of_codes(tensor: QuantizedTensor) -> str:
    """Whole zero points become a part of the codes, which may then need a bit more."""
    levels, zero_points = _levels(tensor), _zero_points(tensor)
    if tensor.zeros is None and (name := _BY_CODEBOOK.get(tuple(levels.tolist()))):
        return name
    if levels.frac().any():
        raise ValueError("GGUF has no type with its levels")
    lowest, highest = float(levels.min()), float(levels.max())
    if zero_points is not None:
        if zero_points.frac().any():
            raise ValueError("its zero points are not whole numbers")
        lowest, highest = lowest - float(zero_points.max()), highest - float(zero_points.min())
    has_offsets = tensor.zeros is not None and zero_points is None
    for name, span in (_WITH_OFFSETS if has_offsets else _SYMMETRIC).items():
        if span[0] <= lowest and highest <= span[-1]:
            return name
    raise ValueError(f"its levels go from {lowest:g} to {highest:g}, which no type of GGUF spans")


def _scales_and_offsets(tensor: QuantizedTensor, name: str) -> dict[str, Tensor]:
    """As that type stores them, for each of the tensor's own blocks."""
    scales = block_scales(tensor)
    if name == "mxfp4":
        mantissas, exponents = scales.frexp()
        if (mantissas != 0.5).any() or (exponents < -126).any():
            raise ValueError("its scales are not all powers of two")
        return {"scales": (exponents + 126).to(torch.uint8)}
    parts = {"scales": scales}
    if name in _WITH_OFFSETS and (offsets := block_zeros(tensor)) is not None:
        parts["zeros"] = offsets
    if not all(numbers.half().float().equal(numbers) for numbers in parts.values()):
        raise ValueError("float16 cannot hold its scales" + " and offsets" * (len(parts) > 1))
    return {part: numbers.half() for part, numbers in parts.items()}
