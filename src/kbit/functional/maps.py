"""Builders of 8-bit codebooks. Each returns 256 ascending float32 values, padded with zeros."""

from collections.abc import Iterable
from statistics import NormalDist

import torch
from torch import Tensor

from kbit.formats import codebooks


def create_linear_map(signed: bool = True, total_bits: int = 8, add_zero: bool = True) -> Tensor:
    """Evenly spaced values up to 1. A signed map gives up one value to have an exact zero."""
    _check_bits(total_bits, 1 + signed)
    steps = 2**total_bits - 1 - (signed and (add_zero or total_bits < 8))
    return _padded((2 * i - steps if signed else i) / steps for i in range(steps + 1))


def create_normal_map(offset: float = 0.9677083, use_extra_value: bool = True) -> Tensor:
    """Normal quantiles from `1 - offset` to `offset`: NF4's 16 values, or 15 symmetric ones."""
    if not 0.5 < offset < 1:
        raise ValueError(f"offset must lie between 0.5 and 1, not {offset}")

    def side(count: int) -> list[float]:
        levels = (offset - (offset - 0.5) * i / count for i in range(count))
        return [NormalDist().inv_cdf(level) / NormalDist().inv_cdf(offset) for level in levels]

    return _padded([*side(8 if use_extra_value else 7), *(-value for value in side(7))])


def create_fp8_map(
    signed: bool = True, exponent_bits: int = 5, precision_bits: int = 2, total_bits: int = 8
) -> Tensor:
    """The values of a small floating-point type, scaled to end at 1.

    They are those of bitsandbytes, whose subnormals are smaller than IEEE's.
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
    """The dynamic code, which spans `max_exponent_bits` decades. `n` is an older name for that."""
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
