"""One validated, differentiable, traceable entry per operation. They live in `torch.ops.kbit`."""

from kbit.ops.activations import int8_activations
from kbit.ops.matmul import Route, linear, which_backend

__all__ = ["Route", "int8_activations", "linear", "which_backend"]
