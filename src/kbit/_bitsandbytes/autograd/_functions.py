"""The matmuls, also in the form of `Function.apply`. Their gradients are those of `kbit.ops`."""

import functools

import torch
from torch import Tensor

from kbit.functional.four_bit import matmul_4bit
from kbit.functional.llm_int8 import MatmulLtState, matmul
from kbit.functional.quant_state import QuantState

__all__ = ["MatMul4Bit", "MatMul8bitFp", "MatMul8bitLt", "MatmulLtState", "matmul", "matmul_4bit"]
__all__ += ["GlobalOutlierPooler"]


class MatMul4Bit:
    @staticmethod
    def apply(
        A: Tensor, B: Tensor, out: Tensor | None, bias: Tensor | None, quant_state: QuantState
    ) -> Tensor:
        return matmul_4bit(A, B, quant_state, out, bias)


class MatMul8bitLt:
    @staticmethod
    def apply(
        A: Tensor,
        B: Tensor,
        out: Tensor | None = None,
        bias: Tensor | None = None,
        state: MatmulLtState | None = None,
    ) -> Tensor:
        return matmul(A, B, out, state, bias=bias)


class MatMul8bitFp(MatMul8bitLt):
    """The same product."""


class GlobalOutlierPooler:
    """Collects the outlier columns of all inputs that are as wide as the first."""

    def __init__(self) -> None:
        self.initialize()

    @classmethod
    @functools.cache
    def get_instance(cls) -> "GlobalOutlierPooler":
        return cls()

    def initialize(self) -> None:
        """Forget them."""
        self.outliers: set[int] = set()
        self.model_dim: int | None = None

    def add_outliers(self, outlier_idx: Tensor, feature_dim: int) -> None:
        self.model_dim = self.model_dim or feature_dim
        if feature_dim == self.model_dim:
            self.outliers |= {*outlier_idx.tolist()}

    def get_current_outlier_idx(self) -> Tensor:
        return torch.tensor(sorted(self.outliers), dtype=torch.int64)
