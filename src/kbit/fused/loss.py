"""Cross-entropy of a head's logits, a few rows at a time, with its gradients in the same pass."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kbit.fused.rows import refuse_second_order

_ROWS = 256  # about the fewest for which a GPU's matmul is not bound by reading the weight


class Head(NamedTuple):
    """The logits are `function(*inputs)`. The first input has a row for each of theirs."""

    function: Callable[..., Tensor]
    inputs: Sequence[Tensor]

    def then(self, step: Callable[[Tensor], Tensor]) -> "Head":
        return self._replace(function=lambda *inputs: step(self.function(*inputs)))


def cross_entropy(head: Head, classes: int, labels: Tensor, ignored: int, mean: bool) -> Tensor:
    (hidden, *weights), counts = head.inputs, labels != ignored
    if hidden.is_cpu:  # a GPU would have to be waited for
        hidden, labels = hidden[counts], labels[counts]
    inputs = [each if torch.is_grad_enabled() else each.detach() for each in (hidden, *weights)]
    trained = [each for each in inputs[1:] if each.requires_grad]
    # A trained weight's gradient is summed for each chunk, which pays only with larger ones. But
    # in float16 a chunk's must stay finite, since no loss scale reaches it.
    size, scale = max(_ROWS, sum(map(Tensor.numel, trained)) // classes // 2), 1.0
    if any(each.dtype == torch.float16 for each in trained):
        size, scale = _ROWS, 8 / _ROWS

    def chunk_loss(first: int, *given: Tensor) -> Tensor:
        logits, own = head.function(*given).float(), labels[first : first + size]
        return scale * functional.cross_entropy(logits, own, ignore_index=ignored, reduction="sum")

    total = _summed(chunk_loss, size, *inputs) / scale
    count = counts.sum()
    # With no label at all, PyTorch's mean is NaN, and its gradient is zero.
    return (total / count.clamp_min(1)).where(count > 0, torch.nan) if mean else total


class _Summed(torch.autograd.Function):
    """Gradients are those of the sum and not of the mean, which would underflow in float16."""

    @staticmethod
    def forward(ctx: Any, loss_of: Any, size: int, hidden: Tensor, *weights: Tensor) -> Tensor:
        needs, total = ctx.needs_input_grad[2:], hidden.new_zeros((), dtype=torch.float32)
        wanted = [index for index, need in enumerate(needs) if need]
        sums = {i: torch.zeros_like((hidden, *weights)[i], dtype=torch.float32) for i in wanted}
        for first in range(0, len(hidden), size):
            chunk = slice(first, first + size)
            inputs = zip((hidden[chunk], *weights), needs, strict=True)
            leaves = [each.detach().requires_grad_(need) for each, need in inputs]
            # A caller's hooks, as of a checkpoint or of offloading, are not for this short graph.
            with torch.enable_grad(), _own_saving():
                loss = loss_of(first, *leaves)
            total += loss
            grads = torch.autograd.grad(loss, [leaves[i] for i in wanted]) if wanted else ()
            for index, grad in zip(wanted, grads, strict=True):
                sums[index][slice(None) if index else chunk].add_(grad)
        ctx.dtypes = [each.dtype for each in (hidden, *weights)]
        ctx.save_for_backward(*map(sums.get, range(len(needs))))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        scaled = (
            own if own is None else torch.mul(own, grad, out=torch.empty_like(own, dtype=dtype))
            for own, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        )
        return None, None, *scaled


def _own_saving() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


_summed: Callable[..., Tensor] = _Summed.apply
