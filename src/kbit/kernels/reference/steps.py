"""The steps of fused blocks. They compute in float32, and round what they store."""

import functools

import torch
from torch import Tensor

from kbit.formats.tensor import assemble
from kbit.kernels.reference.codec import plan_dequantize
from kbit.kernels.reference.grouped import by_expert, low_rank
from kbit.kernels.reference.rounding import rounded_to_fp8
from kbit.kernels.steps import (
    Adapt,
    AdapterGradient,
    AddNorm,
    Attend,
    Combine,
    CrossEntropy,
    Experts,
    Gate,
    GateGradient,
    Merge,
    Norm,
    NormGradient,
    Prefill,
    Project,
    Reorder,
    Rotate,
    RoundToFp8,
    Route,
    Run,
    Step,
)


def plan_step(step: Step) -> Run | None:
    """It leaves packed weights to dispatch, which has a matmul for each."""
    if isinstance(step, Project) and any(matrix.spec for matrix in step.matrices):
        return None
    if isinstance(step, Experts) and step.matrix.spec:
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
def _round_to_fp8(step: RoundToFp8) -> None:
    step.out.copy_(rounded_to_fp8(step.x))


@run_step.register
def _reorder(step: Reorder) -> None:
    torch.index_select(step.x.detach(), 1, step.columns, out=step.out)


@run_step.register
def _adapt(step: Adapt) -> None:
    if step.ids is None:
        update = step.x.to(step.down.dtype) @ step.down.T @ step.up.T
    else:
        update = low_rank(step.x, step.ids, step.down, step.up)
    step.out.add_(update, alpha=step.factor)


@run_step.register
def _gate(step: Gate) -> None:
    x, (a, b) = step.x.float().clamp_max(step.limit), step.curve
    up = step.up.float().clamp(-step.limit, step.limit) + step.shift
    step.out.copy_(x * (x * (a + b * x * x)).sigmoid() * up)


@run_step.register
def _norm_gradient(step: NormGradient) -> None:
    x, grad = step.x.float(), step.grad * (step.norm.weight.float() + step.norm.offset)
    inverse = (x.square().mean(-1, keepdim=True) + step.norm.eps).rsqrt()
    step.out.copy_(inverse * (grad - x * (inverse.square() * (grad * x).mean(-1, keepdim=True))))


@run_step.register
def _gate_gradient(step: GateGradient) -> None:
    x, (a, b) = step.x.float(), step.curve
    share = (x * (a + b * x * x)).sigmoid()
    active = x * share
    slope = share + active * (1 - share) * (a + 3 * b * x * x)
    found = active * step.up, active * step.grad, slope * step.up * step.grad
    for place, values in zip((step.out, step.up_grad, step.x_grad), found, strict=True):
        place.copy_(values)


def _window(corner: tuple[int, int], height: int, width: int) -> tuple[slice, slice]:
    return slice(corner[0], corner[0] + height), slice(corner[1], corner[1] + width)


@run_step.register
def _merge(step: Merge) -> None:
    (spec, parts, _), (rows, columns) = step.matrix, _window(step.corner, *step.x.shape)
    assert spec is not None
    decode = plan_dequantize(assemble(spec, parts, torch.float32), torch.float32)
    merged = decode(parts)[rows, columns]
    if step.down is not None and step.up is not None:
        nearest = merged.to(step.x.dtype).float()
        beyond = 2 * merged - nearest
        merged = nearest.where(beyond.to(step.x.dtype) == beyond, merged)
        merged.addmm_(step.up[rows].float(), step.down[:, columns].float(), alpha=step.factor)
    step.x.copy_(merged)


@run_step.register
def _adapter_gradient(step: AdapterGradient) -> None:
    x, grad = step.x.float(), step.grad.float()
    rows, columns = _window(step.corner, grad.shape[1], x.shape[1])
    with torch.autocast(x.device.type, enabled=False):
        step.down_grad[:, columns].addmm_((grad @ step.up[rows].float()).T, x, alpha=step.factor)
        step.up_grad[rows].addmm_(grad.T, x @ step.down[:, columns].float().T, alpha=step.factor)


@run_step.register
def _cross_entropy(step: CrossEntropy) -> None:
    labels, classes = step.labels[:, None], step.x.shape[1]
    logs, own = step.x.log_softmax(1, dtype=torch.float32), labels.clamp(0, classes - 1)
    is_ignored = labels == step.ignored
    share = torch.where(own == labels, 1.0, torch.nan).masked_fill_(is_ignored, 0)
    step.out.copy_((logs.gather(1, own) * -share).masked_fill_(is_ignored, 0)[:, 0])
    if step.x_grad is not None:
        logs.exp_().scatter_add_(1, own, -torch.ones_like(share))
        torch.mul(logs, share * step.scale, out=step.x_grad)


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turning, rest = heads.tensor_split([cos.shape[-1]], -1)
    low, high = turning.chunk(2, -1)
    return torch.cat([turning * cos + torch.cat([-high, low], -1) * sin, rest], -1)


@run_step.register
def _rotate(step: Rotate) -> None:
    cos, sin = step.turns.split(1, 2)
    sin = -sin.roll(sin.shape[-1] // 2, -1) if step.backward else sin
    step.out.copy_(_rotated(step.x.float(), cos, sin))


@run_step.register
def _route(step: Route) -> None:
    how, logits = step.how, step.x.float() @ step.weight.float().T
    logits = logits if step.bias is None else logits + step.bias
    scores = logits.sigmoid() if how.by_sigmoid else logits.softmax(1)
    choices = scores if step.correction is None else scores + step.correction
    if how.kept_groups < how.groups:
        grouped = choices.unflatten(1, (how.groups, -1))
        merits = grouped.topk(2).values.sum(2, keepdim=True)
        left = merits.topk(how.groups - how.kept_groups, 1, largest=False).indices
        choices = grouped.scatter(1, left.expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    weights = scores.gather(1, step.ids.copy_(choices.topk(how.top_k).indices))
    total = weights.sum(1, keepdim=True) + 1e-20 if how.normalized else 1
    step.out.copy_(weights / total * how.factor)


@run_step.register
def _experts(step: Experts) -> None:
    _, (stack,), bias = step.matrix

    def product(rows: Tensor, expert: int) -> Tensor:
        own = None if bias is None else bias[expert]
        return torch.nn.functional.linear(rows, stack[expert], own)

    by_expert(step.x, step.ids, step.experts, step.out, product)


@run_step.register
def _combine(step: Combine) -> None:
    total = (step.x.unflatten(0, step.weights.shape) * step.weights[..., None]).sum(1)
    if step.shared is not None:
        share = 1 if step.shared_gate is None else step.shared_gate.float().sigmoid()
        total += step.shared * share
    step.out.copy_(total)


@run_step.register
def _prefill(step: Prefill) -> None:
    attention = torch.nn.functional.scaled_dot_product_attention
    mixed = attention(*step[:3], is_causal=True, scale=step.scale, enable_gqa=True)
    step.out.copy_(mixed.transpose(1, 2))


def _heads(x: Tensor, norm: Norm | None, step: Attend) -> Tensor:
    heads = _normed(x.unflatten(1, (-1, step.head_size)), norm)
    if step.rotary is not None:
        heads = _rotated(heads, *step.rotary.float().split(1, 1))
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
    weights = scores.softmax(-1)
    if step.sinks is not None:
        weights *= (scores.logsumexp(-1) - step.sinks.view(queries.shape[1:3])).sigmoid()[..., None]
    step.out.copy_((weights @ values[:, :, seen].float()).flatten(1))
