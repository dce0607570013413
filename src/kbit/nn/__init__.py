"""Layers with quantized weights: kbit's own, and those named as in bitsandbytes."""

from kbit.nn import modules as modules
from kbit.nn.linear import QuantLinear
from kbit.nn.linear4bit import Linear4bit, LinearFP4, LinearNF4
from kbit.nn.params4bit import Params4bit

__all__ = ["Linear4bit", "LinearFP4", "LinearNF4", "Params4bit", "QuantLinear"]
