"""Choose each block's scale for the least squared error."""

import dataclasses
import functools

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.blocks import as_blocks, ceil_div, chunks
from kbit.formats.codebooks import NF4
from kbit.formats.grid import Grid
from kbit.formats.levels import Levels, levels_for, levels_of
from kbit.formats.scales import DOUBLE_QUANTIZED, E4M3, E8M0, TwoLevelScales
from kbit.formats.tensor import block_length, block_scales
from kbit.kernels import dispatch
from kbit.kernels.interface import Rounding, Search
from kbit.methods.codes import steps_of, with_codes
from kbit.methods.ranges import by_statistics, covering
from kbit.methods.rtn import round_to_nearest
from kbit.methods.scales import encode_nested
from kbit.ops.modes import readable

_FEWEST_ROWS = 64  # for a column's size to be more than noise
# Multiples of the absmax scale to start from, by the width of a code. Each is then refitted.
_FACTORS = {
    1: [1.0],
    2: [1.0, 0.4, 0.5, 0.62, 0.75, 0.87, 1.15, 1.35, 1.6],
    3: [1.0, 0.58, 0.66, 0.73, 0.8, 0.87, 0.93, 1.08, 1.18],
    4: [1.0, 0.76, 0.81, 0.86, 0.9, 0.95, 1.05, 1.11, 1.18, 1.27, 1.38],
    8: [1.0, 0.99, 1.01, 1.02],
}
_SHRINKAGES = [0.9**power for power in range(32)]  # for training, which may clip far more
# How many codes away a two-level scale is sought, and the last code that is finite.
_NEIGHBOURS = {
    DOUBLE_QUANTIZED: ((0, 1, -1), 255),
    E8M0: ((0, 1, -1), 254),
    E4M3: ((0, *range(-3, 0), *range(1, 7)), 126),
}


def squared_error(tensor: QuantizedTensor, values: Tensor) -> Tensor:
    return tensor.dequantize().float().sub_(values).square_().sum()


def search_scales(values: Tensor, format: Format) -> QuantizedTensor:
    """`values` under searched scales, or rounded to nearest if that is as good."""
    start, values = round_to_nearest(values, format), readable(values.detach())
    if not values.numel() or values.is_meta:
        return start
    limit = squared_error(start, values)
    for importance in (_guess_importance(values), None) if values.dim() == 2 else (None,):
        found = with_codes(values, with_searched_scales(start, values, importance))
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
    tensor: QuantizedTensor, values: Tensor, importance: Tensor | None
) -> QuantizedTensor:
    """With new scales, for which the codes have yet to be chosen.

    `importance` weighs the errors along the last dimension. If it has several rows, they serve
    equal runs of the tensor's rows.
    """
    parts, levels = tensor.format._parts, levels_of(tensor.format, tensor.device)
    best = functools.partial(_best, values, importance, levels, block_length(tensor), tensor.zeros)
    if parts.scales.signed:  # the others are too coarse for a refit to survive
        factors = _FACTORS[min(bits for bits in _FACTORS if bits >= parts.codes.bits)]
        # A negative scale mirrors the levels, which suits half the blocks if that changes them.
        is_symmetric = levels.ascending == tuple(-value for value in reversed(levels.ascending))
        if not is_symmetric and tensor.zeros is None and parts.codes.bits < 8:
            factors = factors + [-factor for factor in factors]
        steps = steps_of(tensor)
        found = best(steps.new_tensor(factors)[:, None] * steps, refit=True)
        tensor = _with_scales(tensor, found / parts.codes.unit)
    if not isinstance(parts.scales, TwoLevelScales):
        return tensor
    shifts, last = _NEIGHBOURS[parts.scales]
    codes = torch.stack([(tensor.scales.int() + shift).clamp(0, last).byte() for shift in shifts])
    codes[0] = tensor.scales
    candidates = torch.stack([block_scales(dataclasses.replace(tensor, scales=c)) for c in codes])
    chosen = candidates == best(candidates, refit=False)
    return dataclasses.replace(tensor, scales=codes.gather(0, chosen.byte().argmax(0, True))[0])


def _with_scales(tensor: QuantizedTensor, scales: Tensor) -> QuantizedTensor:
    """With these in the place of plain or nested scales. They may be negative."""
    if not tensor.format.nested:
        return dataclasses.replace(tensor, scales=scales.to(tensor.scales.dtype))
    # A zero offset keeps small scales exact, where signs are mixed and the mean says nothing.
    offset = scales.mean(0, keepdim=True) * (scales.min() >= 0)
    codes, outer, _, offset = encode_nested(scales, offset)
    return dataclasses.replace(tensor, scales=codes, outer_scales=outer, scale_offset=offset)


def search_grid(
    x: Tensor, grid: Grid, block_size: int, zero_point: bool, importance: Tensor | None = None
) -> Rounding:
    """Where training starts from: the best of the scale that covers a block and smaller ones."""
    if grid.kind == "signs":
        return by_statistics(x, grid, block_size, False)
    scales, zeros = covering(as_blocks(x.reshape(-1).float(), block_size), grid, zero_point)
    whole = tuple(range(int(grid.lowest), int(grid.highest) + 1))
    levels = levels_for(NF4 if grid.kind == "nf4" else whole, x.device, "even")
    candidates = scales.new_tensor(_SHRINKAGES)[:, None] * scales
    best = _best(x, importance, levels, block_size, zeros, candidates, refit=False)
    return Rounding(grid, block_size, best, zeros)


def _best(
    values: Tensor,
    importance: Tensor | None,
    levels: Levels,
    size: int,
    zeros: Tensor | None,
    candidates: Tensor,
    refit: bool,
) -> Tensor:
    flat, found = values.reshape(-1), []
    for some, own in chunks(len(flat), size := min(size, len(flat))):
        count, weights = len(flat[some]), None
        if importance is not None:
            table = importance.view(-1, width := importance.shape[-1])
            first, end = some.start // width, ceil_div(some.start + count, width)
            rows = torch.arange(first, end, device=flat.device) * table.numel() // len(flat)
            weights = table[rows].view(-1)[some.start % width :][:count]
        elif count % size:  # the padding is not to count
            weights = candidates.new_ones(count)
        blocks = as_blocks(flat[some].float(), size).contiguous()
        weights = None if weights is None else as_blocks(weights, size)
        choices = candidates[:, own].contiguous(), None if zeros is None else zeros[own]
        found.append(dispatch.best_scales(Search(blocks, weights, levels, *choices, refit)))
    return torch.cat(found)
