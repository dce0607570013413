"""Helpers for the optimizers' tests."""

import inspect

import torch
from support import assert_equal

import kbit

NAMES = [name for name in kbit.optim.__all__ if name != "GlobalOptimManager"]
SHAPES = [(64, 130), (5, 7)]  # 8-bit state with a short last block, and 32-bit state


def build(name, params, library=kbit, **options):
    kind = getattr(library.optim, name)
    if "nesterov" in inspect.signature(kind).parameters and "Muon" not in name:
        options.setdefault("momentum", 0.9)
    return kind(params, **{"lr": 1e-2} | options)


def start(device="cpu", dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(1)
    values = (torch.randn(shape, generator=generator) for shape in shapes)
    return [torch.nn.Parameter(each.to(device, dtype)) for each in values]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_gradients(params, step, scale=1.0):
    generator = torch.Generator().manual_seed(100 + step)
    for param in params:
        param.grad = (torch.randn(param.shape, generator=generator) * scale).to(param)


def drive(optimizer, steps, scale=1.0):
    """Step on gradients that depend only on the step's number, and return the parameters."""
    for step in range(steps) if isinstance(steps, int) else steps:
        set_gradients(params_of(optimizer), step, scale)
        optimizer.step()
    return params_of(optimizer)


def moved(params, origin=None):
    origin = origin or start(dtype=params[0].dtype, shapes=[param.shape for param in params])
    pairs = zip(params, origin, strict=True)
    return torch.cat([(a.cpu().double() - b.cpu().double()).reshape(-1) for a, b in pairs]).detach()


def copies(params):
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


def assert_same_run(got, want):
    assert_equal(params_of(got), params_of(want))
    assert_equal(got.state_dict()["state"], want.state_dict()["state"])
