"""Choose a format for each layer, so that the model meets a size with the least harm."""

import heapq
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kbit._torch import without_subclass_functions
from kbit.formats import Format
from kbit.formats.tensor import part_specs
from kbit.methods import quantize_tensor
from kbit.nn.lazy_weight import decoded
from kbit.ptq.gradients import output_of
from kbit.ptq.job import Job
from kbit.ptq.plan import Plan
from kbit.ptq.recipe import Recipe
from kbit.ptq.report import format_bytes
from kbit.tree import experts, layers
from kbit.tree.checks import is_finite
from kbit.tree.memory import model_bytes
from kbit.tree.running import streamed_copy

_MOST_BATCHES = 6
# At most what a file has beside the parts: names, descriptions, padding, and an expert's tables.
_BYTES_PER_TENSOR, _BYTES_PER_WEIGHT, _BYTES_PER_EXPERT = 200, 1200, 5000


def stored_bytes(format: Format, shape: Sequence[int]) -> int:
    return sum(dtype.itemsize * count for dtype, count in part_specs(format, shape).values())


def _bytes_of(model: nn.Module, names: Sequence[str], format: Format) -> int:
    return sum(stored_bytes(format, layers.outline_of(model, name).shape) for name in names)


def _room(model: nn.Module, plan: Plan, recipe: Recipe) -> float:
    """The bytes for the undecided layers. It raises if no choice of formats can do with them."""
    least = sum(min(_bytes_of(model, names, f) for f in own) for names, own in plan.choices.items())
    if recipe.size is not None:
        rest = _other_bytes(model, plan) + recipe.reserved
        if (needed := least + rest) > recipe.size:
            raise ValueError(f"this model needs at least {format_bytes(needed * 1.01)}")
        return recipe.size - rest
    count = sum(layers.outline_of(model, name).numel() for name in plan.undecided)
    if (bits := recipe.bits or math.inf) * count < 8 * least:
        raise ValueError(
            f"these layers need at least {8 * least / count + 0.005:.2f} bits, not {bits}"
        )
    return bits * count / 8


def _other_bytes(model: nn.Module, plan: Plan) -> int:
    """Of a file. GGUF has its vectors and routers in float32."""
    total = model_bytes(model) - sum(layers.outline_of(model, name).nbytes for name in plan.sharers)
    total += sum(_bytes_of(model, [name], format) for name, format in plan.formats.items())
    routers = (p for m in model.modules() for r in experts.routers_in(m) for p in r.parameters())
    widened = {*routers, *(p for p in model.parameters() if p.dim() < 2)}
    total += sum(max(4 * p.numel() - p.nbytes, 0) for p in widened)
    total += _BYTES_PER_EXPERT * sum(map(len, experts.all_stacks(model).values()))
    return (
        total + _BYTES_PER_WEIGHT * len(plan.sharers) + _BYTES_PER_TENSOR * len(model.state_dict())
    )


def check_calibratable(model: nn.Module, plan: Plan, recipe: Recipe, job: Job) -> None:
    """Raises now what would otherwise come after long work."""
    _room(model, plan, recipe)
    for name in plan.sharers:
        if not is_finite(weight := layers.weight_of(model, name)):
            raise ValueError(f"{name} has a NaN or an infinity, so nothing can be calibrated")
        if job.release:
            job.release(weight)


def allocate_bits(
    model: nn.Module,
    plan: Plan,
    recipe: Recipe,
    data: Sequence[Any],
    job: Job,
    advance: Callable[[str], None],
) -> dict[str, Format]:
    def weigh() -> dict[str, list[float]]:
        sensitivities, harms = _sensitivities(model, plan.undecided, data, job), {}
        for names, formats in plan.choices.items():
            for name in names:
                weight = decoded(layers.weight_of(model, name)).detach().to(job.where)
                harms[name] = [_harm(weight, format, *sensitivities[name]) for format in formats]
                advance(name)
        return harms

    harms = job.remember("harms", weigh)
    options = {
        names: [
            (_bytes_of(model, names, format), sum(harms[name][index] for name in names), format)
            for index, format in enumerate(formats)
        ]
        for names, formats in plan.choices.items()
    }
    chosen = _spend(options, _room(model, plan, recipe))
    return {name: format for names, format in chosen.items() for name in names}


def _harm(weight: Tensor, format: Format, rows: Tensor, columns: Tensor) -> float:
    method = "rtn" if format.bits == 8 else "search"
    rounded = quantize_tensor(weight, format, method=method).dequantize().float()
    return float(rows @ rounded.sub_(weight).square_() @ columns)


def _sensitivities(
    model: nn.Module, names: Sequence[str], data: Sequence[Any], job: Job
) -> dict[str, tuple[Tensor, Tensor]]:
    """The diagonal of the Fisher information of each weight, as a row factor and a column factor.

    A small error `e` in the weights costs about half of `sum(fisher * e**2)` in KL divergence.
    """
    copy, device = streamed_copy(model, job.where, job.release), job.where
    generator = torch.Generator(device).manual_seed(0)
    sums: dict[str, tuple[Any, Any]] = {}

    def note(name: str, parameter: Tensor) -> None:
        squares = layers.weight_of(copy, name, parameter.grad).float().square()
        rows, columns = sums[name]
        with without_subclass_functions():  # a streamed weight is read-only
            sums[name], parameter.grad = (rows + squares.sum(1), columns + squares.sum(0)), None

    for name in names:
        holder, own = experts.holder_of(
            copy, name if experts.is_stack(copy, name) else f"{name}.weight"
        )
        getattr(holder, own).requires_grad_().register_post_accumulate_grad_hook(
            lambda parameter, name=name: note(name, parameter)
        )
        height, width = layers.outline_of(model, name).shape
        sums[name] = torch.zeros(height, device=device), torch.zeros(width, device=device)
    for batch in job.track(data[:_MOST_BATCHES], "Weighing"):
        with torch.enable_grad():
            output_of(copy, batch, device).probe(generator).backward()
    for name, (rows, _) in sums.items():
        if not rows.isfinite().all():
            raise ValueError(f"the calibration data give {name} a gradient that is not finite")
    # A layer that the data did not reach is taken to be an average one.
    mean = torch.stack([rows.mean() / len(columns) for rows, columns in sums.values()]).mean()
    return {
        name: (rows, columns / rows.sum()) if rows.any() else (rows + mean, columns + 1)
        for name, (rows, columns) in sums.items()
    }


def _spend(
    options: Mapping[Any, list[tuple[int, float, Format]]], room: float
) -> dict[Any, Format]:
    """From the smallest formats up, always take the step that helps most for its bytes and fits."""
    chosen = {name: min(each, key=lambda option: option[:2]) for name, each in options.items()}
    room -= sum(size for size, _, _ in chosen.values())
    steps: list[Any] = []
    tiebreak = itertools.count()

    def offer(name: Any) -> None:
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
