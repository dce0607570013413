"""8-bit codes, with a scale per block, one per tensor, or none."""

import torch
from torch import Tensor

from kbit.formats import Format, codebooks
from kbit.formats.blocks import ceil_div
from kbit.formats.presets import BLOCK_SIZES
from kbit.formats.tensor import parts_of, spec_of
from kbit.functional.buffers import check_buffer, deliver
from kbit.functional.quant_state import QuantState, decode, state_of
from kbit.methods.rtn import round_to_nearest
from kbit.methods.stochastic import round_with_uniforms
from kbit.ops.codec import check_values, encode

_State = tuple[Tensor, Tensor]


def quantize_blockwise(
    A: Tensor,
    code: Tensor | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
    *,
    rand: Tensor | None = None,
) -> tuple[Tensor, QuantState]:
    """Quantize a tensor to 8-bit codes, with an absmax scale for each block.

    Args:
        A: The values.
        code: The codebook: up to 256 values in any order. The default is `create_dynamic_map()`.
        absmax: Receives the stored scales.
        out: Receives the codes.
        blocksize: The group size: a power of two from 32 to 4096.
        nested: Double quantization: store the scales in 8 bits too.
        rand: At least 1024 uniform random values, with which rounding is stochastic and unbiased.

    Returns:
        The uint8 codes in the shape of `A`, and the state that decodes them.

    Raises:
        ValueError: `blocksize` or `code` is invalid.

    Examples:
        >>> import torch
        >>> from kbit.functional import dequantize_blockwise, quantize_blockwise
        >>> x = torch.linspace(-1, 1, 512)
        >>> codes, state = quantize_blockwise(x, blocksize=256)
        >>> torch.allclose(dequantize_blockwise(codes, state), x, atol=0.01)
        True

    References:
        Dettmers et al., "8-bit Optimizers via Block-wise Quantization", 2022.
    """
    format = Format("dynamic8", blocksize, bool(nested))
    tensor = round_to_nearest(A, format, None if code is None else _full_code(code, A))
    if rand is not None:
        tensor = round_with_uniforms(A, tensor, rand)
    codes, *parts = parts_of(tensor)
    state = state_of(spec_of(tensor), tensor.dtype, parts)
    check_buffer("out", out, codes.view(A.shape))
    state.absmax = deliver(state.absmax, absmax, "absmax")
    return deliver(codes.view(A.shape), out), state


def dequantize_blockwise(
    A: Tensor,
    quant_state: QuantState | _State | None = None,
    absmax: Tensor | None = None,
    code: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> Tensor:
    """Decode what `quantize_blockwise` made.

    Args:
        A: The uint8 codes.
        quant_state: Their state, which replaces `absmax`, `code`, `blocksize` and `nested`; or a
            pair `(absmax, code)`, which replaces those two.
        absmax: The scale of each block.
        code: The codebook. The default is `create_dynamic_map()`.
        out: Receives the values, and sets their dtype.
        blocksize: The group size.
        nested: Must be False, unless a `QuantState` is given.

    Returns:
        The values, by default in the state's dtype, or without one in float32.

    Raises:
        TypeError: `A` is not uint8.
        ValueError: The scales are missing or do not fit, or the state is of a 4-bit tensor.
    """
    _check_codes(A)
    if not isinstance(quant_state, QuantState):
        absmax, code = (absmax, code) if quant_state is None else quant_state
        if absmax is None or nested:
            raise ValueError("dequantize_blockwise needs a QuantState, or absmax for plain scales")
        quant_state = QuantState(absmax, code=_full_code(code, A), blocksize=blocksize)
    elif quant_state.quant_type is not None:
        raise ValueError(f"this is the state of {quant_state.quant_type}; use dequantize_4bit")
    return deliver(decode(A, quant_state, None if out is None else out.dtype), out)


def quantize(
    A: Tensor, code: Tensor | None = None, out: Tensor | None = None
) -> tuple[Tensor, _State]:
    """Quantize a tensor to 8-bit codes, with one absmax scale for all of it (per-tensor).

    The arguments are those of `quantize_blockwise`.

    Returns:
        The uint8 codes, and the pair `(absmax, code)` that decodes them.
    """
    check_values(A)
    code = _full_code(code, A)
    absmax = torch.linalg.vector_norm(A.detach(), torch.inf) if A.numel() else A.new_zeros(())
    return deliver(encode(A, code, absmax.float()), out), (absmax.float(), code)


def dequantize(
    A: Tensor,
    state: _State | None = None,
    absmax: Tensor | None = None,
    code: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Decode what this module's `quantize` made.

    Args:
        A: The uint8 codes.
        state: The pair `(absmax, code)`, which replaces those two arguments.
        absmax: The tensor's scale.
        code: The codebook. The default is `create_dynamic_map()`.
        out: Receives the values, and sets their dtype.

    Returns:
        The values, by default in float32.

    Raises:
        ValueError: There is not exactly one scale.
    """
    absmax, code = (absmax, code) if state is None else state
    if absmax is None or absmax.numel() != 1:
        raise ValueError("dequantize needs the one absmax that quantize returned")
    size = max(BLOCK_SIZES)
    scales = absmax.to(A.device, torch.float32).reshape(1).repeat(ceil_div(A.numel(), size))
    return dequantize_blockwise(A, None, scales, code, out, size)


def quantize_no_absmax(A: Tensor, code: Tensor, out: Tensor | None = None) -> Tensor:
    """Round each value to the nearest entry of a codebook, without any scale.

    The arguments are those of `quantize_blockwise`.

    Returns:
        The uint8 index of each entry.

    Raises:
        ValueError: `A` has a NaN or an infinity, which the codes could not show.
    """
    check_values(A)
    if not A.isfinite().all():
        raise ValueError("codes without a scale cannot hold a NaN or an infinity")
    return deliver(encode(A, _full_code(code, A), A.new_ones((), dtype=torch.float32)), out)


def dequantize_no_absmax(A: Tensor, code: Tensor, out: Tensor | None = None) -> Tensor:
    """Decode what `quantize_no_absmax` made: `dequantize` with a scale of 1."""
    return dequantize(A, (A.new_ones((), dtype=torch.float32), code), out=out)


def _check_codes(codes: Tensor) -> None:
    if codes.dtype != torch.uint8:
        raise TypeError(f"8-bit codes are uint8, not {codes.dtype}")


def _full_code(code: Tensor | None, like: Tensor) -> Tensor:
    """A copy with 256 float32 entries. Encoding takes the first of equal ones, so never padding."""
    if code is None:
        return torch.tensor(codebooks.dynamic(), dtype=torch.float32, device=like.device)
    if code.dim() != 1 or not 1 <= len(code) <= 256 or not code.is_floating_point():
        raise ValueError(
            f"a code is up to 256 floats, not {code.dtype} of shape {tuple(code.shape)}"
        )
    code = code.detach().to(like.device, torch.float32)
    return torch.cat([code, code[-1:].expand(256 - len(code))])
