"""Store and multiply PyTorch tensors in few bits."""

from typing import TYPE_CHECKING, Any

from kbit import functional, nn, optim, qat
from kbit._alias import as_bitsandbytes
from kbit._alias import follow_environment as _follow_environment
from kbit._extras import require as _require
from kbit._version import __version__
from kbit.formats import Format, QuantizedTensor
from kbit.formats.serialization import CheckpointError
from kbit.functional.four_bit import matmul_4bit
from kbit.functional.llm_int8 import MatmulLtState, matmul
from kbit.integrations.lora import MergeReport, merge_lora
from kbit.integrations.onnx import export_onnx
from kbit.integrations.registration import register_when_imported as _register_when_imported
from kbit.kernels import use_backend
from kbit.kernels.interface import BackendUnavailableError
from kbit.model import Report, dequantize, load, quantize, save
from kbit.nn.replicas import watch_ddp as _watch_ddp
from kbit.nn.sharding import make_shardable
from kbit.ops import int8_activations, linear, quantize_tensor, which_backend

if TYPE_CHECKING:
    from kbit.integrations.transformers import KbitConfig as KbitConfig

# What transformers and accelerate ask of bitsandbytes.
features = {"multi_backend"}
supported_torch_devices = {"cpu", "cuda", "hpu", "mps", "npu", "xpu"}

__all__ = [
    "BackendUnavailableError",
    "CheckpointError",
    "Format",
    "MatmulLtState",
    "MergeReport",
    "QuantizedTensor",
    "Report",
    "__version__",
    "as_bitsandbytes",
    "dequantize",
    "export_onnx",
    "features",
    "functional",
    "int8_activations",
    "linear",
    "load",
    "make_shardable",
    "matmul",
    "matmul_4bit",
    "merge_lora",
    "nn",
    "optim",
    "qat",
    "quantize",
    "quantize_tensor",
    "save",
    "supported_torch_devices",
    "use_backend",
    "which_backend",
]


def __getattr__(name: str) -> Any:
    """`KbitConfig` is public too, but needs transformers."""
    if name != "KbitConfig":
        raise AttributeError(f"module 'kbit' has no attribute {name!r}")
    return _require("kbit.integrations.transformers").KbitConfig


_follow_environment()
_register_when_imported()
_watch_ddp()
