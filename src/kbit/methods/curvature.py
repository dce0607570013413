"""What an error `E` in a weight costs: `trace(E.T @ outputs @ E @ inputs)`, with two Hessians.

That of the outputs is block-diagonal, and is held as a stack of its blocks.
"""

import torch
from torch import Tensor

_OUTPUT_DAMPING = 0.5


class Inputs:
    """The Hessian of a layer's inputs with damping, and its Cholesky factor.

    With the Hessian itself, it never holds more than three matrices of that size.
    """

    def __init__(self, hessian: Tensor, damping: float) -> None:
        self._hessian, diagonal = hessian, hessian.diagonal()
        self.order = diagonal.argsort(descending=True, stable=True)
        """The columns by falling importance, as they are rounded."""
        # The median gives a dead column a typical weight.
        self._added, back = damping * (diagonal + diagonal[diagonal > 0].median()), self._backward
        while (lower := _cholesky(hessian[back[:, None], back], self._added[back])) is None:
            self._added *= 10
        self._lower, self.diagonal = lower, diagonal + self._added

    @property
    def _backward(self) -> Tensor:
        return self.order.flip(0)

    def damped(self) -> Tensor:
        """A new matrix."""
        return self._added.diag().add_(self._hessian)

    def times(self, matrix: Tensor) -> Tensor:
        return (matrix @ self._hessian).addcmul_(matrix, self._added)

    def under(self, matrix: Tensor) -> Tensor:
        """The inverse of `times`."""
        half = torch.linalg.solve_triangular(
            self._lower.T, matrix[:, self._backward], upper=True, left=False
        )
        whole = torch.linalg.solve_triangular(self._lower, half, upper=False, left=False)
        return whole[:, self._backward.argsort()]  # type: ignore[no-any-return]

    def carry(self) -> Tensor:
        """In `order`, how much of each earlier column's error a column takes up."""
        carry = self._lower.T.flip(0, 1)
        return carry.div_(carry.diagonal().clone()[:, None])


def _cholesky(matrix: Tensor, added: Tensor) -> Tensor | None:
    matrix.diagonal().add_(added)
    lower, failed = torch.linalg.cholesky_ex(matrix)
    return None if failed else lower


def in_groups(matrix: Tensor, size: int) -> Tensor:
    """Its rows, with zero ones to fill the last group."""
    if padding := -len(matrix) % size:
        matrix = torch.nn.functional.pad(matrix, (0, 0, 0, padding))
    return matrix.reshape(-1, size, matrix.shape[1])


def damped_outputs(blocks: Tensor | None, like: Tensor) -> Tensor:
    """For the rows of `like`. Without usable `blocks`, each row counts alike and by itself."""
    if blocks is None or not (blocks.any() and blocks.isfinite().all()):
        return like.new_ones(len(like), 1, 1, dtype=torch.float32)
    blocks = blocks.to(like.device, copy=True)
    diagonal = blocks.diagonal(0, 1, 2)
    typical = diagonal[diagonal > 0].median()
    diagonal.add_(diagonal + typical / 10, alpha=_OUTPUT_DAMPING)
    return blocks.div_(typical)


def across_rows(outputs: Tensor, matrix: Tensor) -> Tensor:
    """The product with the Hessian of the outputs."""
    if outputs.shape[1] == 1:
        return outputs[:, 0] * matrix
    return (outputs @ in_groups(matrix, outputs.shape[1])).flatten(0, 1)[: len(matrix)]
