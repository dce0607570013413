"""Fake quantization as one autograd node, and the packing of the very levels that it gives."""

from typing import Any

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.grid import Grid
from kbit.formats.packing import pack
from kbit.formats.tensor import check_float_type, part_names
from kbit.kernels import dispatch
from kbit.kernels.interface import Rounding
from kbit.kernels.reference import rounding as reference
from kbit.ops.encoding import chunks
from kbit.ops.modes import is_observed, needs_gradient


def with_gain(how: Rounding, gain: Tensor | None, bounds: Tensor | None = None) -> Rounding:
    """`how`, with its scales times `exp(gain)` and its grid between `bounds`."""
    if gain is not None and how.scales is not None:
        how = Rounding(how.grid, how.block_size, how.scales * gain.float().exp(), how.zeros)
    if bounds is not None:
        between: Any = bounds[0], bounds[1]  # the reference takes tensors here, and reads neither
        how = Rounding(Grid(*between), how.block_size, how.scales, how.zeros)
    return how


def _backend(x: Tensor, how: Rounding) -> Any:
    plain = not is_observed(x) and not isinstance(how.grid.lowest, Tensor)
    return dispatch.rounding_backend(x, how.grid) if plain else reference


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor | None, bounds: Tensor | None, mask: bool, *parts: Any
    ) -> Tensor:
        grid, block_size, scales, zeros = parts
        x, how = x.contiguous(), with_gain(Rounding(grid, block_size, scales, zeros), gain, bounds)
        ctx.save_for_backward(x, bounds, how.scales, zeros)
        ctx.options = grid, block_size, mask
        y: Tensor = _backend(x, how).fake_quantize(x, how)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (grid, block_size, mask), needs = ctx.options, ctx.needs_input_grad
        grad_x, grad_gain, grad_bounds = grad, None, None
        if mask or needs[1] or needs[2]:
            x, bounds, scales, zeros = ctx.saved_tensors
            how = with_gain(Rounding(grid, block_size, scales, zeros), None, bounds)
            # Only the reference can be differentiated again.
            backend = (
                reference if torch.is_grad_enabled() or is_observed(grad) else _backend(x, how)
            )
            grad_x, sums = backend.fake_quantize_backward(grad.contiguous(), x, how, mask)
            grad_gain = sums if needs[1] else None
            grad_bounds = reference.bounds_gradient(grad, x, how) if needs[2] else None
        return grad_x, grad_gain, grad_bounds, None, None, None, None, None


def _is_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def fake_quantize(
    x: Tensor,
    how: Rounding,
    gain: Tensor | None = None,
    bounds: Tensor | None = None,
    mask: bool = True,
) -> Tensor:
    """`x` rounded by `with_gain(how, gain, bounds)`, with straight-through gradients.

    Those of `gain` and `bounds` are as in Esser et al., "Learned Step Size Quantization", 2020.
    With `mask`, a value that was clipped gets no gradient.
    """
    check_float_type(x.dtype)
    if not x.numel():
        return x.clone()
    if how.scales is not None and how.scales.device != x.device:
        raise ValueError(
            f"the values are on {x.device}, but their scales are on {how.scales.device}"
        )
    if gain is not None and gain.device != x.device:
        raise ValueError(f"the values are on {x.device}, but their gain is on {gain.device}")
    if x.dim() > 3 and how.block_size == x.numel() and _is_channels_last(x):
        return fake_quantize(x.movedim(1, -1), how, gain, bounds, mask).movedim(-1, 1)
    y: Tensor
    if needs_gradient(x, gain):
        y = _FakeQuantize.apply(x, gain, bounds, mask, *how)  # type: ignore[no-untyped-call]
    else:
        how = with_gain(how, gain, bounds)
        y = _backend(x, how).fake_quantize(x.contiguous(), how)
    return y


@torch.no_grad()
def pack_levels(x: Tensor, how: Rounding, format: Format) -> QuantizedTensor:
    """The tensor that decodes to `fake_quantize(x, how)`. `format` has `how`'s blocks."""
    assert how.scales is not None
    flat, size, packed = x.reshape(-1), how.block_size, []
    for some, blocks in chunks(len(flat), size):
        values, (scales, zeros) = flat[some], (t if t is None else t[blocks] for t in how[2:])
        codes = _codes(values, Rounding(how.grid, size, scales, zeros), format)
        packed.append(pack(codes.view(-1)[: len(values)], format.bits))
    parts = {
        "codes": torch.cat(packed) if packed else flat.new_empty(0, dtype=torch.uint8),
        "scales": how.scales.clone(),
        "codebook": how.scales.new_tensor(format.codebook or ()),
        "zeros": None if how.zeros is None else how.zeros.clone(),
    }
    named: Any = {name: parts[name] for name in part_names(format)}
    return QuantizedTensor(format, x.shape, x.dtype, **named)


def _codes(values: Tensor, how: Rounding, format: Format) -> Tensor:
    scaled = reference.scaled_blocks(values, how)[0].nan_to_num(0)
    if how.grid.kind == "nf4":
        return reference.nf4_codes(scaled)[0].to(torch.uint8)
    levels = reference.nearest_levels(scaled, how.grid, how.zeros)[0]
    if how.zeros is not None:
        levels = (levels + how.zeros[:, None]).nan_to_num(0)
    if format.codebook is None:
        return levels.to(torch.int8).view(torch.uint8)
    return (levels > 0 if how.grid.kind == "signs" else levels - format.codebook[0]).to(torch.uint8)
