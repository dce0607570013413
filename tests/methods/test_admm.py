"""Codes and scales that are chosen together, for Hessians of both inputs and outputs."""

import pytest
import torch
from support import assert_equal, relative_error

from kbit import Format
from kbit.methods import admm
from kbit.methods.curvature import Inputs, across_rows, damped_outputs, in_groups
from kbit.methods.gptq import Gptq

FORMATS = [*map(Format, ["nf4", "q4_0", "uint4-bf16", "q2_k", "nf3", "int2"])]
FORMATS += [Format("nf4", nested=True)]


def correlated(rows, width):
    return torch.randn(rows, 24) @ torch.randn(24, width) + 3 * torch.randn(rows, width)


def curvature(weight, group):
    x, groups = correlated(600, weight.shape[1]), in_groups(correlated(600, len(weight)).T, group)
    return x, Inputs(x.T @ x, 0.25), damped_outputs(groups @ groups.mT, weight)


def cost(tensor, weight, inputs, outputs):
    error = tensor.dequantize() - weight
    return (across_rows(outputs, inputs.times(error)) * error).sum()


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_it_beats_gptq_and_gains_from_larger_groups(format):
    weight = torch.randn(96, 256)
    x, inputs, whole = curvature(weight, 96)
    parts = torch.stack([whole[0, at : at + 8, at : at + 8] for at in range(0, 96, 8)])
    (observer := Gptq(256, weight.device)).add(x)
    found = [admm.negotiated(weight, format, weight.dtype, inputs, own) for own in (whole, parts)]
    found += observer.quantize([weight], [format])
    best, in_parts, by_gptq = (cost(each, weight, inputs, whole) for each in found)
    assert best < in_parts < by_gptq


def test_rounds_that_diverge_are_dropped(monkeypatch):
    weight, found = torch.randn(40, 128), []
    _, inputs, outputs = curvature(weight, 32)
    for stride in 0, 1e6:
        monkeypatch.setattr(admm, "_STRIDE", stride)
        monkeypatch.setattr(admm, "_ROUNDS", 20 if stride else 1)
        found.append(admm.negotiated(weight, Format("nf4"), weight.dtype, inputs, outputs))
    assert_equal(*(each.dequantize() for each in found))


@pytest.mark.parametrize(
    ("dtype", "largest"), [(torch.float16, 65504), (torch.float32, 1e36), (torch.float32, 1e-30)]
)
def test_weights_at_the_ends_of_their_range(dtype, largest):
    unit, format = torch.randn(40, 128).clamp(-2, 2) / 2, Format("nf4", nested=True)
    unit[3], unit[:, 5] = 0, 0
    weight = (unit * largest).to(dtype)
    x, _, outputs = curvature(weight, 32)
    (observer := Gptq(128, weight.device)).add(x)
    (found,) = observer.quantize([weight], [format], [outputs])
    assert found.dtype == dtype
    assert relative_error(found.dequantize().double() / largest, unit.double()) < 0.15
