"""Write compressed-tensors: the scheme that holds a format without loss, and a layer's entries."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor, codebooks
from kbit.formats.blocks import ceil_div
from kbit.formats.presets import ACT_ORDER, INT8_MAX
from kbit.formats.scales import E4M3, E4M3_ALIGNED, E8M0, TILE, PackedScales, Scales, TiledScales
from kbit.formats.tensor import block_length, block_scales, block_zeros, int8_codes
from kbit.layouts.compressed_tensors.schemes import FP8, INT8, MXFP4, NVFP4, PACKED, Scheme
from kbit.layouts.foreign import E4M3_NAN, INTEGER_BITS, SUFFIXES
from kbit.layouts.streams import pack_rows, words_from_codes

GROUP_SIZES = 128, 64, 32  # the usual ones, and all that vLLM's kernels take
_SMALLEST_NORMAL = 2**-6  # of E4M3


class Unfit(ValueError):
    """Why a weight cannot be written, in words that follow its name and format."""


def like(format: Format, width: int, dtype: torch.dtype) -> str:
    """The arguments for integers of about this format that can be written."""
    bits = format.bits if format.bits in INTEGER_BITS else 2
    kind = "sint" if bits == 8 else "uint" if format._parts.offset.numbers else "int"
    sizes = [size for size in GROUP_SIZES if width % size == 0]
    if not (size := format.block_size if format.block_size in sizes else max(sizes, default=0)):
        return '"int8", or leave this layer float'
    return f'"{kind}{bits}{SUFFIXES.get(dtype, "")}" with block_size={size}'


def scheme_for(format: Format, width: int, dtype: torch.dtype) -> Scheme:
    """Of a matrix in a model of `dtype`. Whether that can hold its scales is not checked."""
    codes, scales, offset = format._parts.codes, format._parts.scales, format._parts.offset
    size, instead = format.block_size, f"quantize to {like(format, width, dtype)}"
    if size is None:
        return Scheme(INT8, 8, "channel", rounds_input=True)
    if format._parts.ordered:
        raise Unfit(f"vLLM reads no activation order; {instead}, without {ACT_ORDER}")
    if codes.table == codebooks.FINITE_E4M3 and not format.nested:
        if isinstance(scales, TiledScales):
            return Scheme(FP8, 8, "block")
        if size % width == 0:
            return Scheme(FP8, 8, "channel", rounds_input=format._parts.activations == "fp8")
        raise Unfit(
            'FP8 scales are per row or per tile there; quantize to "fp8_tiles", '
            'or to "fp8" with activations="fp8"'
        )
    if width % size:
        raise Unfit(f"its groups cross the ends of its rows of {width}; {instead}")
    if scales in (E4M3, E4M3_ALIGNED):
        return Scheme(NVFP4, 4, "tensor_group", size)
    if scales is E8M0:
        return Scheme(MXFP4, 4, "group", size)
    half = 2 ** (codes.bits - 1)
    if codes.bits not in INTEGER_BITS or codes.table not in (None, tuple(range(-half, half))):
        raise Unfit(f"the layout has no such codes; {instead}")
    if type(scales) is not Scales:
        raise Unfit(f"the layout has no scales of two levels; {instead}")
    if offset.numbers and not (offset.is_zero_point and isinstance(offset.numbers, PackedScales)):
        raise Unfit(f"the layout has only zero points that are whole numbers; {instead}")
    if size == width and size not in GROUP_SIZES:  # else its scheme is that of wider layers
        return Scheme(PACKED, codes.bits, "channel", None, offset.numbers is None)
    return Scheme(PACKED, codes.bits, "group", size, offset.numbers is None)


def write(
    weight: QuantizedTensor, scheme: Scheme, dtype: torch.dtype, outer: float | None = None
) -> dict[str, Tensor]:
    """The entries by their names within a layer. NVFP4 is put under the `outer` scale."""
    height, width = weight.shape
    if scheme.format == INT8:
        steps = weight.scales.view(height, 1) / INT8_MAX
        return {"weight": int8_codes(weight).clone(), "weight_scale": steps}
    if scheme.format == FP8:
        finite = weight.codes.masked_fill(weight.codes & E4M3_NAN == E4M3_NAN, 0)  # as kbit decodes
        codes = finite.cpu().view(torch.float8_e4m3fn).view(height, width)
        if scheme.strategy == "block":
            scales = weight.scales.view(ceil_div(height, TILE), -1).clone()
        else:
            blocks = torch.arange(height, device=weight.device) * width // block_length(weight)
            scales = block_scales(weight, blocks).view(height, 1)
        return {"weight": codes, "weight_scale": scales}
    word = torch.int32 if scheme.format == PACKED else torch.uint8
    entries = {"weight_packed": words_from_codes(weight.codes, (height, width), scheme.bits, word)}
    if scheme.format == MXFP4:
        return entries | {"weight_scale": weight.scales.view(height, -1).clone()}
    if scheme.format == NVFP4:
        assert outer is not None
        divisor = torch.tensor([outer], dtype=torch.float32, device="cpu").reciprocal()
        return entries | {"weight_scale": _under(weight, outer), "weight_global_scale": divisor}
    entries["weight_scale"] = block_scales(weight).view(height, -1).to(dtype, copy=True)
    entries["weight_shape"] = torch.tensor([height, width], device="cpu")
    if (zeros := block_zeros(weight)) is not None:
        fields = zeros.add(2 ** (scheme.bits - 1)).to(torch.uint8).view(height, -1)
        entries["weight_zero_point"] = pack_rows(fields.t(), scheme.bits, word).t().contiguous()
    return entries


def shared_outer(weights: Sequence[QuantizedTensor]) -> float:
    """The one outer scale for these NVFP4 weights."""
    outers = (float(each.outer_scales.max()) for each in weights if each.outer_scales is not None)
    return max(outers) or 1.0


def _under(weight: QuantizedTensor, outer: float) -> Tensor:
    scales = block_scales(weight).view(weight.shape[0], -1).cpu()
    codes = (scales / outer).to(torch.float8_e4m3fn)
    inner = codes.float()
    if not (inner * outer).equal(scales):
        raise Unfit(
            "its scales cannot be put under one global scale with those of the layers that vLLM "
            "fuses it with; quantize these in one call of kbit.quantize, or to integers"
        )
    if ((inner != 0) & (inner < _SMALLEST_NORMAL)).any():
        raise Unfit(
            "under its global scale it has E4M3 scales below 2^-6, which vLLM's Marlin kernel "
            "takes for zero; quantize it, and the layers that vLLM fuses it with, to integers"
        )
    return codes
