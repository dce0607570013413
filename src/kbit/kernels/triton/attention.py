"""One new token's attention over a KV cache.

The cache is split among programs, as in flash-decoding, and a second kernel merges their softmaxes.
A program serves all queries that share a key head. The length is read on the device, so one launch,
or one graph, serves any.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from kbit.formats.blocks import ceil_div
from kbit.kernels.steps import Attend
from kbit.kernels.triton.launcher import launch, tile_for
from kbit.kernels.triton.overlap import await_previous_kernel, overlap_options, prefetch
from kbit.kernels.triton.rows import norm_fields

LARGEST_HEAD = 256
_MOST_SPLITS = 32


@triton.jit
def _heads(
    at: tl.tensor,
    real: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    rotary: tl.tensor,
    row: tl.tensor,
    SIZE: tl.constexpr,
    TURNING: tl.constexpr,
    TILE_D: tl.constexpr,
) -> tl.tensor:
    """The heads that start at a column of addresses, normed and rotated."""
    d = tl.arange(0, TILE_D)[None, :]
    x = tl.load(at + d, real & (d < SIZE), other=0).to(tl.float32)
    if weight is not None:
        inverse = tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + eps)
        x *= inverse * (tl.load(weight + d, d < SIZE, other=0).to(tl.float32) + offset)
    if rotary is not None:
        turns, is_low = d < TURNING, d < TURNING // 2
        across = tl.where(is_low, d + TURNING // 2, d - TURNING // 2)
        partner = tl.load(at + across, real & turns, other=0).to(tl.float32)
        if weight is not None:
            partner *= inverse * (tl.load(weight + across, turns, other=0).to(tl.float32) + offset)
        cos = tl.load(rotary + 2 * row * TURNING + d, turns, other=1).to(tl.float32)
        sin = tl.load(rotary + (2 * row + 1) * TURNING + d, turns, other=0).to(tl.float32)
        x = x * cos + tl.where(is_low, -partner, partner) * sin
    return x.to(at.dtype.element_ty)


@triton.jit
def _capped(scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP != 0:
        scores = (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) * SOFTCAP
    return scores


@triton.jit
def _load_tile(
    cache: tl.tuple, t: tl.tensor, d: tl.tensor, end: tl.tensor, SIZE: tl.constexpr
) -> tl.tuple:
    offsets, inside = t[:, None] * SIZE + d, (t[:, None] < end) & (d < SIZE)
    return tl.load(cache[0] + offsets, inside, other=0), tl.load(
        cache[1] + offsets, inside, other=0
    )


@triton.jit
def _add_tile(
    softmax: tl.tuple,
    queries: tl.tensor,
    tile: tl.tuple,
    seen: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
) -> tl.tuple:
    top, total, sums = softmax
    scores = tl.dot(queries, tl.trans(tile[0]), input_precision="ieee") * scale
    scores = tl.where(seen[None, :] != 0, _capped(scores, SOFTCAP), -float("inf"))
    higher = tl.maximum(top, tl.max(scores, 1))
    weights, fading = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
    narrow = weights.to(queries.dtype)
    sums = tl.dot(narrow, tile[1], sums * fading[:, None], input_precision="ieee")
    return higher, total * fading + tl.sum(weights, 1), sums


@triton.jit
def attend_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    rotary: tl.tensor,
    tokens: tl.tensor,
    layer: tl.tensor,
    partials: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    q_eps: tl.tensor,
    q_offset: tl.tensor,
    k_eps: tl.tensor,
    k_offset: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    TURNING: tl.constexpr,
    SOFTCAP: tl.constexpr,
    TILE_G: tl.constexpr,
    TILE_D: tl.constexpr,
    TILE_T: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pair, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row, head = pair // KV_HEADS, pair % KV_HEADS
    g, d = tl.arange(0, TILE_G), tl.arange(0, TILE_D)[None, :]

    # `Slots.table` says what these are. Tokens are counted from the cache's first slot.
    # A matmul lies between this kernel and any that writes the table, so it need not wait yet.
    first, start = tl.load(layer + 3), pair * tl.load(layer + 2) * SIZE
    keys = tl.multiple_of(tl.load(layer).to(q.dtype), 16) + start
    values = tl.multiple_of(tl.load(layer + 1).to(q.dtype), 16) + start
    mask = tl.load(tokens + 1).to(tl.pointer_type(tl.int8)) + row * tl.load(tokens + 2) + first
    length = tl.load(tokens) - first
    oldest = tl.maximum(length + 1 - tl.load(layer + 4), 0)
    share = tl.cdiv(length - oldest, splits * TILE_T) * TILE_T
    begin = (oldest + split * share).to(tl.int32)
    end = tl.minimum(begin + share, length).to(tl.int32)
    # Nor does that matmul write the cache or the mask. So with EARLY a program's first tile,
    # which in a short cache is its only one, is here before the queries are.
    t = tl.arange(0, TILE_T)
    coming = tl.load(mask + begin + t, begin + t < end, other=0)
    if EARLY:
        early = _load_tile((keys, values), begin + t, d, end, SIZE)
        early_seen, begin = coming, begin + TILE_T
        coming = tl.load(mask + begin + t, begin + t < end, other=0)
    if begin < end:
        lines = tl.minimum(begin * SIZE + tl.arange(0, TILE_T * TILE_D // 64) * 64, end * SIZE - 1)
        prefetch(keys + lines, OVERLAP)
        prefetch(values + lines, OVERLAP)
    await_previous_kernel(OVERLAP)

    at = q + row * q_stride + (head * GROUP + g[:, None]) * SIZE
    real = g[:, None] < GROUP
    queries = _heads(at, real, q_weight, q_eps, q_offset, rotary, row, SIZE, TURNING, TILE_D)
    top, total = tl.full((TILE_G,), -1e30, tl.float32), tl.zeros((TILE_G,), tl.float32)
    sums = tl.zeros((TILE_G, TILE_D), tl.float32)
    if split == splits - 1:  # it has the fewest old tokens, so it takes the new one
        one = tl.zeros((1, 1), tl.int32)
        own = k + row * k_stride + head * SIZE + one
        key = _heads(own, one == 0, k_weight, k_eps, k_offset, rotary, row, SIZE, TURNING, TILE_D)
        value = tl.load(v + row * v_stride + head * SIZE + d, d < SIZE, other=0)
        tl.store(keys + length * SIZE + d, key, d < SIZE)
        tl.store(values + length * SIZE + d, value, d < SIZE)
        top = _capped(tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1) * scale, SOFTCAP)
        total += 1
        sums += value.to(tl.float32)

    if EARLY and begin - TILE_T < end:
        top, total, sums = _add_tile((top, total, sums), queries, early, early_seen, scale, SOFTCAP)
    # The mask is read a tile ahead, since Triton does that only for the operands of a matmul.
    for token in range(begin, end, TILE_T):
        tile, ahead = _load_tile((keys, values), token + t, d, end, SIZE), token + TILE_T + t
        seen, coming = coming, tl.load(mask + ahead, ahead < end, other=0)
        top, total, sums = _add_tile((top, total, sums), queries, tile, seen, scale, SOFTCAP)

    out = partials + ((pair * GROUP + g) * splits + split) * (TILE_D + 4)
    tl.store(out[:, None] + d, sums, real)
    tl.store(out + TILE_D, top, g < GROUP)
    tl.store(out + TILE_D + 1, total, g < GROUP)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    out: tl.tensor,
    partials: tl.tensor,
    sinks: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_D: tl.constexpr,
    TILE_S: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    head, s, d = tl.program_id(0), tl.arange(0, TILE_S), tl.arange(0, TILE_D)
    own = partials + (head * splits + s) * (TILE_D + 4)
    sums = tl.load(own[:, None] + d[None, :], s[:, None] < splits, other=0)
    tops = tl.load(own + TILE_D, s < splits, other=-float("inf"))
    totals = tl.load(own + TILE_D + 1, s < splits, other=0)
    weights = tl.exp(tops - tl.max(tops))
    total = tl.sum(totals * weights)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head % HEADS).to(tl.float32) - tl.max(tops))
    result = tl.sum(sums * weights[:, None], 0) / total
    tl.store(out + head * SIZE + d, result.to(out.dtype.element_ty), d < SIZE)


def attend(step: Attend) -> None:
    q, size, table = step.x, step.head_size, step.slots.table
    rows, heads, kv_heads = len(q), q.shape[1] // size, step.k.shape[1] // size
    processors = (
        torch.cuda.get_device_properties(q.device).multi_processor_count if q.is_cuda else 6
    )
    # With a program on each processor at most, the next matmul sets up sooner.
    pairs, is_long = rows * kv_heads, step.slots.is_long
    is_alone = 16 * pairs <= processors and not is_long
    if is_long:  # as many as fit at once, to keep the memory busy
        splits = min(max(3 * processors // pairs, 2), 2 * _MOST_SPLITS)
    else:
        splits = processors // pairs if is_alone else ceil_div(2 * processors, pairs)
        splits = min(splits, _MOST_SPLITS)
    tile, overlap = max(tile_for(size), 16), overlap_options(q.device)
    partials = q.new_empty(rows, heads, splits, tile + 4, dtype=torch.float32)
    weights = [norm.weight if norm else None for norm in (step.q_norm, step.k_norm)]
    launch(
        attend_kernel,
        (pairs, splits),
        [q, step.k, step.v, *weights, step.rotary, table, table[1 + step.layer], partials],
        *(each.stride(0) for each in (q, step.k, step.v)),
        *(*norm_fields(step.q_norm), *norm_fields(step.k_norm), float(step.scale)),
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        SIZE=size,
        TURNING=0 if step.rotary is None else step.rotary.shape[2],
        SOFTCAP=float(step.softcap),
        TILE_G=max(tile_for(heads // kv_heads), 16),
        TILE_D=tile,
        TILE_T=max(min(128 if is_long else 64, 2**14 // (tile * q.itemsize)), 16),
        EARLY=is_alone,
        num_stages=3,  # with 2, a tile's loads would wait for the last one's matmuls
        num_warps=8 if is_alone else 4,
        **overlap,
    )
    most = _MOST_SPLITS * (1 + is_long)
    options: dict[str, Any] = {**overlap, "SIZE": size, "TILE_D": tile, "TILE_S": most}
    tensors = step.out, partials, step.sinks
    launch(merge_kernel, (rows * heads,), tensors, splits, HEADS=heads, **options)
