"""Choose a format for each layer, so that the model meets an average size with the least harm."""

import heapq
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kbit._torch import tree_leaves
from kbit.formats import Format
from kbit.formats.tensor import part_specs
from kbit.methods import quantize_tensor
from kbit.nn.lazy_weight import decoded
from kbit.ptq.data import sample_tokens
from kbit.ptq.padding import Padding
from kbit.ptq.plan import Plan
from kbit.tree import experts, layers
from kbit.tree.checks import is_finite
from kbit.tree.running import call, moved, working_copy, working_dtype

LADDER = (
    Format("int2", 64, nested=True),
    Format("nf3", 128, nested=True),
    Format("nf3", 32, nested=True),
    Format("nf4", 128, nested=True),
    Format("nf4", 32, nested=True),
    Format("int8"),
)
_MOST_BATCHES = 6


def stored_bytes(format: Format, shape: Sequence[int]) -> int:
    return sum(dtype.itemsize * count for dtype, count in part_specs(format, shape).values())


def _budget(shapes: Sequence[Sequence[int]], bits: float) -> float:
    """In bytes. It raises if no choice of formats can meet it."""
    count = sum(map(math.prod, shapes))
    least = sum(min(stored_bytes(format, shape) for format in LADDER) for shape in shapes)
    if bits * count < 8 * least:
        raise ValueError(
            f"these layers need at least {8 * least / count + 0.005:.2f} bits, not {bits}"
        )
    return bits * count / 8


def check_calibratable(model: nn.Module, plan: Plan, bits: float | None) -> None:
    """Raises now what would otherwise come after long work."""
    for name in plan.sharers:
        if not is_finite(layers.weight_of(model, name)):
            raise ValueError(f"{name} has a NaN or an infinity, so nothing can be calibrated")
    if bits is not None:
        _budget([layers.outline_of(model, name).shape for name in plan.undecided], bits)


def allocate_bits(
    model: nn.Module,
    names: Sequence[str],
    bits: float,
    data: Sequence[Any],
    device: torch.device,
    advance: Callable[[str], None],
) -> dict[str, Format]:
    shapes = {name: layers.outline_of(model, name).shape for name in names}
    room = _budget(list(shapes.values()), bits)
    sensitivities = _sensitivities(model, names, data, device)
    options: dict[str, list[tuple[int, float, Format]]] = {}
    for name in names:
        weight = decoded(layers.weight_of(model, name)).detach().to(device)
        rows, columns = sensitivities[name]
        options[name] = []
        for format in LADDER:
            method = "rtn" if format.bits == 8 else "search"
            rounded = quantize_tensor(weight, format, method=method).dequantize().float()
            harm = float(rows @ (rounded - weight).square() @ columns)
            options[name].append((stored_bytes(format, weight.shape), harm, format))
        advance(name)
    return _spend(options, room)


def _sensitivities(
    model: nn.Module, names: Sequence[str], data: Sequence[Any], device: torch.device
) -> dict[str, tuple[Tensor, Tensor]]:
    """The diagonal of the Fisher information of each weight, as a row factor and a column factor.

    A small error `e` in the weights costs about half of `sum(fisher * e**2)` in KL divergence.
    """
    copy, generator = working_copy(model, device), torch.Generator(device).manual_seed(0)
    sums: dict[str, tuple[Any, Any]] = {}

    def note(name: str, parameter: Tensor) -> None:
        squares = layers.weight_of(copy, name, parameter.grad).float().square()
        rows, columns = sums[name]
        sums[name], parameter.grad = (rows + squares.sum(1), columns + squares.sum(0)), None

    for name in names:
        parameter = copy.get_parameter(name if experts.is_stack(copy, name) else f"{name}.weight")
        parameter.requires_grad_().register_post_accumulate_grad_hook(
            lambda parameter, name=name: note(name, parameter)
        )
        height, width = layers.outline_of(copy, name).shape
        sums[name] = torch.zeros(height, device=device), torch.zeros(width, device=device)
    with torch.enable_grad():
        for batch in data[:_MOST_BATCHES]:
            batch = moved(batch, device, working_dtype(device))
            _probe(call(copy, batch), Padding(batch), generator).backward()
    for name, (rows, _) in sums.items():
        if not rows.isfinite().all():
            raise ValueError(f"the calibration data give {name} a gradient that is not finite")
    # A layer that the data did not reach is taken to be an average one.
    mean = torch.stack([rows.mean() / len(columns) for rows, columns in sums.values()]).mean()
    return {
        name: (rows, columns / rows.sum()) if rows.any() else (rows + mean, columns + 1)
        for name, (rows, columns) in sums.items()
    }


def _probe(output: Any, padding: Padding, generator: torch.Generator) -> Tensor:
    """A random loss whose squared gradient measures KL for logits, or else squared error."""
    logits = getattr(output, "logits", None)
    if logits is not None and logits.shape[-1] > 1:
        logits = padding.without(logits, is_output=True)
        drawn = sample_tokens(logits.detach(), generator).view(-1)
        return nn.functional.cross_entropy(logits.flatten(0, -2).float(), drawn, reduction="sum")
    values = list(output.values()) if isinstance(output, Mapping) else output
    for leaf in tree_leaves(values):
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            leaf = padding.without(leaf, is_output=True)
            return (leaf * torch.randn(leaf.shape, generator=generator, device=leaf.device)).sum()
    raise ValueError("the model's output has no gradient, so its layers cannot be weighed")


def _spend(options: dict[str, list[tuple[int, float, Format]]], room: float) -> dict[str, Format]:
    """From the smallest formats up, always take the step that helps most for its bytes and fits."""
    chosen = {name: min(each, key=lambda option: option[:2]) for name, each in options.items()}
    room -= sum(size for size, _, _ in chosen.values())
    steps: list[Any] = []
    tiebreak = itertools.count()

    def offer(name: str) -> None:
        size, harm, _ = start = chosen[name]
        for option in options[name]:
            if option[0] > size and option[1] < harm:
                gain = (option[1] - harm) / (option[0] - size)
                heapq.heappush(steps, (gain, next(tiebreak), name, start, option))

    for name in options:
        offer(name)
    while steps:
        *_, name, start, option = heapq.heappop(steps)
        if chosen[name] is start and option[0] - start[0] <= room:
            room, chosen[name] = room - (option[0] - start[0]), option
            offer(name)
    return {name: format for name, (_, _, format) in chosen.items()}
