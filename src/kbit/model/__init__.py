"""Whole models: quantize, save, load and evaluate."""

from kbit.model.checkpoint import load, save
from kbit.model.convert import quantize
from kbit.model.dense import dequantize
from kbit.model.report import QuantizedLayer, Report, SkippedLayer

__all__ = ["QuantizedLayer", "Report", "SkippedLayer", "dequantize", "load", "quantize", "save"]
