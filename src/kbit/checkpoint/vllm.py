"""What vLLM asks of a compressed-tensors checkpoint, beyond what the layout can hold."""

from collections.abc import Mapping

import torch
from torch import nn

from kbit.formats import Format, QuantizedTensor
from kbit.formats.scales import TILE
from kbit.formats.tensor import block_scales
from kbit.layouts.compressed_tensors.schemes import FP8, INT8, PACKED, Scheme
from kbit.layouts.compressed_tensors.writing import GROUP_SIZES, Unfit, like, scheme_for
from kbit.layouts.foreign import SUFFIXES
from kbit.layouts.header import dtype_name
from kbit.ptq.choices import fused_sets

_HIDDEN_MULTIPLE = 128


def runnable_scheme(weight: QuantizedTensor | Format, width: int, dtype: torch.dtype) -> Scheme:
    """Of a weight, or of one that is yet to be quantized to a format."""
    format = weight if isinstance(weight, Format) else weight.format
    scheme = scheme_for(format, width, dtype)
    if scheme.format != PACKED:
        return scheme
    instead = f"quantize to {like(format, width, dtype)}"
    if scheme.group_size not in (None, *GROUP_SIZES):
        raise Unfit(f"vLLM's kernels take groups of 32, 64, 128 or a whole row; {instead}")
    if scheme.bits == 8 and not scheme.symmetric:
        raise Unfit(f"vLLM's Marlin kernel takes no zero points in 8 bits; {instead}")
    is_exact = dtype in (held := format._parts.scales.dtype, torch.float32)
    if not is_exact and isinstance(weight, QuantizedTensor):
        is_exact = (scales := block_scales(weight)).to(dtype).float().equal(scales)
    if not is_exact:
        cast = f", or cast the model to {dtype_name(held)}" * (held in SUFFIXES)
        raise Unfit(
            f"vLLM would round its {dtype_name(held)} scales to the model's {dtype_name(dtype)}; "
            f"{instead}{cast}"
        )
    return scheme


def check_fused(schemes: Mapping[str, Scheme | None], layers: Mapping[str, nn.Linear]) -> None:
    """`schemes` has all the linear layers, with None for a float one."""
    for names in fused_sets(schemes):
        check_alike({name: schemes[name] for name in names}, "fuses into one matrix")
        for name in names[:-1]:
            check_tiles(name, schemes[name], layers[name].out_features)


def check_alike(schemes: Mapping[str, Scheme | None], joins: str) -> None:
    if len(set(schemes.values())) > 1:
        listed = "; ".join(f"{name} is {scheme or 'float'}" for name, scheme in schemes.items())
        raise ValueError(f"layers that vLLM {joins} need one format, but {listed}")


def check_tiles(name: str, scheme: Scheme | None, height: int) -> None:
    if scheme and scheme.strategy == "block" and height % TILE:
        raise ValueError(
            f"vLLM joins {name} with other matrices, so for FP8 tiles its {height} rows must be a "
            f'multiple of {TILE}; quantize to "fp8" with activations="fp8"'
        )


def check_experts(name: str, scheme: Scheme, hidden: int, width: int) -> None:
    """`width` is that of one expert's activations."""
    check_tiles(name, scheme, width)
    check_tiles(name, scheme, hidden)
    if scheme.format not in (INT8, FP8) and hidden % _HIDDEN_MULTIPLE:
        raise ValueError(
            f"vLLM's kernel for {name} as {scheme} needs a hidden size that "
            f'{_HIDDEN_MULTIPLE} divides, not {hidden}; quantize the experts to "int8"'
        )
