"""Choose each block's scale for the least squared error."""

import dataclasses

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.format import FORMATS, unit_of
from kbit.formats.levels import levels_of
from kbit.formats.scales import block_scales
from kbit.formats.tensor import block_length
from kbit.kernels import dispatch
from kbit.kernels.reference.codec import as_blocks
from kbit.ops.encoding import chunks, steps_of, with_nearest_codes
from kbit.ops.nesting import encode_nested

_FEWEST_ROWS = 64  # for a column's size to be more than noise
# Multiples of the absmax scale to start from, by the width of a code. Each is then refitted.
_FACTORS = {
    1: [1.0],
    2: [1.0, 0.4, 0.5, 0.62, 0.75, 0.87, 1.15, 1.35, 1.6],
    3: [1.0, 0.58, 0.66, 0.73, 0.8, 0.87, 0.93, 1.08, 1.18],
    4: [1.0, 0.76, 0.81, 0.86, 0.9, 0.95, 1.05, 1.11, 1.18, 1.27, 1.38],
    8: [1.0, 0.99, 1.01, 1.02],
}


def squared_error(tensor: QuantizedTensor, values: Tensor) -> Tensor:
    return tensor.dequantize().float().sub_(values).square_().sum()


def improve(start: QuantizedTensor, values: Tensor) -> QuantizedTensor:
    """`values` under searched scales, or `start`, their rounding to nearest, if that is as good."""
    if not values.numel() or values.is_meta:
        return start
    limit = squared_error(start, values)
    for importance in (_guess_importance(values), None) if values.dim() == 2 else (None,):
        found = with_nearest_codes(values, with_searched_scales(start, values, importance))
        if squared_error(found, values) < limit:
            return found
    return start


def _guess_importance(weight: Tensor) -> Tensor | None:
    """Training gives small weights to columns with large inputs, and there an error counts more."""
    if len(weight) < _FEWEST_ROWS:
        return None
    sizes = weight.abs().mean(0, dtype=torch.float32)
    return (sizes.median() / sizes).nan_to_num(1).clamp(1 / 4, 4).square()


def with_searched_scales(
    start: QuantizedTensor, values: Tensor, importance: Tensor | None
) -> QuantizedTensor:
    """Its codes are stale. `importance` weighs the errors along the last dimension."""
    format, steps = start.format, steps_of(start)
    kind = FORMATS[format.name].scale_table
    if kind:  # only the file's own scales will do
        shifts = (0, 1, -1) if kind == "e8m0" else (0, *range(-3, 0), *range(1, 7))
        return _best_neighbours(start, values, importance, shifts, 254 if kind == "e8m0" else 126)
    factors = _FACTORS[format.bits]
    # A negative scale mirrors the levels, which suits half of the blocks unless they are symmetric.
    if not levels_of(format, start.device).symmetric and start.zeros is None and format.bits < 8:
        factors = factors + [-factor for factor in factors]
    candidates = steps.new_tensor(factors)[:, None] * steps
    best = _best(start, values, importance, candidates, refit=True) / unit_of(format)
    if not format.nested:
        return dataclasses.replace(start, scales=best)
    return _best_neighbours(with_scales(start, best), values, importance, (0, 1, -1), 255)


def with_scales(tensor: QuantizedTensor, scales: Tensor) -> QuantizedTensor:
    """With these in the place of plain or nested scales. They may be negative."""
    if not tensor.format.nested:
        return dataclasses.replace(tensor, scales=scales)
    # A zero offset keeps small scales exact, where signs are mixed and the mean says nothing.
    offset = scales.mean(0, keepdim=True) * (scales.min() >= 0)
    codes, outer, _, offset = encode_nested(scales, offset)
    return dataclasses.replace(tensor, scales=codes, outer_scales=outer, scale_offset=offset)


def _best_neighbours(
    tensor: QuantizedTensor,
    values: Tensor,
    importance: Tensor | None,
    shifts: tuple[int, ...],
    last: int,
) -> QuantizedTensor:
    """Of the 8-bit scale codes that are `shifts` away."""
    codes = torch.stack([(tensor.scales.int() + shift).clamp(0, last).byte() for shift in shifts])
    codes[0] = tensor.scales
    candidates = torch.stack([block_scales(dataclasses.replace(tensor, scales=c)) for c in codes])
    chosen = candidates == _best(tensor, values, importance, candidates, refit=False)
    return dataclasses.replace(tensor, scales=codes.gather(0, chosen.byte().argmax(0, True))[0])


def _best(
    like: QuantizedTensor,
    values: Tensor,
    importance: Tensor | None,
    candidates: Tensor,
    refit: bool,
) -> Tensor:
    flat, levels, found = values.reshape(-1), levels_of(like.format, like.device), []
    size = min(block_length(like), len(flat))
    for some, blocks in chunks(len(flat), size):
        count, weights = len(flat[some]), None
        if importance is not None:
            offset = some.start % len(importance)
            weights = importance.repeat((offset + count) // len(importance) + 1)[offset:][:count]
        elif count % size:  # the padding is not to count
            weights = candidates.new_ones(count)
        found.append(
            dispatch.best_scales(
                as_blocks(flat[some].float(), size).contiguous(),
                None if weights is None else as_blocks(weights, size),
                levels,
                candidates[:, blocks].contiguous(),
                None if like.zeros is None else like.zeros[blocks],
                refit,
            )
        )
    return torch.cat(found)
