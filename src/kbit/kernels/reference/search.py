"""The choice among each block's candidate scales."""

import torch
from torch import Tensor

from kbit.formats.levels import Levels
from kbit.kernels.interface import Search


def can_search(levels: Levels, size: int) -> bool:
    return True


def best_scales(search: Search) -> Tensor:
    blocks, weights, levels, candidates, zeros, refit = search
    best, least = candidates[0], torch.full_like(candidates[0], torch.inf)
    zero = 0 if zeros is None else zeros[:, None]
    for scale in candidates:
        # In units of the scale, where squares neither overflow nor vanish.
        scaled = blocks / scale[:, None]
        level = levels.round(scaled + zero) - zero
        residual = scaled - level
        weighted = (residual, level) if weights is None else (residual * weights, level * weights)
        error, along = (weighted[0] * residual).sum(1), (weighted[0] * level).sum(1)
        correction = (along / (weighted[1] * level).sum(1)).nan_to_num(0, 0, 0) * refit
        error = (error - correction * along) * (scale / candidates[0]).square()
        best = torch.where(error < least, scale + scale * correction, best)
        least = torch.where(error < least, error, least)
    return best
