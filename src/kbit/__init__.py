"""Store and multiply PyTorch tensors in few bits."""

from typing import TYPE_CHECKING, Any

from kbit import functional, nn, optim, qat
from kbit._alias import as_bitsandbytes
from kbit._alias import follow_environment as _follow_environment
from kbit._extras import require as _require
from kbit._legacy import answer_to_old_names as _answer_to_old_names
from kbit._version import __version__
from kbit.formats import Format, QuantizedTensor
from kbit.functional.four_bit import matmul_4bit
from kbit.functional.llm_int8 import MatmulLtState, matmul
from kbit.integrations.lora import MergeReport, merge_lora
from kbit.integrations.onnx import export_onnx
from kbit.integrations.patching import adapt_libraries as _adapt_libraries
from kbit.kernels import use_backend
from kbit.kernels.interface import BackendUnavailableError
from kbit.layouts.untrusted import CheckpointError
from kbit.methods import quantize_tensor
from kbit.model import (
    OptimizeReport,
    Report,
    dequantize,
    load,
    load_tokenizer,
    optimize,
    quantize,
    save,
)
from kbit.nn.bnb.replicas import watch_ddp as _watch_ddp
from kbit.nn.bnb.shardable import make_shardable
from kbit.ops import int8_activations, linear, which_backend

if TYPE_CHECKING:
    from kbit.checkpoint.quantizer import KbitConfig as KbitConfig

# What transformers and accelerate ask of bitsandbytes.
features = {"multi_backend"}
supported_torch_devices = {"cpu", "cuda", "hpu", "mps", "npu", "xpu"}

__all__ = [
    "BackendUnavailableError",
    "CheckpointError",
    "Format",
    "MatmulLtState",
    "MergeReport",
    "OptimizeReport",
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
    "load_tokenizer",
    "make_shardable",
    "matmul",
    "matmul_4bit",
    "merge_lora",
    "nn",
    "optim",
    "optimize",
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
    return _require("kbit.checkpoint.quantizer").KbitConfig


_answer_to_old_names()
_follow_environment()
_adapt_libraries()
_watch_ddp()
