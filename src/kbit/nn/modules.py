"""The import path under which bitsandbytes defines its layers."""

from kbit.nn.linear4bit import Linear4bit, LinearFP4, LinearNF4
from kbit.nn.params4bit import Params4bit

__all__ = ["Linear4bit", "LinearFP4", "LinearNF4", "Params4bit"]
