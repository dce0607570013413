"""Products with a stack of experts, where each row of the result has an expert of its own."""

from collections.abc import Callable

import torch
from torch import Tensor

_SHORTEST_TILE, _LONGEST_TILE = 8, 128


def by_expert(
    x: Tensor, ids: Tensor, count: int, out: Tensor, product: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """Fill `out` by a `product` of each expert's rows. It reads `ids`, and so waits for a GPU."""
    ordered, order = ids.sort(stable=True)
    experts, sizes = (each.tolist() for each in ordered.unique_consecutive(return_counts=True))
    for expert, pairs in zip(experts, order.split(sizes), strict=True):
        if 0 <= expert < count:
            rows = x.index_select(0, pairs // (len(ids) // len(x)))
            out.index_copy_(0, pairs, product(rows, expert).to(out.dtype))
        else:
            out.index_fill_(0, pairs, 0)
    return out


def low_rank(x: Tensor, ids: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """`x @ down[id].T @ up[id].T` for each id, with gradients, and without waiting for a GPU.

    Each expert's rows are padded to whole tiles, which makes it two batched matmuls. Their sizes
    depend on the number of ids alone.
    """
    count, pairs = len(down), len(ids)
    known = ids.clamp(0, count - 1)
    is_unknown, sources = (known != ids)[:, None], _numbers(ids, pairs) // (pairs // len(x))
    if pairs <= count:
        rows = x.index_select(0, sources)[:, None].to(down.dtype)
        return (rows @ down[known].mT @ up[known].mT)[:, 0].masked_fill(is_unknown, 0)

    tile = min(max(pairs // count // 4, _SHORTEST_TILE), _LONGEST_TILE)
    ordered, order = known.sort(stable=True)
    bounds = torch.searchsorted(ordered, _numbers(ids, count + 1))
    tiles = (bounds.diff() + tile - 1) // tile
    ends, most = tiles.cumsum(0), pairs // tile + count
    places = _numbers(ids, pairs) + ((ends - tiles) * tile - bounds[:-1])[ordered]
    places = torch.empty_like(places).index_copy(0, order, places)
    owners = torch.searchsorted(ends, _numbers(ids, most), right=True).clamp_max(count - 1)
    rows = x.index_select(0, sources.new_zeros(most * tile).index_copy(0, places, sources))
    inner = rows.view(most, tile, -1).to(down.dtype) @ down.index_select(0, owners).mT
    products = (inner @ up.index_select(0, owners).mT).flatten(0, 1)
    return products.index_select(0, places).masked_fill(is_unknown, 0)


def _numbers(like: Tensor, count: int) -> Tensor:
    return torch.arange(count, device=like.device)
