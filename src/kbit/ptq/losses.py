"""How far a model's output is from the float model's: KL for logits, and else the squared error."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kbit._torch import tree_leaves
from kbit.ptq.padding import Padding

_LIKELIEST = 128  # classes whose probabilities are kept; all others count as one

Target = tuple[Tensor, Tensor | None]
"""The float model's output; or its largest log-probabilities, and their classes."""


class Output(NamedTuple):
    values: Tensor
    """In float32, and without the padded positions."""
    is_logits: bool

    @classmethod
    def of(cls, output: Any, batch: Any) -> "Output":
        """The logits, or else the first output that has a gradient."""
        logits = getattr(output, "logits", None)
        is_logits = isinstance(logits, Tensor) and logits.shape[-1] > 1
        named = list(output.values()) if isinstance(output, Mapping) else output
        for leaf in [logits] if is_logits else tree_leaves(named):
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                values = Padding(batch).without(leaf, is_output=True).float()
                return cls(values.flatten(0, -2) if is_logits else values, is_logits)
        raise ValueError("the model's output has no gradient, so its layers cannot be weighed")

    def probe(self, generator: torch.Generator) -> Tensor:
        """A random loss. The square of its gradient is, on average, the Hessian of `distance`."""
        if self.is_logits:
            drawn = sample_tokens(self.values.detach(), generator)
            return nn.functional.cross_entropy(self.values, drawn, reduction="sum")
        noise = torch.randn(self.values.shape, generator=generator, device=self.values.device)
        return (self.values * noise).sum()

    def as_target(self) -> Target:
        if not self.is_logits:
            return self.values.detach().cpu(), None
        values = self.values.detach()
        largest, classes = values.topk(min(_LIKELIEST, values.shape[1]))
        return (largest - values.logsumexp(1, True)).cpu(), classes.cpu()

    def distance(self, target: Target) -> Tensor:
        """The mean over its rows."""
        wanted, classes = target[0].to(self.values.device), target[1]
        if classes is None:
            return nn.functional.mse_loss(self.values, wanted)
        own = self.values.log_softmax(1).gather(1, classes.to(wanted.device))
        p, q = wanted.exp(), own.exp()
        rest, own_rest = ((1 - each.sum(1)).clamp_min(1e-6) for each in (p, q))
        known = (p * (wanted - own).masked_fill(p == 0, 0)).sum(1)
        return (known + rest * (rest / own_rest).log()).mean()


def sample_tokens(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A token for each row. `torch.multinomial` draws a number for each entry, which is slow."""
    totals = logits.float().softmax(-1).cumsum(-1)
    draws = torch.rand((*totals.shape[:-1], 1), generator=generator, device=totals.device)
    return torch.searchsorted(totals, draws * totals[..., -1:])[..., 0]
