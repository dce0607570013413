"""An optimizer step, a chunk at a time: decode the moments, apply the rule, encode them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kbit.formats.blocks import CHUNK, as_blocks, ceil_div
from kbit.formats.moments import (
    CODE_UNIT,
    MOMENT_BLOCK,
    SMALLEST_SCALE,
    MomentCode,
    moment_levels,
    moment_ramps,
)
from kbit.kernels.reference import rules
from kbit.kernels.update_args import HASH, Batch, Rule, split_state


class _Chunk(NamedTuple):
    values: slice
    blocks: slice
    grad: Tensor
    param: Tensor
    direction: Tensor
    moments: list[Tensor]


def decode_moment(codes: Tensor, scales: Tensor, table: Tensor) -> Tensor:
    values = as_blocks(table[codes.to(torch.int32)], MOMENT_BLOCK) * scales[:, None]
    return values.view(-1)[: len(codes)]


def encode_moment(
    values: Tensor, code: MomentCode, scale: Tensor | None = None, noise: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Codes for flat float32 values, and each block's scale: its extreme, or the one given.

    With 32 bits of `noise` for each, a value goes to the farther of the levels around it as often
    as makes the mean right. That needs a dynamic code.
    """
    blocks, levels = as_blocks(values, MOMENT_BLOCK), moment_levels(code, values.device)
    if scale is None:
        least, most = blocks.aminmax(dim=1)
        scale = least.where(-least > most, most)
    scales = scale.masked_fill(scale.abs() < SMALLEST_SCALE, 0).expand(len(blocks))
    scaled = blocks * scales.reciprocal().masked_fill(scales == 0, 0)[:, None]
    scaled = scaled.view(-1)[: len(values)]
    if noise is not None:
        return _stochastic_codes(scaled, code, noise), scales
    position = levels.nearest(scaled).masked_fill(scaled.isnan(), 0)
    return levels.codes[position].to(torch.uint8), scales


def _stochastic_codes(scaled: Tensor, code: MomentCode, noise: Tensor) -> Tensor:
    ramps, size = moment_ramps(code, scaled.device), scaled.abs().nan_to_num(0).clamp_max(1)
    _, slope, start, other_slope, other_start, least = ramps[
        :, torch.bucketize(size, ramps[0, 1:8], right=True)
    ]
    place = torch.minimum(size * slope + start, size * other_slope + other_start)
    place = place.maximum(least * (scaled > 0)).int()
    total = place.where(scaled >= 0, -place) + noise // (2**32 // CODE_UNIT)
    return (total // CODE_UNIT + code.table.index(0)).clamp(0, 255).to(torch.uint8)


def _chunks(rule: Rule, batch: Batch, index: int) -> Iterator[_Chunk]:
    param, grad = batch.params[index].detach().view(-1), batch.grads[index].detach().view(-1)
    state, device = split_state(param, batch.states[index]), param.device
    wide = torch.promote_types(param.dtype, torch.float32)
    factor = rule.gradient_scale * (1 if batch.factors is None else batch.factors[0, index])
    for start in range(0, len(param), CHUNK):
        values = slice(start, start + CHUNK)
        blocks = slice(start // MOMENT_BLOCK, ceil_div(values.stop, MOMENT_BLOCK))
        moments = [part[values].to(device) for part in state[: len(rule.keep)]]
        for i, code in enumerate(batch.codes):
            scales = state[len(moments) + i][blocks].to(device)
            moments[i] = decode_moment(moments[i], scales, moment_levels(code, device).codebook)
        g, p = grad[values].to(wide), param[values].to(wide)
        direction, moments = rules.BY_NAME[rule.name](rule, g * factor + p * rule.l2, moments)
        moments = [moment.float() for moment in moments]
        yield _Chunk(values, blocks, g, p, direction + p * rule.decay, moments)


def update(rule: Rule, batch: Batch) -> None:
    factors, slow = batch.factors, batch.stochastic_moments(rule)
    for index, param in enumerate(batch.params):
        state = split_state(param, batch.states[index])
        lr = rule.lr * (1 if factors is None else factors[1, index])
        for chunk in _chunks(rule, batch, index):
            moved = chunk.param - chunk.direction * lr
            noise = _noise(moved, batch.seeds[index] + chunk.values.start) if batch.seeds else None
            if noise is not None and batch.stochastic:
                moved = _round_stochastically(moved, noise)
            param.detach().view(-1)[chunk.values] = moved
            for i, moment in enumerate(chunk.moments):
                if batch.codes:
                    given = None if factors is None or len(factors) == 2 else factors[2 + i, index]
                    own = noise if slow >> i & 1 and batch.codes[i].is_dynamic else None
                    moment, scales = encode_moment(moment, batch.codes[i], given, own)
                    state[len(batch.codes) + i][chunk.blocks] = scales
                state[i][chunk.values] = moment


def measure(rule: Rule, batch: Batch) -> Tensor:
    columns = []
    for index in range(len(batch.params)):
        norms, extremes = [], []
        for chunk in _chunks(rule, batch, index):
            vectors = chunk.grad, chunk.param, chunk.direction
            norms.append(torch.stack([vector.square().sum().float() for vector in vectors]))
            extremes.append([moment.abs().amax() for moment in chunk.moments])
        largest = [torch.stack(each).amax() for each in zip(*extremes, strict=True)]
        columns.append(torch.stack([*torch.stack(norms).sum(0).sqrt(), *largest]))
    return torch.stack(columns, 1)


def _noise(values: Tensor, first: int) -> Tensor:
    """32 bits for each value, hashed from a count that starts at `first`."""
    noise = torch.arange(first, first + len(values), device=values.device) & 0xFFFFFFFF
    for shift, multiplier in zip((16, 13), HASH, strict=True):
        noise = (noise ^ noise >> shift) * multiplier & 0xFFFFFFFF
    return noise


def _round_stochastically(values: Tensor, noise: Tensor) -> Tensor:
    """To bfloat16's precision, by adding 16 bits of noise below it and truncating."""
    bits = values.view(torch.int32) + (noise >> 16).to(torch.int32) & -(2**16)
    return bits.view(torch.float32).where(values == values, values)
