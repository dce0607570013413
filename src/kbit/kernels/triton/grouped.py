"""The grouped matmul on a packed stack of experts. The host never learns how rows are routed.

One kernel sorts the pairs of a row and an expert. The other is launched for as many tiles of pairs
as there could be, and each program looks up whose tile it has.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.blocks import ceil_div
from kbit.kernels import gpu
from kbit.kernels.interface import GroupedKernel, Grouping
from kbit.kernels.triton.decoding import decoding_of, has_runs, load_tile, part_dtypes, spreader
from kbit.kernels.triton.launcher import planned, tile_for

_SORTED_AT_ONCE = 2048


@triton.jit
def _groups(ids: tl.tensor, at: tl.tensor, pairs: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Unknown experts make up one more group. Places past the end are in none."""
    expert = tl.load(ids + at, at < pairs, other=0)
    group = tl.where((expert >= 0) & (expert < COUNT), expert, COUNT)
    return tl.where(at < pairs, group, COUNT + 1).to(tl.int32)


@triton.jit(do_not_specialize=["pairs"])
def sort_kernel(
    ids: tl.tensor, order: tl.tensor, pairs: tl.tensor, COUNT: tl.constexpr, TILE: tl.constexpr
) -> None:
    """`order` gets where each group ends, and then the pairs of one group after another."""
    own, i = tl.program_id(0), tl.arange(0, TILE)
    earlier = tl.zeros((TILE,), tl.int32)
    for start in range(0, pairs, TILE):
        earlier += (_groups(ids, start + i, pairs, COUNT) < own).to(tl.int32)
    end = tl.sum(earlier)
    for start in range(0, pairs, TILE):
        is_own = (_groups(ids, start + i, pairs, COUNT) == own).to(tl.int32)
        tl.store(order + COUNT + end + tl.cumsum(is_own, 0), start + i, is_own != 0)
        end += tl.sum(is_own)
    tl.store(order + own, end)


