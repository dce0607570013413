"""The value tables that codes index."""

import functools
import math

import torch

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

# The same construction with three bits. Its positive half is every other value of NF4's.
NF3: Codebook = (-1.0, -0.4786291718482971, -0.21714182198047638, 0.0, *NF4[9::2])

# The levels of GGUF's IQ4_NL and IQ4_XS. None of them is zero.
_IQ4 = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
IQ4: Codebook = tuple(map(float, _IQ4))

# bitsandbytes' FP4. It is not E2M1, whose smallest step would be 1/12.
_FP4_MAGNITUDES = (0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
FP4: Codebook = _FP4_MAGNITUDES + tuple(0.0 - value for value in _FP4_MAGNITUDES)


# The floats of the Open Compute Project's microscaling formats, by their bit patterns.
E2M1: Codebook = tuple(sign * value for sign in (1, -1) for value in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6))
E8M0: Codebook = (*(2.0**exponent for exponent in range(-127, 128)), math.nan)


_E4M3 = torch.arange(256, device="cpu").to(torch.uint8).view(torch.float8_e4m3fn).float()
E4M3: Codebook = tuple(_E4M3.nan_to_num(math.nan).tolist())  # one NaN for both, as files have it
FINITE_E4M3: Codebook = tuple(_E4M3.nan_to_num(0).tolist())


def _edges(bins: int) -> torch.Tensor:
    """`linspace(0.1, 1)` as with fused multiply-adds. Without them, as on Windows, it differs."""
    start = torch.tensor(0.1, dtype=torch.float32, device="cpu")
    step, at = ((1 - start) / bins).double(), torch.arange(bins + 1, device="cpu")
    return torch.where(at < (bins + 1) // 2, start + step * at, 1 - step * (bins - at)).float()


@functools.cache
def dynamic(signed: bool = True, decades: int = 7, bits: int = 8) -> Codebook:
    """The dynamic code: each decade has twice the bins of the one below, and there are 0 and 1."""
    first_bins = 2 ** (bits - signed - decades)
    # Codes that would have a longer exponent than allowed go to the top decade.
    rounds = [(decade, first_bins * 2**decade) for decade in range(decades)]
    rounds += [(decades - 1, first_bins - 1)] if signed and first_bins > 1 else []
    magnitudes: list[float] = []
    for decade, bins in rounds:
        # float32 throughout, which is what makes the table bit-equal to the one in checkpoints.
        edges = _edges(bins)
        magnitudes += ((edges[:-1] + edges[1:]) / 2 * 10.0 ** (decade + 1 - decades)).tolist()
    return tuple(sorted([0.0, 1.0, *magnitudes, *(-value for value in magnitudes if signed)]))
