"""An optimizer step over many tensors in one launch.

A program is one warp, so that it finds a block's scale with no barrier. It steps through the
blocks of one tile of one tensor.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kbit.formats.moments import MOMENT_BLOCK, SMALLEST_SCALE
from kbit.kernels.triton.codec import count_in_bucket, magnitude_bits
from kbit.kernels.triton.launcher import launch
from kbit.kernels.triton.rules import apply_rule
from kbit.kernels.update_args import (
    BUCKETS_AT,
    CODE_TABLE,
    HASH,
    Batch,
    Rule,
    code_tables,
    table_of,
    totals,
    upload,
)

_BLOCK, _SMALLEST_SCALE, _CODE_TABLE = map(tl.constexpr, (MOMENT_BLOCK, SMALLEST_SCALE, CODE_TABLE))
_FIRST_TILE, _SEED, _GRAD, _COUNT, _PARAM, _STATE = map(tl.constexpr, range(6))  # a row's columns
_HASH0, _HASH1, _BUCKETS_AT = map(tl.constexpr, (*HASH, BUCKETS_AT))
_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_BLOCKS = 8  # in a tile. On an H100, 1 was 5% slower and 16 no faster.
_REGISTERS = 64  # the rare masked loop would take twice these, and halve the warps in flight


@triton.jit
def _pointers(
    address: tl.tensor, block: tl.tensor, TYPE: tl.constexpr, mask: tl.tensor
) -> tl.tensor:
    start = address.to(tl.pointer_type(TYPE)) + block * _BLOCK
    if mask is None:
        start = tl.multiple_of(start, 16)
    return start + tl.arange(0, _BLOCK)


@triton.jit
def _load_moments(
    state: tl.tensor, tables: tl.tensor, block: tl.tensor, mask: tl.tensor, MOMENTS: tl.constexpr
) -> tl.tensor:
    """Three of them, with zeros for those that the rule has not."""
    TYPE: tl.constexpr = tl.float32 if tables is None else tl.uint8
    stored: tl.tuple = ()
    scales: tl.tuple = ()
    moments: tl.tuple = ()
    for i in tl.static_range(MOMENTS):
        stored += (tl.load(_pointers(state[i], block, TYPE, mask), mask),)
        if tables is not None:
            scales += (tl.load(state[MOMENTS + i].to(tl.pointer_type(tl.float32)) + block),)
    # Without it, the assembler puts some loads after the lookups, which doubles the wait.
    tl.debug_barrier()
    for i in tl.static_range(3):
        if i >= MOMENTS:
            moments += (tl.zeros((_BLOCK,), tl.float32),)
        elif tables is None:
            moments += (stored[i],)
        else:
            values = tl.load(tables + _CODE_TABLE * i + stored[i].to(tl.int32))
            moments += (values.to(tl.float32, bitcast=True) * scales[i],)
    return moments


@triton.jit
def _encode(
    moment: tl.tensor, scale: tl.tensor, table: tl.tensor, noise: tl.tensor, SIGNED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The codes, by way of `moment_buckets`, and the scale: as given, or the extreme."""
    if scale is None:
        bits = moment.to(tl.uint32, bitcast=True)
        if SIGNED:  # with the sign as the lowest bit, one unsigned maximum finds the extreme
            largest = tl.max((bits << 1 | bits >> 31) ^ 1) ^ 1
            extreme = (largest >> 1 | largest << 31).to(tl.float32, bitcast=True)
        else:
            extreme = tl.max(bits).to(tl.float32, bitcast=True)
    else:
        extreme = scale
    extreme = tl.where(tl.abs(extreme) < _SMALLEST_SCALE, 0.0, extreme)
    x = moment * tl.div_rn(1.0, tl.where(extreme == 0, float("inf"), extreme))
    if noise is None:
        codes = count_in_bucket(x, table + _BUCKETS_AT, 16 + SIGNED, SIGNED)
    else:
        codes = _stochastic_codes(x, (table + 256).to(tl.pointer_type(tl.float32)), noise, SIGNED)
    return codes.to(tl.uint8), extreme


