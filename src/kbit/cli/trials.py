"""A small job for each kind of kernel, which `kbit doctor` compares with the reference."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from kbit.formats import grid
from kbit.formats.tensor import parts_of, spec_of
from kbit.kernels import backends, dispatch, steps
from kbit.kernels.interface import Rounding, Scaling
from kbit.methods import quantize_tensor
from kbit.ops import linear
from kbit.ops.grouped import grouped_linear
from kbit.optim import LAMB8bit

Random = Callable[..., Tensor]
"""It takes a shape, and knows the device and the dtype."""

_WIDTH = 256
_TOLERANCE = 0.02  # two searches may choose different scales that are equally good


def _codec(random: Random) -> Iterator[Tensor]:
    yield quantize_tensor(random(64, _WIDTH), nested=True).dequantize()
    yield quantize_tensor(random(8, _WIDTH), method="search").dequantize()


def _matmul(random: Random) -> Iterator[Tensor]:
    weight = quantize_tensor(random(64, _WIDTH))
    for rows in 1, 100:
        yield linear(random(rows, _WIDTH), weight)


def _int8_matmul(random: Random) -> Iterator[Tensor]:
    x = 3 * random(32, _WIDTH)
    (a, a_scales, outliers), (b, b_scales, _) = (
        dispatch.quantize_rows(each, None, 6.0) for each in (x, random(64, _WIDTH))
    )
    yield dispatch.int8_matmul(a, b, Scaling(x.dtype, a_scales, b_scales, None, x, outliers))
    yield dispatch.plan_llm_int8(x, len(b), 6.0)(x, b, b_scales, None)[0]


def _experts(random: Random) -> Iterator[Tensor]:
    weight = quantize_tensor(random(4 * 32, _WIDTH))
    for rows in 1, 16:
        ids = torch.arange(2 * rows, device=weight.device) % 3
        yield grouped_linear(random(rows, _WIDTH), ids, spec_of(weight), parts_of(weight), None, 4)


def _rounding(random: Random) -> Iterator[Tensor]:
    x = random(4, _WIDTH)
    how = Rounding(grid.integers(4), _WIDTH, random(4).float().exp())
    yield dispatch.fake_quantize(x, how)
    yield from dispatch.fake_quantize_backward(random(4, _WIDTH), x, how, True)
    yield dispatch.rounded_to_fp8(x)


def _optimizer(random: Random) -> Iterator[Tensor]:
    weight = random(16, _WIDTH)
    weight.grad = random(16, _WIDTH)
    LAMB8bit([weight], lr=0.5).step()
    yield weight


def _outputs(*given: Any) -> Iterator[Tensor]:
    written = {steps.Merge: ["x"], steps.AdapterGradient: ["down_grad", "up_grad"]}
    for step in given:
        dispatch.run_step(step)
        fields = (getattr(step, name) for name in written.get(type(step), ["out"]))
        yield from step.outs if isinstance(step, steps.Project) else fields


def _generation(random: Random) -> Iterator[Tensor]:
    row, weight = functools.partial(random, 1, _WIDTH), quantize_tensor(random(_WIDTH, _WIDTH))
    slots = steps.Slots(1, weight.device)
    slots.length, slots.mask = 7, random(1, 8) > -1
    slots.layers = [(random(1, 4, 8, 64), random(1, 4, 8, 64), 0, steps.NO_WINDOW)]
    slots.publish()
    ids, shares = slots.table.new_empty(1, 2), random(1, 2).float()
    yield from _outputs(
        steps.AddNorm(row(), steps.Norm(random(_WIDTH), 1e-5, 0.0), row(), row()),
        steps.Project(row(), [steps.Matrix(spec_of(weight), parts_of(weight), None)], [row()]),
        steps.Attend(
            row(), row(), row(), None, None, random(1, 2, 64), 64, 0.1, 0, slots, 0, row()
        ),
        steps.Gate(row(), row(), (1.0, 0.0), row()),
        steps.Adapt(row(), random(8, _WIDTH), random(_WIDTH, 8), 0.1, row()),
        steps.RoundToFp8(row(), row()),
        steps.Reorder(row(), torch.arange(_WIDTH).flip(0).int().to(weight.device), row()),
        steps.Route(row(), random(4, _WIDTH) / 16, None, None, steps.Routing(2), ids, shares),
        steps.Combine(random(2, _WIDTH), shares, None, None, row()),
    )


def _training(random: Random) -> Iterator[Tensor]:
    rows, heads = functools.partial(random, 4, _WIDTH), functools.partial(random, 1, 4, 2, 64)
    weight, down, up = quantize_tensor(rows()), rows(), random(4, 4)
    matrix = steps.Matrix(spec_of(weight), parts_of(weight), None)
    sums, labels = (rows().float(), random(4, 4).float()), torch.arange(4, device=up.device)
    yield from _outputs(
        steps.Merge(rows(), matrix, (0, 0), down, up),
        steps.AdapterGradient(rows(), random(4, 4), (0, 0), down, up, 1.0, *sums),
        steps.CrossEntropy(rows(), labels, 0, 1.0, rows(), random(4).float()),
        steps.Rotate(heads(), random(1, 4, 2, 64).float(), False, heads()),
        steps.NormGradient(rows(), steps.Norm(random(_WIDTH), 1e-5, 0.0), rows(), rows()),
        steps.GateGradient(rows(), rows(), (1.0, 0.0), rows(), rows(), rows(), rows()),
    )


TRIALS = {
    "quantization": _codec,
    "matmul": _matmul,
    "int8 matmul": _int8_matmul,
    "experts": _experts,
    "fake quantization": _rounding,
    "optimizer": _optimizer,
    "generation": _generation,
    "training": _training,
}


def _results(name: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    return [result.cpu().float() for result in TRIALS[name](random)]


def fault_of(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """What is wrong with the trial's results, if anything."""
    found = _results(name, device, dtype)
    with backends.use_backend("reference"):
        pairs = zip(found, _results(name, torch.device("cpu"), dtype), strict=True)
    error = float(torch.stack([(got - want).norm() / want.norm() for got, want in pairs]).max())
    return None if error < _TOLERANCE else f"wrong: {name} has a relative error of {error:.2g}"
