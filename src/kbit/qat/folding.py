"""BatchNorm that trains as usual, and folds into the layer before it without a change.

In evaluation it multiplies each channel by `m = weight / std`. If a channel has its own scales,
`|m|` folds into those and the codes stay. So the layer need only round its weight under the sign of
`m`; with one scale for all channels, under their relative sizes too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kbit.qat.steps import Step, is_recomputing
from kbit.tree.rewiring import NORMS
from kbit.tree.running import temporarily

_SMALLEST = 2**-20  # share of the mean, so that a weight can be divided by its factor


class FoldedNorm(nn.Module):
    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor
    running_var: Tensor
    eps: float
    _layer: Any

    def _join(self, layer: nn.Module, shares_scale: bool) -> None:
        vars(self).update(_layer=layer)  # not as a child
        self._shares_scale, self._step = shares_scale, Step()
        self._held_variance: Tensor | None = None

    def _multipliers(self, variance: Tensor | None = None) -> Tensor:
        inverse = ((self.running_var if variance is None else variance).float() + self.eps).rsqrt()
        return inverse if self.weight is None else inverse * self.weight.float()

    @torch.no_grad()
    def _factors(self) -> Tensor:
        """What each channel's weight is multiplied by before it is rounded."""
        is_held = self._shares_scale and self.training and not self._step.begins()
        multipliers = self._multipliers(self._held_variance if is_held else None)
        signs = torch.where(multipliers < 0, -1.0, 1.0).float()
        if not self._shares_scale:
            return signs
        sizes = multipliers.abs()
        return signs * (sizes / sizes.mean()).nan_to_num(1).clamp_min(_SMALLEST)

    @torch.no_grad()
    def _gains(self) -> Tensor:
        """What is left to fold into each channel's scales."""
        return (self._multipliers() / self._factors()).abs()

    @torch.no_grad()
    def _folded_bias(self) -> Tensor:
        own: Tensor | None = self._layer.bias
        shift = -self.running_mean.float() if own is None else own.float() - self.running_mean
        bias: Tensor = self._multipliers() * shift
        return bias if self.bias is None else bias + self.bias

    def forward(self, input: Tensor) -> Tensor:
        normalize: Callable[[Tensor], Tensor] = super().forward
        if not self.training:
            y = normalize(input)
            bias = self._folded_bias()
            error: Tensor | None = self._layer._bias_error(bias, self._gains())
            return y if error is None else y.add(error.to(y.dtype).view(-1, *[1] * (y.dim() - 2)))
        if is_recomputing():
            spare = {name: buffer.clone() for name, buffer in self.named_buffers(recurse=False)}
            with temporarily(self, _buffers=spare):
                y = normalize(input)
        else:
            if self._shares_scale and self._step.begins():
                self._held_variance = self.running_var.clone()
            y = normalize(input)
        if self._shares_scale:
            self._step.watch(y)
        return y


class FoldedBatchNorm1d(FoldedNorm, nn.BatchNorm1d):  # type: ignore[misc]
    pass


class FoldedBatchNorm2d(FoldedNorm, nn.BatchNorm2d):  # type: ignore[misc]
    pass


class FoldedBatchNorm3d(FoldedNorm, nn.BatchNorm3d):  # type: ignore[misc]
    pass


class FoldedSyncBatchNorm(FoldedNorm, nn.SyncBatchNorm):  # type: ignore[misc]
    pass


_KINDS = FoldedBatchNorm1d, FoldedBatchNorm2d, FoldedBatchNorm3d, FoldedSyncBatchNorm


def fold(layer: nn.Module, norm: Any, shares_scale: bool) -> None:
    norm.__class__ = _KINDS[NORMS.index(type(norm))]
    norm._join(layer, shares_scale)
    vars(layer).update(_norm=norm)
