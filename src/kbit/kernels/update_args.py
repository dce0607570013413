"""What the backends' optimizer kernels take, and the table from which the tuned ones read it."""

import functools
import itertools
import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kbit.formats.blocks import ceil_div
from kbit.formats.levels import BUCKETS
from kbit.formats.moments import (
    MOMENT_BLOCK,
    MomentCode,
    moment_buckets,
    moment_levels,
    moment_ramps,
)
from kbit.kernels.memory import address_of

RULES = ("sgd", "lion", "adam", "ademamix", "rmsprop", "centered_rmsprop")
MAX_MOMENTS = 3
BUCKETS_AT = 256 + 6 * 16
CODE_TABLE = BUCKETS_AT + BUCKETS
_FAST = 0.9  # an average that keeps no more than this moves by whole codes
_CPU = torch.device("cpu")
# Multipliers of the hash behind stochastic rounding: those of MurmurHash3's finalizer.
HASH = 0x85EBCA6B, 0xC2B2AE35


Row = tuple[int, bytes]
"""A parameter's size; and as int64 that size, its address and those of its `split_state`."""


class Rule(NamedTuple):
    """One step of one of `RULES`, with its schedules and bias corrections worked out.

    With `g = gradient_scale * grad + l2 * p`, moment `i` becomes `keep[i] * m + gain[i] * input`,
    and then `p -= lr * (direction + decay * p)`. reference/rules.py has each rule's inputs, and
    the direction in terms of `mix` and `eps`. There are as many moments as `keep` has values.
    """

    name: str
    keep: tuple[float, ...]
    gain: tuple[float, ...]
    mix: tuple[float, ...] = ()
    eps: float = 0.0
    lr: float = 1.0
    gradient_scale: float = 1.0
    l2: float = 0.0
    decay: float = 0.0

    @property
    def slow(self) -> int:
        """A bit for each moment whose changes would be lost by rounding to the nearest code."""
        if self.name == "adam" and len(self.keep) == 3:
            return 0  # AMSGrad's maximum would collect the peaks of the noise
        return sum(bool(keep > _FAST) << i for i, keep in enumerate(self.keep))

    def numbers(self) -> tuple[float, ...]:
        """As the tuned kernels take them: five single ones, then three of each tuple."""
        numbers = [self.lr, self.gradient_scale, self.l2, self.decay, self.eps]
        for values in (self.keep, self.gain, self.mix):
            numbers += (*values, 0, 0, 0)[:MAX_MOMENTS]
        return tuple(map(float, numbers))


class Batch(NamedTuple):
    """Parameters of one dtype and device that step together, and gradients of one dtype."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    states: Sequence[Sequence[Tensor]]
    """For each parameter, its moments, and then if they are 8-bit their scales.

    One tensor may stack several. For a parameter on a GPU they may be in pinned host memory.
    """
    rows: Sequence[Row]
    codes: tuple[MomentCode, ...]
    """One for each moment, or none if they are float32."""
    seeds: Sequence[int] | None = None
    """One for each parameter, of which 32 bits count. They round slow moments stochastically."""
    stochastic: bool = False
    """Whether the parameters are too, which must then be bfloat16."""
    factors: Tensor | None = None
    """float32, with a column for each parameter.

    Row 0 multiplies its gradient and row 1 its learning rate. Any further rows are the scales
    that all blocks of each moment must take.
    """

    def stochastic_moments(self, rule: Rule) -> int:
        return rule.slow if self.codes and self.seeds else 0


def split_state(param: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    """A flat view of each moment, and then of each one's scales."""
    count = param.numel()
    moments = len(state) // 2 if state and state[0].dtype == torch.uint8 else len(state)
    sizes = [count] * moments + [ceil_div(count, MOMENT_BLOCK)] * (len(state) - moments)
    return [row for part, size in zip(state, sizes, strict=True) for row in part.view(-1, size)]


def row_of(param: Tensor, state: Sequence[Tensor]) -> Row:
    addresses = [*map(address_of, [param, *split_state(param, state)])]
    return param.numel(), struct.pack(f"{1 + len(addresses)}q", param.numel(), *addresses)


def table_of(batch: Batch, tile: int) -> tuple[bytes, list[int]]:
    """The table, and how many tiles each parameter has.

    A parameter's row is int64: its first tile, its seed, its gradient's address, and its `Row`.
    """
    fixed, tiles = _fixed_columns(tuple(batch.rows), tile)
    table, width = fixed[:], len(fixed) // len(tiles)
    if batch.seeds:
        table[1::width] = array("q", batch.seeds)
    addresses = [*map(Tensor.data_ptr, batch.grads)]
    table[2::width] = array("q", addresses if all(addresses) else map(address_of, batch.grads))
    return table.tobytes(), tiles


@functools.lru_cache(maxsize=64)
def _fixed_columns(rows: tuple[Row, ...], tile: int) -> tuple["array[int]", list[int]]:
    tiles = [ceil_div(count, tile) for count, _ in rows]
    firsts = itertools.accumulate(tiles, initial=0)
    packed = (struct.pack("q16x", first) + row[1] for first, row in zip(firsts, rows, strict=False))
    return array("q", b"".join(packed)), tiles


@functools.lru_cache(maxsize=64)
def code_tables(codes: tuple[MomentCode, ...], device: torch.device) -> Tensor | None:
    """`CODE_TABLE` int32 for each moment: its values, `moment_ramps` and `moment_buckets`."""
    tables = [
        table.view(torch.int32).view(-1)
        for c in codes
        for table in (moment_levels(c, _CPU).codebook, moment_ramps(c, _CPU), moment_buckets(c))
    ]
    return torch.cat(tables).to(device) if tables else None


def upload(content: bytes, dtype: torch.dtype, device: torch.device) -> Tensor:
    """By way of pinned memory, so that the host does not wait for the GPU."""
    host = torch.frombuffer(bytearray(content), dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def totals(partials: Tensor, tiles: list[int]) -> Tensor:
    """What `measure` returns, from a column for each tile. The order of the sums is fixed."""
    lengths = upload(struct.pack(f"{len(tiles)}q", *tiles), torch.int64, partials.device)

    def reduce(rows: Tensor, how: str) -> Tensor:
        flat, repeated = rows.reshape(-1), lengths.repeat(len(rows))
        return torch.segment_reduce(flat, how, lengths=repeated, unsafe=True).view(len(rows), -1)

    norms = reduce(partials[:3].double(), "sum").sqrt().float()
    return torch.cat([norms, reduce(partials[3:], "max")]) if len(partials) > 3 else norms
