"""One validated, differentiable, traceable entry per operation. They live in `torch.ops.kbit`."""

from kbit.ops.codec import quantize_tensor
from kbit.ops.matmul import Route, linear, which_backend

__all__ = ["Route", "linear", "quantize_tensor", "which_backend"]
