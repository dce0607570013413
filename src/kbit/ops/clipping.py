"""Clip a gradient at a percentile of its recent norms."""

from torch import Tensor

HISTORY = 100


def clip_at_percentile(
    norm: Tensor, history: Tensor, step: int, percentile: int
) -> tuple[Tensor, Tensor]:
    """Record the squared `norm`, and return the norm to clip at and the factor that does so.

    `history` has `norm`'s shape and one more axis. Step 1 fills it.
    """
    slots = slice(None) if step == 1 else slice(step % HISTORY, step % HISTORY + 1)
    history[..., slots] = norm.square()[..., None]
    clip = history.sort().values[..., percentile].sqrt()
    return clip, (clip / norm).masked_fill(norm <= clip, 1)
