"""Calibrate a mixture of experts: each on the tokens that are routed to it.

The tokens are kept, and an expert's statistics are made from them in its turn. So memory grows with
the calibration data, and not with the number of experts.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kbit.formats import Format, QuantizedTensor
from kbit.formats.rows import rows_of
from kbit.methods import Observer
from kbit.tree import experts, grouping

# Every expert also gets a sample of all tokens, which together count as a few routed ones. For a
# busy expert that changes little, and one that is rarely chosen learns what tokens look like.
_SAMPLED, FEW_TOKENS = 512, 64


class Routed(NamedTuple):
    """What a module of experts is called with. Each has a row for each token."""

    x: Tensor
    ids: Tensor
    weights: Tensor


class RoutedInputs:
    """What one holder of stacks is given, and the same tokens in the float model."""

    def __init__(self, holder: nn.Module, method: type[Observer], device: torch.device) -> None:
        self._holder, self._method, self._device = holder, method, device
        self._given: list[Routed] = []
        self._in_float: list[Tensor] = []
        self.rows = 0

    def add(self, given: Routed, in_float: Tensor | None) -> None:
        self.rows += len(given.x)
        self._given.append(given)
        self._in_float += [] if in_float is None else [in_float]

    def quantize(
        self, weights: Mapping[str, Tensor], formats: Mapping[str, Format]
    ) -> tuple[dict[str, QuantizedTensor], tuple[int, ...]]:
        """The stacks of these names, none if the inputs are of no use, and each expert's tokens."""
        holder, (first, second) = self._holder, grouping.stack_names(self._holder)
        x, ids, gains = (
            torch.cat(each).to(self._device) for each in zip(*self._given, strict=True)
        )
        is_paired = len(self._in_float) == len(self._given)
        twin = torch.cat(self._in_float).to(x) if is_paired else None
        count, found = len(getattr(holder, first)), dict[str, QuantizedTensor]()
        tokens = tuple(ids[(ids >= 0) & (ids < count)].bincount(minlength=count).tolist())
        if not (x.any() and x.isfinite().all() and gains.isfinite().all()):
            return {}, tokens
        sample = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:_SAMPLED]
        typical = gains.float().square().mean().sqrt() * (FEW_TOKENS / len(sample)) ** 0.5

        def inputs(through: Callable[..., Tensor], expert: int) -> tuple[Tensor, Tensor | None]:
            """An expert's error reaches the output times the router's weight."""
            own, places = (ids == expert).nonzero(as_tuple=True)
            rows = torch.cat([own, sample.to(own.device)])
            factors = torch.cat([gains[own, places].float(), typical.expand(len(sample))])[:, None]
            exact = None if twin is None and not found else (x if twin is None else twin)[rows]
            rounded = through(x[rows], expert, found.get(first)) * factors
            return rounded, None if exact is None else through(exact, expert, None) * factors

        stack = weights[first] if first in weights else _rows_of(holder, first)
        stages: dict[str, Callable[..., Tensor]] = {
            first: lambda x, *_: x,
            second: functools.partial(_activated, holder, stack, count),
        }
        for name, through in stages.items():
            if name in formats:
                each = functools.partial(inputs, through)
                found[name] = self._method.quantize_stack(weights[name], formats[name], count, each)
        return found, tokens


def _rows_of(holder: Any, name: str) -> Tensor:
    stack = getattr(holder, name)
    return experts.as_rows(holder, name, getattr(stack, "stacked", stack))


def _activated(
    holder: nn.Module, stack: Tensor, count: int, x: Tensor, expert: int, packed: Any
) -> Tensor:
    """The second stack's input, by way of the first one: `packed`, or else as it was."""
    begin, end = (len(stack) // count * each for each in (expert, expert + 1))
    weight = stack[begin:end] if packed is None else rows_of(packed, begin, end).dequantize()
    bias = grouping.bias_of(holder, grouping.stack_names(holder)[0])
    product = nn.functional.linear(x, weight.to(x), None if bias is None else bias[expert].to(x))
    return grouping.activate(holder, product)
