"""The differentiable matmuls."""

from . import _functions as _functions
from ._functions import MatmulLtState, matmul

__all__ = ["MatmulLtState", "matmul"]
