"""Cross-entropy of a head's logits, a few rows at a time, with its gradients in the same pass."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kbit.fused.rows import refuse_second_order
from kbit.kernels.dispatch import run_step
from kbit.kernels.steps import CrossEntropy

_ROWS = 256  # about the fewest for which a GPU's matmul is not bound by reading the weight
_ROWS_ON_GPU = 512  # its kernel makes no float32 copies


class Head(NamedTuple):
    """The logits are `function(*inputs)`. The first input has a row for each of theirs."""

    function: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    narrow: Callable[..., Tensor] | None = None
    """The function without its last step, if that only makes the logits float32."""

    def then(self, step: Callable[[Tensor], Tensor], widens: bool) -> "Head":
        function = self.function
        return Head(lambda *x: step(function(*x)), self.inputs, function if widens else None)


def cross_entropy(head: Head, classes: int, labels: Tensor, ignored: int, mean: bool) -> Tensor:
    (hidden, *weights), counts = head.inputs, labels != ignored
    if hidden.is_cpu:  # a GPU would have to be waited for
        hidden, labels = hidden[counts], labels[counts]
        if len(wrong := labels[(labels < 0) | (labels >= classes)]):
            raise IndexError(f"Target {wrong[0]} is out of bounds.")
    inputs = [each if torch.is_grad_enabled() else each.detach() for each in (hidden, *weights)]
    trained = [each for each in inputs[1:] if each.requires_grad]
    # A trained weight's gradient is summed for each chunk, which pays only with larger ones. But
    # in float16 a chunk's must stay finite, since no loss scale reaches it.
    fewest = _ROWS_ON_GPU if hidden.is_cuda else _ROWS
    size, scale = max(fewest, sum(map(Tensor.numel, trained)) // classes // 2), 1.0
    if any(each.dtype == torch.float16 for each in trained):
        size, scale = _ROWS, 8 / _ROWS

    how = head.narrow or head.function, size, labels.contiguous(), ignored, scale
    total = _summed(how, *inputs)
    count = counts.sum()
    # With no label at all, PyTorch's mean is NaN, and its gradient is zero.
    return (total / count.clamp_min(1)).where(count > 0, torch.nan) if mean else total


class _Summed(torch.autograd.Function):
    """Gradients are those of the sum and not of the mean, which would underflow in float16."""

    @staticmethod
    def forward(ctx: Any, how: Any, hidden: Tensor, *weights: Tensor) -> Tensor:
        function, size, labels, ignored, ctx.scale = how
        needs, losses = ctx.needs_input_grad[1:], hidden.new_empty(len(hidden), dtype=torch.float32)
        wanted = [index for index, need in enumerate(needs) if need]
        sums = {i: torch.zeros_like((hidden, *weights)[i], dtype=torch.float32) for i in wanted}
        for first in range(0, len(hidden), size):
            chunk = slice(first, first + size)
            inputs = zip((hidden[chunk], *weights), needs, strict=True)
            leaves = [each.detach().requires_grad_(need) for each, need in inputs]
            # A caller's hooks, as of a checkpoint or of offloading, are not for this short graph.
            with torch.enable_grad(), _own_saving():
                logits = function(*leaves).contiguous()
            slope = torch.empty_like(logits) if wanted else None
            run_step(CrossEntropy(logits, labels[chunk], ignored, ctx.scale, slope, losses[chunk]))
            grads = (
                torch.autograd.grad(logits, [leaves[i] for i in wanted], slope) if wanted else ()
            )
            del logits, slope
            for index, grad in zip(wanted, grads, strict=True):
                sums[index][slice(None) if index else chunk].add_(grad)
        ctx.dtypes = [each.dtype for each in (hidden, *weights)]
        ctx.save_for_backward(*map(sums.get, range(len(needs))))
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        grad = grad / ctx.scale
        scaled = (
            own if own is None else torch.mul(own, grad, out=torch.empty_like(own, dtype=dtype))
            for own, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        )
        return None, *scaled


def _own_saving() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


_summed: Callable[..., Tensor] = _Summed.apply
