"""Store and multiply PyTorch tensors in few bits."""

from kbit.formats import Format, QuantizedTensor
from kbit.kernels import use_backend
from kbit.ops import linear, quantize_tensor, which_backend

__version__ = "0.1.0"
