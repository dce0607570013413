"""One reference and several tuned implementations of each operation, and the choice among them."""

from kbit.kernels.backends import use_backend

__all__ = ["use_backend"]