@triton.jit
def _stochastic_codes(
    x: tl.tensor, ramps: tl.tensor, noise: tl.tensor, SIGNED: tl.constexpr
) -> tl.tensor:
    """By `moment_ramps`."""
    size = tl.minimum(tl.abs(x) if SIGNED else x, 1.0)
    k = tl.where(size >= tl.load(ramps + 4), 6, 2)
    k += tl.where(size >= _look_up(ramps, k), 1, -1)
    k -= (size < _look_up(ramps, k)).to(tl.int32)
    across = size * _look_up(ramps + 16, k) + _look_up(ramps + 32, k)
    through = size * _look_up(ramps + 48, k) + _look_up(ramps + 64, k)
    least = tl.where(x > 0, tl.load(ramps + 80), 0.0)
    place = tl.maximum(tl.minimum(across, through), least).to(tl.int32)
    if SIGNED:
        place = tl.maximum(tl.where(x < 0, -place, place) + (127 << 22), 0)
    return tl.minimum(place + (noise >> 10).to(tl.int32) >> 22, 255)


@triton.jit
def _look_up(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Among 8, by a shuffle. A load would take two more instructions for its address."""
    return tl.gather(tl.load(table + tl.arange(0, 8)), index, 0)


@triton.jit
def _noise(first: tl.tensor) -> tl.tensor:
    counter = first.to(tl.uint32) + tl.arange(0, _BLOCK).to(tl.uint32)
    noise = (counter ^ counter >> 16) * _HASH0
    return (noise ^ noise >> 13) * _HASH1


@triton.jit
def _round_stochastically(values: tl.tensor, noise: tl.tensor) -> tl.tensor:
    bits = (values.to(tl.uint32, bitcast=True) + (noise >> 16)) >> 16
    return tl.where(values == values, bits, 0x7FC0).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _masked(values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if mask is not None:
        values = tl.where(mask, values, 0.0)
    return values


@triton.jit
def _step_block(
    c: tl.tensor,
    row: tl.tensor,
    tables: tl.tensor,
    factors: tl.tensor,
    partials: tl.tensor,
    tensors: tl.tensor,
    l2: tl.tensor,
    block: tl.tensor,
    mask: tl.tensor,
    RULE: tl.constexpr,
    MOMENTS: tl.constexpr,
    SIGNS: tl.constexpr,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    GIVEN_SCALES: tl.constexpr,
) -> None:
    lr, gradient_scale, decay = c[0], c[1], c[3]
    if factors is not None:
        gradient_scale *= tl.load(factors)
        lr *= tl.load(factors + tensors)
    param, state = _pointers(row[_PARAM], block, PARAM, mask), row[_STATE:]
    p, grad = tl.load(param, mask), tl.load(_pointers(row[_GRAD], block, GRAD, mask), mask)
    old = _load_moments(state, tables, block, mask, MOMENTS)
    p, grad = p.to(tl.float32), grad.to(tl.float32)
    given = grad * gradient_scale if l2 is None else grad * gradient_scale + p * l2
    direction, m0, m1, m2 = apply_rule(c, given, *old, RULE, MOMENTS)
    direction += p * decay
    moments = _masked(m0, mask), _masked(m1, mask), _masked(m2, mask)
    if partials is not None:
        vectors, tiles = (grad, p, direction), tl.num_programs(0).to(tl.int64)
        for i in tl.static_range(3):
            total = tl.sum(_masked(vectors[i] * vectors[i], mask))
            tl.atomic_add(partials + i * tiles, total, sem="relaxed")  # no other program adds here
        for i in tl.static_range(MOMENTS):
            largest = (partials + (3 + i) * tiles).to(tl.pointer_type(tl.int32))
            tl.atomic_max(largest, tl.max(magnitude_bits(moments[i])), sem="relaxed")
    else:
        p -= direction * lr
        noise = _noise(row[_SEED] + block * _BLOCK) if STOCHASTIC else None
        if STOCHASTIC & 1:
            tl.store(param, _round_stochastically(p, noise), mask)
        else:
            tl.store(param, p.to(PARAM), mask)
        for i in tl.static_range(MOMENTS):
            if tables is None:
                tl.store(_pointers(state[i], block, tl.float32, mask), moments[i], mask)
            else:
                fixed = tl.load(factors + (2 + i) * tensors) if GIVEN_SCALES else None
                own = noise if STOCHASTIC >> (i + 1) & 1 else None
                table = tables + _CODE_TABLE * i
                codes, scale = _encode(moments[i], fixed, table, own, SIGNS >> i & 1)
                tl.store(_pointers(state[i], block, tl.uint8, mask), codes, mask)
                tl.store(state[MOMENTS + i].to(tl.pointer_type(tl.float32)) + block, scale)


@triton.jit(do_not_specialize=["tensors"])
def update_kernel(
    rows: tl.tensor,
    tables: tl.tensor,
    factors: tl.tensor,
    partials: tl.tensor,
    tensors: tl.tensor,
    c: tl.tensor,
    RULE: tl.constexpr,
    MOMENTS: tl.constexpr,
    SIGNS: tl.constexpr,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    GIVEN_SCALES: tl.constexpr,
    HAS_L2: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = _STATE + MOMENTS * (1 if tables is None else 2)
    tile, low, high = tl.program_id(0), tensors * 0, tensors
    while high - low > 1:
        middle = (low + high) >> 1
        reached = tl.load(rows + middle * WIDTH + _FIRST_TILE) <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    row: tl.tuple = ()
    for column in tl.static_range(WIDTH):
        row += (tl.load(rows + low * WIDTH + column),)
    if factors is not None:
        factors += low
    if partials is not None:
        partials += tile

    first = (tile - row[_FIRST_TILE]) * BLOCKS
    left = tl.minimum(row[_COUNT] - first * _BLOCK, BLOCKS * _BLOCK).to(tl.int32)
    addresses = row[_GRAD]
    for column in tl.static_range(_PARAM, _STATE + MOMENTS):
        addresses |= row[column]
    # Only whole, aligned blocks can use wide loads and stores.
    whole = tl.where(addresses & 15 == 0, left // _BLOCK, 0)
    args = c, row, tables, factors, partials, tensors, c[2] if HAS_L2 else None
    for i in range(whole):
        _step_block(
            *args, first + i, None, RULE, MOMENTS, SIGNS, PARAM, GRAD, STOCHASTIC, GIVEN_SCALES
        )
    for i in tl.range(whole, tl.cdiv(left, _BLOCK), disable_licm=True):
        mask = tl.arange(0, _BLOCK) < left - i * _BLOCK
        _step_block(
            *args, first + i, mask, RULE, MOMENTS, SIGNS, PARAM, GRAD, STOCHASTIC, GIVEN_SCALES
        )


def _launch(rule: Rule, batch: Batch, table: bytes, tiles: int, partials: Tensor | None) -> None:
    device, factors = batch.params[0].device, batch.factors
    launch(
        update_kernel,
        (tiles,),
        (upload(table, torch.int64, device), code_tables(batch.codes, device), factors, partials),
        len(batch.params),
        varying=[rule.numbers()],
        RULE=rule.name,
        MOMENTS=len(rule.keep),
        SIGNS=sum(code.signed << i for i, code in enumerate(batch.codes)),
        PARAM=_TYPES[batch.params[0].dtype],
        GRAD=_TYPES[batch.grads[0].dtype],
        # A bit for the parameter, and then one for each moment.
        STOCHASTIC=batch.stochastic | batch.stochastic_moments(rule) << 1,
        GIVEN_SCALES=factors is not None and len(factors) > 2,
        HAS_L2=bool(rule.l2),
        BLOCKS=_BLOCKS,
        num_warps=1,
        maxnreg=_REGISTERS,
    )


def update(rule: Rule, batch: Batch) -> None:
    table, tiles = table_of(batch, _BLOCKS * MOMENT_BLOCK)
    _launch(rule, batch, table, sum(tiles), None)


def measure(rule: Rule, batch: Batch) -> Tensor:
    table, tiles = table_of(batch, _BLOCKS * MOMENT_BLOCK)
    partials = batch.params[0].new_zeros(3 + len(rule.keep), sum(tiles), dtype=torch.float32)
    _launch(rule, batch, table, sum(tiles), partials)
    return totals(partials, tiles)