@triton.jit
def _own_pairs(
    ids: tl.tensor,
    order: tl.tensor,
    tile: tl.tensor,
    COUNT: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's group, its pairs, and which of those are real. Unsorted, a tile has one."""
    m = tl.arange(0, TILE_M)
    if order is None:
        group, pair, real = _groups(ids, tile, tile + 1, COUNT), tile + 0 * m, m == 0
    else:
        g = tl.arange(0, GROUPS)
        ends = tl.load(order + tl.minimum(g, COUNT))
        begins = tl.load(order + tl.minimum(g - 1, COUNT), g > 0, other=0)
        tiles = (ends - begins + TILE_M - 1) // TILE_M
        within = tile - (tl.cumsum(tiles, 0) - tiles)
        is_own = (within >= 0) & (within < tiles)
        group = tl.min(tl.where(is_own, g, COUNT + 1))
        at = tl.sum(tl.where(is_own, begins + within * TILE_M, 0)) + m
        real = at < tl.sum(tl.where(is_own, ends, 0))
        pair = tl.load(order + COUNT + 1 + at, real, other=0)
    return group, pair.to(tl.int64), real


@triton.jit
def grouped_kernel(
    x: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    codebook: tl.tensor,
    outer_scales: tl.tensor,
    scale_codebook: tl.tensor,
    scale_offset: tl.tensor,
    zeros: tl.tensor,
    outer_zeros: tl.tensor,
    HOW: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    GROUPS: tl.constexpr,
    REPEAT: tl.constexpr,
    BACKWARD: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_OUT: tl.constexpr,
    TILE_IN: tl.constexpr,
) -> None:
    IN: tl.constexpr = HEIGHT if BACKWARD else WIDTH
    OUT: tl.constexpr = WIDTH if BACKWARD else HEIGHT
    ACROSS: tl.constexpr = (OUT + TILE_OUT - 1) // TILE_OUT
    tile, first = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * TILE_OUT
    group, pair, real = _own_pairs(ids, order, tile, COUNT, GROUPS, TILE_M)
    if group > COUNT:
        return
    parts = codes, scales, codebook, outer_scales, scale_codebook, scale_offset, zeros, outer_zeros
    n, top = first + tl.arange(0, TILE_OUT), group.to(tl.int64) * HEIGHT
    # The weight is the first operand, which tensor cores take from registers.
    total = tl.zeros((TILE_OUT, TILE_M), tl.float32)
    if group < COUNT:
        for start in range(0, IN, TILE_IN):
            k = start + tl.arange(0, TILE_IN)
            at = (pair // REPEAT * IN)[None, :] + k[:, None]
            inputs = tl.load(x + at, real[None, :] & (k[:, None] < IN), other=0)
            weight = load_tile(
                parts,
                top + tl.minimum(k if BACKWARD else n, HEIGHT - 1),
                first if BACKWARD else start,
                HOW,
                WIDTH,
                TILE_OUT if BACKWARD else TILE_IN,
                FOR_DOT=True,
            ).to(inputs.dtype)
            weight = tl.trans(weight) if BACKWARD else weight
            total = tl.dot(weight, inputs, total, input_precision="ieee")
        if bias is not None:
            total += tl.load(bias + top + n, n < OUT, other=0).to(tl.float32)[:, None]
    inside = real[None, :] & (n[:, None] < OUT)
    tl.store(y + (pair * OUT)[None, :] + n[:, None], total.to(y.dtype.element_ty), inside)


def choose_tiles(how: Grouping, x: Tensor) -> dict[str, int] | None:
    """A tile has room for the average expert's pairs, since each decodes the weight anew."""
    rows = min(max(tile_for(ceil_div(how.pairs, how.experts)), 16), 128)
    if gpu.precedes_ampere(x.device) and x.dtype == torch.float16 and rows > 32:
        return None  # a matmul for each expert has the tensor cores
    if x.dtype == torch.float32 or gpu.precedes_ampere(x.device):  # without them
        return {"TILE_M": min(rows, 32), "TILE_OUT": 64, "TILE_IN": 32, "num_stages": 2}
    if rows < 64:
        return {"TILE_M": rows, "TILE_OUT": 64, "TILE_IN": 128}
    return {"TILE_M": rows, "TILE_OUT": 128, "TILE_IN": 64, "num_warps": 8}


def plan_grouped(x: Tensor, weight: QuantizedTensor, how: Grouping) -> GroupedKernel | None:
    (count, pairs, backward, _), tiles = how, choose_tiles(how, x)
    if tiles is None or not has_runs(weight):
        return None
    height, width = weight.shape[0] // count, weight.shape[1]
    sorts = 2 * pairs > count  # with fewer, hardly any share an expert
    most = pairs // tiles["TILE_M"] + min(count + 1, pairs) if sorts else pairs
    sort = planned(
        sort_kernel,
        (count + 1,),
        [torch.int64, torch.int32],
        pairs,
        COUNT=count,
        TILE=_SORTED_AT_ONCE,
    )
    multiply = planned(
        grouped_kernel,
        (most * ceil_div(width if backward else height, tiles["TILE_OUT"]),),
        [x.dtype, torch.int64, torch.int32, x.dtype, x.dtype, *part_dtypes(weight)],
        HOW=decoding_of(weight),
        HEIGHT=height,
        WIDTH=width,
        COUNT=count,
        GROUPS=tile_for(count + 1),
        REPEAT=pairs // len(x),
        BACKWARD=backward,
        **tiles,
    )
    spread = spreader(weight)

    def kernel(
        x: Tensor, ids: Tensor, parts: Sequence[Tensor], bias: Tensor | None, out: Tensor
    ) -> None:
        order = ids.new_empty(count + 1 + pairs, dtype=torch.int32) if sorts else None
        if sorts:
            sort(ids, order)
        multiply(x, ids, order, bias, out, *spread(parts))

    return kernel
