"""The 4-bit functions of bitsandbytes."""

import warnings

import torch
from torch import Tensor
from torch.types import Device

from kbit._torch import CPU_FEATURES
from kbit.functional.buffers import check_buffer, deliver
from kbit.functional.quant_state import QuantState, decode, join, split, state_parts
from kbit.layouts.bnb_4bit import four_bit_format
from kbit.methods import quantize_tensor
from kbit.ops.matmul import linear_on_parts


def get_4bit_type(typename: str, device: Device = None, blocksize: int = 64) -> Tensor:
    """The 16 values of `"nf4"` or `"fp4"`, by default on the GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.tensor(
        four_bit_format(typename, blocksize).codebook, dtype=torch.float32, device=device
    )


def has_avx512bf16() -> bool:
    """Whether PyTorch reports AVX-512's bfloat16 instructions. No stored form depends on it."""
    return bool(CPU_FEATURES.get("avx512_bf16"))


def quantize_4bit(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_type: str = "fp4",
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    """Quantize `A` by absmax to one column of packed codes, and the state that decodes them.

    `out` and `absmax`, if given, receive the codes and the stored scales.
    """
    tensor = quantize_tensor(A, four_bit_format(quant_type, blocksize, bool(compress_statistics)))
    packed, state = split(tensor, quant_storage)
    check_buffer("out", out, packed)
    state.absmax = deliver(state.absmax, absmax, "absmax")
    return deliver(packed, out), state


def quantize_nf4(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    """`quantize_4bit` to NF4."""
    return quantize_4bit(A, absmax, out, blocksize, compress_statistics, "nf4", quant_storage)


def quantize_fp4(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    """`quantize_4bit` to FP4."""
    return quantize_4bit(A, absmax, out, blocksize, compress_statistics, "fp4", quant_storage)


def dequantize_4bit(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    quant_type: str = "fp4",
) -> Tensor:
    """Decode packed codes to the shape and dtype that were quantized.

    Without `quant_state`, the remaining arguments describe the tensor, and `out` gives its shape
    and dtype. Transposed codes, `A.t()`, give the transposed matrix.
    """
    if quant_state is None:
        if absmax is None or out is None:
            raise ValueError("dequantize_4bit needs either quant_state, or both absmax and out")
        blocksize = four_bit_format(quant_type, blocksize).block_size
        quant_state = QuantState(absmax, out.shape, None, blocksize, quant_type, out.dtype)
    dense = deliver(decode(A, quant_state), out)
    return dense.t() if _is_transposed(A) and dense.dim() == 2 else dense


def dequantize_nf4(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
) -> Tensor:
    """`dequantize_4bit` from NF4."""
    return dequantize_4bit(A, quant_state, absmax, out, blocksize, "nf4")


def dequantize_fp4(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
) -> Tensor:
    """`dequantize_4bit` from FP4."""
    return dequantize_4bit(A, quant_state, absmax, out, blocksize, "fp4")


def matmul_4bit(
    A: Tensor,
    B: Tensor,
    quant_state: QuantState,
    out: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`A @ W.T + bias`, where `B` or `B.t()` holds the codes of `W`, of shape (out, in)."""
    if not isinstance(quant_state, QuantState):
        raise TypeError(f"expected a QuantState, not {type(quant_state).__name__}")
    spec, parts = state_parts(quant_state)
    shape = spec.shape
    if len(shape) == 2 and A.shape[-1:] == shape[:1] != shape[1:] and not _is_transposed(B):
        message = f"matmul_4bit takes this {shape} weight as (in, out); quantize it as (out, in)"
        warnings.warn(message, DeprecationWarning, stacklevel=2)
        y = torch.nn.functional.linear(A, join(B, quant_state).dequantize(A.dtype).t(), bias)
    else:
        y = linear_on_parts(A, spec, [B, *parts], bias)
    return deliver(y, out)


def gemv_4bit(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    transposed_A: bool = False,
    transposed_B: bool = False,
    state: QuantState | None = None,
) -> Tensor:
    """`matmul_4bit` under its older name, for any number of rows."""
    if state is None:
        raise ValueError("gemv_4bit needs the state that quantize_4bit returned")
    if transposed_A or transposed_B:
        raise ValueError("gemv_4bit computes A @ W.T only; it cannot transpose its operands")
    return matmul_4bit(A, B, state, out)


def _is_transposed(packed: Tensor) -> bool:
    return packed.dim() == 2 and packed.shape[0] == 1 and packed.shape[1] > 1
