"""The value tables that codes index, and the search tables that encoders derive from them."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

Codebook = tuple[float, ...]

# Quantiles of the normal distribution, scaled to [-1, 1] (Dettmers et al., "QLoRA", 2023).
NF4: Codebook = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)

# bitsandbytes' FP4. It is not E2M1, whose smallest step would be 1/12.
_FP4_MAGNITUDES = (0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
FP4: Codebook = _FP4_MAGNITUDES + tuple(0.0 - value for value in _FP4_MAGNITUDES)


@functools.cache
def dynamic() -> Codebook:
    """The signed 8-bit dynamic code: seven decades, each with twice the bins of the one below."""
    magnitudes: list[float] = []
    for decade in range(7):
        # float32 throughout, which is what makes the table bit-equal to the one in checkpoints.
        edges = torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32, device="cpu")
        magnitudes += ((edges[:-1] + edges[1:]) / 2 * 10.0 ** (decade - 6)).tolist()
    return tuple(sorted([0.0, 1.0, *magnitudes, *(-value for value in magnitudes)]))


class Encoder(NamedTuple):
    """Nearest-value search: a value above exactly `i` of the boundaries has the code `order[i]`."""

    codebook: Tensor
    boundaries: Tensor
    order: Tensor

    @property
    def bits(self) -> int:
        return len(self.boundaries).bit_length()


@functools.lru_cache(maxsize=64)
def encoder_for(codebook: Codebook, device: torch.device) -> Encoder:
    """Search tables for `codebook`. They are shared, so clone what you hand out."""
    values = torch.tensor(codebook, dtype=torch.float32, device="cpu")
    ascending, order = values.sort(stable=True)
    boundaries = (ascending[:-1] + ascending[1:]) / 2
    return Encoder(values.to(device), boundaries.to(device), order.to(device, torch.int32))
