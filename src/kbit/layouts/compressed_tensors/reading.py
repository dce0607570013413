"""Read compressed-tensors.

A group's targets may be regular expressions, and name modules as some version of transformers did.
So they are never run: a layer has the declared scheme that its tensors fit.
"""

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.blocks import ceil_div
from kbit.formats.scales import TILE
from kbit.layouts import foreign
from kbit.layouts.compressed_tensors import schemes
from kbit.layouts.compressed_tensors.schemes import FP8, INT8, MXFP4, NVFP4, PACKED, Scheme
from kbit.layouts.foreign import Layer, Settings
from kbit.layouts.streams import codes_from, codes_from_words, unpack_rows

_MAX_SCHEMES = 64
_CODES, _SCALES, _ZEROS = "weight_packed", "weight_scale", "weight_zero_point"
_SHAPE, _GLOBAL, _GROUPS = "weight_shape", "weight_global_scale", "weight_g_idx"


class CompressedTensors:
    MARKS: tuple[str, ...] = f".{_CODES}", f".{_SCALES}"

    def __init__(self, settings: Settings) -> None:
        settings.forbid("transform_config", "moe_sparsity_config")
        sparsity = Settings(settings.method, settings.values.get("sparsity_config") or {})
        sparsity.choice("format", ("dense",), "dense")
        default = settings.choice("format", (*schemes.FORMATS, schemes.MIXED))
        self._named: dict[str, Scheme] = {}
        self._schemes: dict[Scheme, None] = {}
        for group in settings.each_in("config_groups"):
            if group.values.get("weights") is not None:
                self._schemes[scheme := schemes.read_scheme(group, default)] = None
                if isinstance(targets := group.values.get("targets"), list):
                    self._named |= {f"{name}.": scheme for name in targets if type(name) is str}
        if len(self._schemes) > _MAX_SCHEMES:
            settings.refuse("schemes that number", len(self._schemes), f"up to {_MAX_SCHEMES}")

    def read(self, layer: Layer) -> QuantizedTensor:
        format, named = _format_of(layer), self._named.get(layer.prefix)
        own = [each for each in ([named] if named else self._schemes) if each.format == format]
        if not own:
            part = "weight" if layer.get(_CODES) is None else _CODES
            layer.refuse(part, f"is stored as {format}, which no config group gives it")
        if format == FP8:
            return _fp8(layer, own)
        return _fp4(layer, own[0]) if format in (NVFP4, MXFP4) else _integers(layer, own)


def _format_of(layer: Layer) -> str:
    if (codes := layer.get(_CODES)) is not None:
        is_nvfp4 = getattr(layer.get(_SCALES), "dtype", None) == torch.float8_e4m3fn
        return PACKED if codes.dtype != torch.uint8 else NVFP4 if is_nvfp4 else MXFP4
    if (codes := layer.get("weight")) is None:
        layer.refuse(_SCALES, f"has no weight or {_CODES} beside it")
    if codes.dtype in foreign.SCALE_TYPES:
        layer.refuse("weight", "has scales, but was saved uncompressed")
    return FP8 if codes.is_floating_point() else INT8


def _fp8(layer: Layer, own: list[Scheme]) -> QuantizedTensor:
    strategies = {each.strategy for each in own}
    tiles = tuple(ceil_div(side, TILE) for side in getattr(layer.get("weight"), "shape", ()))
    has_tiles = getattr(layer.get(_SCALES), "shape", None) == tiles
    is_tiled = "block" in strategies and (has_tiles or len(strategies) == 1)
    _check_no_zeros(layer)
    return foreign.fp8(layer, _SCALES, is_tiled, all(each.rounds_input for each in own))


def _fp4(layer: Layer, scheme: Scheme) -> QuantizedTensor:
    words, size = layer.take(_CODES, (torch.uint8,), None, None), scheme.group_size or 1
    groups, rest = divmod(2 * words.shape[1], size)
    if rest:
        layer.refuse(_CODES, f"has rows that are no whole groups of {size}")
    _check_no_zeros(layer)
    if scheme.format == MXFP4:
        scales = foreign.e8m0_scales(layer, _SCALES, len(words), groups)
        return foreign.fp4(Format("mxfp4"), words, scales)
    scales = layer.take(_SCALES, (torch.float8_e4m3fn,), len(words), groups).view(torch.uint8)
    if scales.max() >= foreign.E4M3_NAN:
        layer.refuse(_SCALES, "has a NaN, or a negative scale")
    if not 0 < (outer := layer.take_number(_GLOBAL).float().reciprocal().item()) < torch.inf:
        layer.refuse(_GLOBAL, "is not a positive number to divide by")
    return foreign.fp4(Format("nvfp4"), words, scales, outer)


