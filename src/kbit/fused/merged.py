"""Layers that share an input, as one dense matmul with their adapters merged into the weight.

With many tokens a weight is decoded anyway. Adding the adapter then costs almost nothing, where
applying it to the activations would take several passes over them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kbit.fused.projection import Projection
from kbit.kernels.dispatch import run_step
from kbit.kernels.steps import AdapterGradient, Merge
from kbit.ops.modes import cast


class Piece(NamedTuple):
    """A rectangle of a layer's weight. The layer has at most one adapter."""

    layer: Projection
    corner: tuple[int, int]
    height: int
    width: int

    @classmethod
    def whole(cls, layer: Projection) -> "Piece":
        return cls(layer, (0, 0), *layer.matrix.shape)


class Product:
    """Its weight has the pieces one above the other."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces, self.heights = pieces, [piece.height for piece in pieces]

    def _split(self, whole: Tensor, dim: int) -> Sequence[Tensor]:
        return whole.split_with_sizes(self.heights, dim) if len(self.heights) > 1 else (whole,)

    def weight(self, like: Tensor) -> Tensor:
        whole = like.new_empty(sum(self.heights), self._pieces[0].width)
        for (layer, corner, *_), part in zip(self._pieces, self._split(whole, 0), strict=True):
            adapter = layer.adapters[0] if layer.adapters else (None, None, 1.0)
            run_step(Merge(part, layer.matrix, corner, *adapter))
        return whole

    def _bias(self, like: Tensor) -> Tensor | None:
        """Pieces side by side are summed, so the first alone has it."""
        biases = [None if p.corner[1] else p.layer.matrix.bias for p in self._pieces]
        if all(bias is None for bias in biases):
            return None
        parts = [
            like.new_zeros(height) if bias is None else bias[top : top + height]
            for bias, (_, (top, _), height, _) in zip(biases, self._pieces, strict=True)
        ]
        return cast(torch.cat(parts), like.dtype)

    def times(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        weight = self.weight(x) if weight is None else weight
        return torch.nn.functional.linear(x, weight, self._bias(x))

    def learn(self, x: Tensor, grad: Tensor, sums: Mapping[int, Tensor]) -> None:
        """Add to the adapters' gradients, which `sums` has by the `id` of each matrix."""
        for (layer, corner, *_), part in zip(self._pieces, self._split(grad, 1), strict=True):
            for down, up, factor in layer.adapters:
                own = sums[id(down)], sums[id(up)]
                run_step(AdapterGradient(x, part, corner, down, up, factor, *own))
