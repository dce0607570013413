"""An optimizer step over many tensors in one launch. Each program takes one tile of one tensor."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kbit.formats.moments import MOMENT_BLOCK, SMALLEST_SCALE
from kbit.kernels.triton.codec import magnitude_bits
from kbit.kernels.triton.launcher import launch
from kbit.kernels.triton.rules import apply_rule
from kbit.kernels.updates import (
    CODE_TABLE,
    HASH,
    Batch,
    Rule,
    code_tables,
    table_of,
    totals,
    upload,
)

_BLOCK, _SMALLEST_SCALE = tl.constexpr(MOMENT_BLOCK), tl.constexpr(SMALLEST_SCALE)
_CODE_TABLE = tl.constexpr(CODE_TABLE)
_FIRST_TILE, _SEED, _GRAD, _COUNT, _PARAM, _STATE = map(tl.constexpr, range(6))  # a row's columns
_HASH0, _HASH1 = map(tl.constexpr, HASH)
_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
# A warp for each block, so that its scale is found with no barrier.
_BLOCKS, _WARPS = 4, 4


@triton.jit
def _pointers(
    row: tl.tensor,
    COLUMN: tl.constexpr,
    first: tl.tensor,
    index: tl.tensor,
    TYPE: tl.constexpr,
    mask: tl.tensor,
) -> tl.tensor:
    start = tl.load(row + COLUMN).to(tl.pointer_type(TYPE)) + first
    if mask is None:
        # Eight values for each thread, whatever their type, so that no layout is converted.
        start = tl.multiple_of(start, 8 if TYPE.is_uint8() else 16)
    return start + index


@triton.jit
def _nearest_code(x: tl.tensor, buckets: tl.tensor, SIGNED: tl.constexpr) -> tl.tensor:
    """By way of the `bucket_table`."""
    SHIFT: tl.constexpr = 16 + SIGNED
    key = x.to(tl.int32, bitcast=True)
    if SIGNED:
        key ^= key >> 31
    entry = tl.load(buckets + (x.to(tl.uint32, bitcast=True) >> SHIFT))
    return ((entry + key) >> SHIFT).to(tl.uint8)


@triton.jit
def _load_moment(
    row: tl.tensor,
    tables: tl.tensor,
    first: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    WHICH: tl.constexpr,
    MOMENTS: tl.constexpr,
) -> tl.tensor:
    if WHICH >= MOMENTS:
        moment = tl.zeros(index.shape, tl.float32)
    elif tables is None:
        moment = tl.load(_pointers(row, _STATE + WHICH, first, index, tl.float32, mask), mask)
    else:
        codes = tl.load(_pointers(row, _STATE + WHICH, first, index, tl.uint8, mask), mask)
        scales, inside = _scale_pointers(row, _STATE + MOMENTS + WHICH, first, index)
        values = tl.load(tables + _CODE_TABLE * WHICH + codes.to(tl.int32))
        moment = values.to(tl.float32, bitcast=True) * tl.load(scales, inside)[:, None]
    return moment


@triton.jit
def _scale_pointers(
    row: tl.tensor, COLUMN: tl.constexpr, first: tl.tensor, index: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    block = tl.arange(0, index.shape[0])
    scales = tl.load(row + COLUMN).to(tl.pointer_type(tl.float32)) + first // _BLOCK
    return scales + block, block * _BLOCK < tl.load(row + _COUNT) - first


@triton.jit
def _store_moment(
    row: tl.tensor,
    tables: tl.tensor,
    given: tl.tensor,
    first: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    moment: tl.tensor,
    WHICH: tl.constexpr,
    MOMENTS: tl.constexpr,
    SIGNED: tl.constexpr,
) -> None:
    if tables is None:
        tl.store(_pointers(row, _STATE + WHICH, first, index, tl.float32, mask), moment, mask)
    else:
        if given is not None:
            scale = tl.full((index.shape[0],), given, tl.float32)
            tl.debug_barrier()  # other warps may not have read the old scales yet
        elif SIGNED:  # with the sign as the lowest bit, one unsigned maximum finds the extreme
            bits = moment.to(tl.uint32, bitcast=True)
            key = tl.max((bits << 1 | bits >> 31) ^ 1, 1) ^ 1
            scale = (key >> 1 | key << 31).to(tl.float32, bitcast=True)
        else:
            scale = tl.max(moment.to(tl.uint32, bitcast=True), 1).to(tl.float32, bitcast=True)
        scale = tl.where(tl.abs(scale) < _SMALLEST_SCALE, 0.0, scale)
        scales, inside = _scale_pointers(row, _STATE + MOMENTS + WHICH, first, index)
        tl.store(scales, scale, inside)
        x = moment * tl.div_rn(1.0, tl.where(scale == 0, float("inf"), scale))[:, None]
        codes = _nearest_code(x, tables + (_CODE_TABLE * WHICH + 256), SIGNED)
        tl.store(_pointers(row, _STATE + WHICH, first, index, tl.uint8, mask), codes, mask)


@triton.jit
def _round_stochastically(values: tl.tensor, counter: tl.tensor) -> tl.tensor:
    noise = (counter ^ counter >> 16) * _HASH0
    noise = (noise ^ noise >> 13) * _HASH1
    bits = (values.to(tl.uint32, bitcast=True) + (noise >> 16)) >> 16
    return tl.where(values == values, bits, 0x7FC0).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _masked(values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if mask is not None:
        values = tl.where(mask, values, 0.0)
    return values


@triton.jit
def _step_tile(
    c: tl.tensor,
    row: tl.tensor,
    tables: tl.tensor,
    factors: tl.tensor,
    partials: tl.tensor,
    tensors: tl.tensor,
    first: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    RULE: tl.constexpr,
    MOMENTS: tl.constexpr,
    SIGNS: tl.constexpr,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    GIVEN_SCALES: tl.constexpr,
) -> None:
    lr, gradient_scale = tl.load(c), tl.load(c + 1)
    if factors is not None:
        gradient_scale *= tl.load(factors)
        lr *= tl.load(factors + tensors)
    param = _pointers(row, _PARAM, first, index, PARAM, mask)
    p = tl.load(param, mask).to(tl.float32)
    grad = tl.load(_pointers(row, _GRAD, first, index, GRAD, mask), mask).to(tl.float32)
    direction, m0, m1, m2 = apply_rule(
        c,
        grad * gradient_scale + p * tl.load(c + 2),
        _load_moment(row, tables, first, index, mask, 0, MOMENTS),
        _load_moment(row, tables, first, index, mask, 1, MOMENTS),
        _load_moment(row, tables, first, index, mask, 2, MOMENTS),
        RULE,
        MOMENTS,
    )
    direction += p * tl.load(c + 3)
    moments = _masked(m0, mask), _masked(m1, mask), _masked(m2, mask)
    if partials is not None:
        vectors, tiles = (grad, p, direction), tl.num_programs(0).to(tl.int64)
        for i in tl.static_range(3):
            tl.store(partials + i * tiles, tl.sum(_masked(vectors[i] * vectors[i], mask)))
        for i in tl.static_range(MOMENTS):
            largest = tl.max(magnitude_bits(moments[i])).to(tl.float32, bitcast=True)
            tl.store(partials + (3 + i) * tiles, largest)
    else:
        p -= direction * lr
        if STOCHASTIC:
            counter = (tl.load(row + _SEED) + first).to(tl.uint32) + index.to(tl.uint32)
            tl.store(param, _round_stochastically(p, counter), mask)
        else:
            tl.store(param, p.to(PARAM), mask)
        for i in tl.static_range(MOMENTS):
            given = tl.load(factors + (2 + i) * tensors) if GIVEN_SCALES else None
            _store_moment(
                row, tables, given, first, index, mask, moments[i], i, MOMENTS, SIGNS >> i & 1
            )


@triton.jit(do_not_specialize=["tensors"])
def update_kernel(
    table: tl.tensor,
    tables: tl.tensor,
    factors: tl.tensor,
    partials: tl.tensor,
    tensors: tl.tensor,
    RULE: tl.constexpr,
    MOMENTS: tl.constexpr,
    SIGNS: tl.constexpr,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    GIVEN_SCALES: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = _STATE + MOMENTS * (1 if tables is None else 2)
    tile, rows = tl.program_id(0), table + 8
    low, high = tensors * 0, tensors
    while high - low > 1:
        middle = (low + high) >> 1
        reached = tl.load(rows + middle * WIDTH) <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    row = rows + low * WIDTH
    if factors is not None:
        factors += low
    if partials is not None:
        partials += tile

    first = (tile - tl.load(row + _FIRST_TILE)) * (BLOCKS * _BLOCK)
    left = tl.load(row + _COUNT) - first
    index = tl.arange(0, BLOCKS)[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    addresses = tl.load(row + _GRAD)
    for column in tl.static_range(_PARAM, _STATE + MOMENTS):
        addresses |= tl.load(row + column)
    c = table.to(tl.pointer_type(tl.float32))
    args = c, row, tables, factors, partials, tensors, first, index
    # Only a whole, aligned tile can use wide loads and stores.
    if (left >= BLOCKS * _BLOCK) & (addresses & 15 == 0):
        _step_tile(*args, None, RULE, MOMENTS, SIGNS, PARAM, GRAD, STOCHASTIC, GIVEN_SCALES)
    else:
        _step_tile(*args, index < left, RULE, MOMENTS, SIGNS, PARAM, GRAD, STOCHASTIC, GIVEN_SCALES)


def _launch(rule: Rule, batch: Batch, table: bytes, tiles: int, partials: Tensor | None) -> None:
    device, factors = batch.params[0].device, batch.factors
    launch(
        update_kernel,
        (tiles,),
        (upload(table, torch.int64, device), code_tables(batch.codes, device), factors, partials),
        len(batch.params),
        RULE=rule.name,
        MOMENTS=len(rule.keep),
        SIGNS=sum(code.signed << i for i, code in enumerate(batch.codes)),
        PARAM=_TYPES[batch.params[0].dtype],
        GRAD=_TYPES[batch.grads[0].dtype],
        STOCHASTIC=batch.seeds is not None,
        GIVEN_SCALES=factors is not None and len(factors) > 2,
        BLOCKS=_BLOCKS,
        num_warps=_WARPS,
    )


def update(rule: Rule, batch: Batch) -> None:
    table, tiles = table_of(rule, batch, _BLOCKS * MOMENT_BLOCK)
    _launch(rule, batch, table, sum(tiles), None)


def measure(rule: Rule, batch: Batch) -> Tensor:
    table, tiles = table_of(rule, batch, _BLOCKS * MOMENT_BLOCK)
    partials = batch.params[0].new_empty(3 + len(rule.keep), sum(tiles), dtype=torch.float32)
    _launch(rule, batch, table, sum(tiles), partials)
    return totals(partials, tiles)