def _check_no_zeros(layer: Layer) -> None:
    """Early versions stored zero points also where they are all zero."""
    if (zeros := layer.get(_ZEROS)) is None:
        return
    if layer.take(_ZEROS, [zeros.dtype], *zeros.shape).reshape(-1).view(torch.uint8).any():
        layer.refuse(_ZEROS, "is not zero, although the layer is called symmetric")


def _integers(layer: Layer, own: list[Scheme]) -> QuantizedTensor:
    if is_packed := own[0].format == PACKED:
        stored = layer.take(_CODES, (torch.int32,), None, None)
        height, width = layer.take(_SHAPE, (torch.int64, torch.int32), 2).tolist()
        bits = _packed_bits(layer, own, stored, height, width)
    else:
        stored = layer.take("weight", (torch.int8,), None, None)
        (height, width), bits = stored.shape, max(each.bits for each in own)
    own = [each for each in own if each.bits == bits or not is_packed]
    if getattr(layer.get(_SCALES), "ndim", 0) == 2 and any(each.group_size for each in own):
        scales = layer.take_scales(_SCALES, height, None)
    else:
        scales = foreign.row_scales(layer, _SCALES, height)
    size = width // scales.shape[1]
    own = [each for each in own if min(each.group_size or width, width) == size]
    if not own or width % scales.shape[1]:
        layer.refuse(_SCALES, f"does not divide {width} columns in groups of a declared size")
    zeros = _zero_points(layer, own, bits, scales.shape)
    columns = foreign.column_order(layer, _GROUPS, width, size)
    if is_packed and columns is None and stored.shape[1] == ceil_div(width * bits, 32):
        return foreign.integers(codes_from_words(stored, bits, width), bits, width, scales, zeros)

    def fields(rows: slice) -> Tensor:
        some = stored[rows]
        some = _unpacked(some, bits, width) if is_packed else _biased(layer, "weight", some, bits)
        return some if columns is None else some.index_select(1, columns)

    codes = codes_from(fields, (height, width), bits)
    return foreign.integers(codes, bits, width, scales, zeros, columns)


def _packed_bits(layer: Layer, own: list[Scheme], words: Tensor, height: int, width: int) -> int:
    fitting = {each.bits for each in own if words.shape[1] in _word_counts(width, each.bits)}
    if len(words) != height or len(fitting) != 1:
        declared = sorted({each.bits for each in own})
        problem = f"does not say how {_SHAPE} {[height, width]} is held in {declared} bits"
        layer.refuse(_CODES, f"has shape {tuple(words.shape)}, which {problem}")
    _check_packing(layer, _CODES, width, bits := fitting.pop())
    return bits


def _check_packing(layer: Layer, part: str, count: int, bits: int) -> None:
    if 32 % bits and count > 32 // bits and len({*_word_counts(count, bits)}) == 1:
        layer.refuse(part, f"is too small to tell which version packed its {bits}-bit fields")


def _word_counts(count: int, bits: int) -> tuple[int, int]:
    """Now, and in the versions that let no field straddle two words."""
    return ceil_div(count * bits, 32), ceil_div(count, 32 // bits)


def _unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    if words.shape[1] == _word_counts(count, bits)[0]:
        return unpack_rows(words, bits, count)
    return unpack_rows(words.reshape(-1, 1), bits, 32 // bits).reshape(len(words), -1)[:, :count]


def _biased(layer: Layer, part: str, signed: Tensor, bits: int) -> Tensor:
    fields = signed.view(torch.uint8) + (1 << bits - 1)
    if int(fields.max()) >> bits:
        layer.refuse(part, f"has values beyond {bits} bits")
    return fields


def _zero_points(layer: Layer, own: list[Scheme], bits: int, shape: torch.Size) -> Tensor | None:
    stored = layer.get(_ZEROS)
    if all(each.symmetric for each in own):
        _check_no_zeros(layer)
        return None
    if stored is None and any(each.symmetric for each in own):
        return None
    if stored is not None and stored.dtype == torch.int8:
        signed = layer.take(_ZEROS, (torch.int8,), *((1,) if stored.dim() == 1 else shape))
        return _biased(layer, _ZEROS, signed, bits).expand(shape)
    words = layer.take(_ZEROS, (torch.int32,), None, shape[1]).t()
    if words.shape[1] not in _word_counts(shape[0], bits):
        layer.refuse(_ZEROS, f"has no {shape[0]} fields of {bits} bits in each column")
    _check_packing(layer, _ZEROS, shape[0], bits)
    return _unpacked(words, bits, shape[0]).t()
