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
    """Return the codebook of a 4-bit format.

    Args:
        typename: `"nf4"` or `"fp4"`.
        device: Where to put it. By default, on the GPU if there is one.
        blocksize: Checked, but without effect on the codebook.

    Returns:
        The 16 float32 values, in the order of their codes.

    Raises:
        ValueError: `typename` or `blocksize` is invalid.
    """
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
    """Quantize a tensor to NF4 or FP4, by round-to-nearest with an absmax scale for each block.

    Args:
        A: The values, of any shape.
        absmax: Receives the stored scales.
        out: Receives the codes.
        blocksize: The group size: a power of two from 32 to 4096, by default 64.
        compress_statistics: Double quantization: store the scales in 8 bits.
        quant_type: `"nf4"` (4-bit NormalFloat) or `"fp4"`.
        quant_storage: The dtype that the packed bytes are viewed as. FSDP1 needs that of the
            model's other parameters.

    Returns:
        The packed codes as one column, and the state that decodes them.

    Raises:
        ValueError: `quant_type` or `blocksize` is invalid, or the bytes do not fill whole elements
            of `quant_storage`.

    Examples:
        >>> import torch
        >>> from kbit.functional import dequantize_4bit, quantize_4bit
        >>> codes, state = quantize_4bit(torch.randn(8, 64), quant_type="nf4")
        >>> codes.shape, dequantize_4bit(codes, state).shape
        (torch.Size([256, 1]), torch.Size([8, 64]))

    References:
        Dettmers et al., "QLoRA: Efficient Finetuning of Quantized LLMs", 2023.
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
    """`quantize_4bit` with `quant_type="nf4"`."""
    return quantize_4bit(A, absmax, out, blocksize, compress_statistics, "nf4", quant_storage)


def quantize_fp4(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    """`quantize_4bit` with `quant_type="fp4"`."""
    return quantize_4bit(A, absmax, out, blocksize, compress_statistics, "fp4", quant_storage)


def dequantize_4bit(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    quant_type: str = "fp4",
) -> Tensor:
    """Decode what `quantize_4bit` made.

    Args:
        A: The packed codes. Transposed codes, `A.t()`, give the transposed matrix.
        quant_state: Their state, which replaces `absmax`, `blocksize` and `quant_type`.
        absmax: The scale of each block.
        out: Receives the values. Without a state, it also gives their shape and dtype.
        blocksize: The group size, by default 64.
        quant_type: `"nf4"` or `"fp4"`.

    Returns:
        The values, in the shape and dtype that were quantized.

    Raises:
        ValueError: There is neither a state nor both `absmax` and `out`, or they do not fit `A`.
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
    """`dequantize_4bit` with `quant_type="nf4"`."""
    return dequantize_4bit(A, quant_state, absmax, out, blocksize, "nf4")


def dequantize_fp4(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
) -> Tensor:
    """`dequantize_4bit` with `quant_type="fp4"`."""
    return dequantize_4bit(A, quant_state, absmax, out, blocksize, "fp4")


def matmul_4bit(
    A: Tensor,
    B: Tensor,
    quant_state: QuantState,
    out: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Compute `A @ W.T + bias` with a weight `W` from `kbit.functional.quantize_4bit`.

    Args:
        A: The input, of shape `(..., in_features)`. It gets a gradient.
        B: The packed codes of `W`, or their transpose.
        quant_state: The state of `W`, whose shape is `(out_features, in_features)`.
        out: Receives the result.
        bias: A vector of shape `(out_features,)`. It gets a gradient.

    Returns:
        The output, of shape `(..., out_features)` and in the dtype of `A`.

    Raises:
        TypeError: `quant_state` is not a `QuantState`.
        ValueError: The shapes or the devices do not match.
    """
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
    """`kbit.matmul_4bit` under its older name, for any batch size.

    Args:
        transposed_A: Must be False.
        transposed_B: Must be False.
        state: The weight's `QuantState`, which is required.

    Returns:
        `A @ W.T`, where `B` holds the codes of `W`.

    Raises:
        ValueError: `state` is missing, or a transpose is asked for.
    """
    if state is None:
        raise ValueError("gemv_4bit needs the state that quantize_4bit returned")
    if transposed_A or transposed_B:
        raise ValueError("gemv_4bit computes A @ W.T only; it cannot transpose its operands")
    return matmul_4bit(A, B, state, out)


def _is_transposed(packed: Tensor) -> bool:
    return packed.dim() == 2 and packed.shape[0] == 1 and packed.shape[1] > 1
