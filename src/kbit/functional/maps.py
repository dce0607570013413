"""Builders of 8-bit codebooks. Each returns 256 ascending float32 values, padded with zeros."""

from collections.abc import Iterable
from statistics import NormalDist

import torch
from torch import Tensor

from kbit.formats import codebooks


def create_linear_map(signed: bool = True, total_bits: int = 8, add_zero: bool = True) -> Tensor:
    """Build a codebook of evenly spaced values, for `quantize_blockwise`.

    Args:
        signed: Span -1 to 1, and not 0 to 1.
        total_bits: The bit width, up to 8.
        add_zero: Give up one value of a signed codebook, to have an exact zero. Below 8 bits, that
            is always done.

    Returns:
        256 ascending float32 values, padded with zeros.

    Raises:
        ValueError: `total_bits` is out of range.
    """
    _check_bits(total_bits, 1 + signed)
    steps = 2**total_bits - 1 - (signed and (add_zero or total_bits < 8))
    return _padded((2 * i - steps if signed else i) / steps for i in range(steps + 1))


def create_normal_map(offset: float = 0.9677083, use_extra_value: bool = True) -> Tensor:
    """Build the NormalFloat codebook: quantiles of the normal distribution, scaled to end at 1.

    Args:
        offset: The probability of the outermost quantile, between 0.5 and 1.
        use_extra_value: Give the 16 values of NF4, and not 15 symmetric ones.

    Returns:
        256 ascending float32 values, padded with zeros.

    Raises:
        ValueError: `offset` is out of range.
    """
    if not 0.5 < offset < 1:
        raise ValueError(f"offset must lie between 0.5 and 1, not {offset}")

    def side(count: int) -> list[float]:
        levels = (offset - (offset - 0.5) * i / count for i in range(count))
        return [NormalDist().inv_cdf(level) / NormalDist().inv_cdf(offset) for level in levels]

    return _padded([*side(8 if use_extra_value else 7), *(-value for value in side(7))])


def create_fp8_map(
    signed: bool = True, exponent_bits: int = 5, precision_bits: int = 2, total_bits: int = 8
) -> Tensor:
    """Build a codebook of the values of a small floating-point type, scaled to end at 1.

    They are those of bitsandbytes, whose subnormals are smaller than IEEE's.

    Args:
        signed: Spend one bit on a sign.
        exponent_bits: The bits of the exponent, at least 1.
        precision_bits: The bits of the mantissa.
        total_bits: The bit width, up to 8.

    Returns:
        256 ascending float32 values, padded with zeros.

    Raises:
        ValueError: The bits do not add up to `total_bits`, or that is out of range.
    """
    _check_bits(total_bits, 1 + signed)
    if (
        min(exponent_bits - 1, precision_bits) < 0
        or signed + exponent_bits + precision_bits != total_bits
    ):
        raise ValueError(f"sign, exponent and precision must add up to {total_bits} bits")
    fractions = [i / 2**precision_bits for i in range(2**precision_bits)]
    values = [fraction * 2.0 ** -(2**exponent_bits) for fraction in fractions]
    values += [(1 + f) * 2.0**-e for e in range(2**exponent_bits - 1) for f in fractions]
    top = max(values)
    return _padded(sign * value / top for value in values for sign in (1, -1)[: 1 + signed])


def create_dynamic_map(
    signed: bool = True, max_exponent_bits: int = 7, total_bits: int = 8, *, n: int | None = None
) -> Tensor:
    """Build the dynamic codebook of 8-bit optimizers, which covers small and large magnitudes.

    Each power of ten below 1 has half as many values as the one above it.

    Args:
        signed: Include negative values.
        max_exponent_bits: How many powers of ten to span. At most `total_bits - 1` are used.
        total_bits: The bit width, from 2 to 8.
        n: An older name for `max_exponent_bits`, which it replaces.

    Returns:
        256 ascending float32 values, padded with zeros.

    Raises:
        ValueError: A number of bits is out of range.

    References:
        Dettmers, "8-Bit Approximations for Parallelism in Deep Learning", 2016.
    """
    _check_bits(total_bits, 2)
    decades = max_exponent_bits if n is None else n
    if decades < 1:
        raise ValueError(f"a dynamic code needs at least one exponent bit, not {decades}")
    return _padded(codebooks.dynamic(bool(signed), min(decades, total_bits - 1), total_bits))


def _check_bits(total_bits: int, least: int) -> None:
    if not least <= total_bits <= 8:
        raise ValueError(f"total_bits must be from {least} to 8, not {total_bits}")


def _padded(values: Iterable[float]) -> Tensor:
    table = list(values)
    return torch.tensor(sorted(table + [0.0] * (256 - len(table))), dtype=torch.float32)
