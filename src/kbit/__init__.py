"""Store and multiply PyTorch tensors in few bits."""

from kbit import functional, nn, optim, qat
from kbit._version import __version__
from kbit.formats import Format, QuantizedTensor
from kbit.formats.serialization import CheckpointError
from kbit.functional.four_bit import matmul_4bit
from kbit.functional.llm_int8 import MatmulLtState, matmul
from kbit.integrations.onnx import export_onnx
from kbit.kernels import use_backend
from kbit.kernels.interface import BackendUnavailableError
from kbit.model import Report, load, quantize, save
from kbit.ops import linear, quantize_tensor, which_backend

__all__ = [
    "BackendUnavailableError",
    "CheckpointError",
    "Format",
    "MatmulLtState",
    "QuantizedTensor",
    "Report",
    "__version__",
    "export_onnx",
    "functional",
    "linear",
    "load",
    "matmul",
    "matmul_4bit",
    "nn",
    "optim",
    "qat",
    "quantize",
    "quantize_tensor",
    "save",
    "use_backend",
    "which_backend",
]
