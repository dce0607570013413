"""The verbs for whole models: quantize, dequantize, save and load."""

from kbit.model.optimization import OptimizeReport, optimize
from kbit.model.quantization import quantize
from kbit.model.storage import load, load_tokenizer, save
from kbit.ptq.report import QuantizedLayer, Report
from kbit.tree.dense import dequantize
from kbit.tree.selection import SkippedLayer

__all__ = [
    "OptimizeReport",
    "QuantizedLayer",
    "Report",
    "SkippedLayer",
    "dequantize",
    "load",
    "load_tokenizer",
    "optimize",
    "quantize",
    "save",
]
