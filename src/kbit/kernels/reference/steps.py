"""The steps of fused blocks. They compute in float32, and round what they store."""

import functools

import torch
from torch import Tensor

from kbit.kernels.steps import Adapt, AddNorm, Attend, Gate, Norm, Project, Run, Step


def plan_step(step: Step) -> Run | None:
    """It leaves packed weights to dispatch, which has a matmul for each."""
    if isinstance(step, Project) and any(matrix.spec for matrix in step.matrices):
        return None
    return functools.partial(run_step, step)


@functools.singledispatch
def run_step(step: Step) -> None:
    raise TypeError(f"{type(step).__name__} is no step")


def _normed(x: Tensor, norm: Norm | None) -> Tensor:
    x = x.float()
    if norm is None:
        return x
    inverse = (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    return x * inverse * (norm.weight.float() + norm.offset)


@run_step.register
def _add_norm(step: AddNorm) -> None:
    if step.delta is not None:
        step.x.copy_(step.x + step.factor * _normed(step.delta, step.delta_norm))
    step.out.copy_(_normed(step.x, step.norm))


@run_step.register
def _project(step: Project) -> None:
    for (_, (weight,), bias), out in zip(step.matrices, step.outs, strict=True):
        if bias is None:
            torch.mm(step.x, weight.T, out=out)
        else:
            torch.addmm(bias, step.x, weight.T, out=out)


@run_step.register
def _adapt(step: Adapt) -> None:
    step.out.add_(step.x.to(step.down.dtype) @ step.down.T @ step.up.T, alpha=step.factor)


@run_step.register
def _gate(step: Gate) -> None:
    x, (a, b) = step.x.float(), step.curve
    step.out.copy_(x * (x * (a + b * x * x)).sigmoid() * step.up)


def _heads(x: Tensor, norm: Norm | None, step: Attend) -> Tensor:
    heads = _normed(x.unflatten(1, (-1, step.head_size)), norm)
    if step.rotary is not None:
        cos, sin = step.rotary.float().split(1, 1)
        turning, rest = heads.tensor_split([cos.shape[2]], 2)
        low, high = turning.chunk(2, 2)
        heads = torch.cat([turning * cos + torch.cat([-high, low], 2) * sin, rest], 2)
    return heads.to(x.dtype)


@run_step.register
def _attend(step: Attend) -> None:
    (keys, values, first, window), length = step.slots.layers[step.layer], step.slots.length
    keys[:, :, length - first] = _heads(step.k, step.k_norm, step)
    values[:, :, length - first] = step.v.unflatten(1, (-1, step.head_size))
    begin = max(first, length + 1 - window)
    seen = slice(begin - first, length + 1 - first)
    queries = _heads(step.x, step.q_norm, step).unflatten(1, (keys.shape[1], -1))
    scores = queries.float() @ keys[:, :, seen].float().mT * step.scale
    if step.softcap:
        scores = (scores / step.softcap).tanh() * step.softcap
    scores[..., :-1].masked_fill_(~step.slots.mask[:, None, None, begin:length], -torch.inf)
    step.out.copy_((scores.softmax(-1) @ values[:, :, seen].float()).flatten(1))
