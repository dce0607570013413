"""Store and multiply PyTorch tensors in few bits."""

from kbit import functional, nn
from kbit.formats import Format, QuantizedTensor
from kbit.formats.serialization import CheckpointError
from kbit.functional.four_bit import matmul_4bit
from kbit.kernels import use_backend
from kbit.kernels.interface import BackendUnavailableError
from kbit.ops import linear, quantize_tensor, which_backend

__version__ = "0.1.0"
