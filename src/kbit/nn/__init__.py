"""Layers with quantized weights.

The `Quant*` layers are kbit's own: they take every format, and `kbit.quantize` puts them into a
model. The others have the names and signatures of `bitsandbytes.nn`.
"""

from kbit.nn import bnb
from kbit.nn import modules as modules
from kbit.nn import parametrize as parametrize
from kbit.nn import triton_based_modules as triton_based_modules
from kbit.nn.bnb import *  # noqa: F403
from kbit.nn.conv import QuantConv1d, QuantConv2d, QuantConv3d
from kbit.nn.embedding import QuantEmbedding
from kbit.nn.experts import QuantExperts
from kbit.nn.linear import QuantLinear

__all__ = ["QuantEmbedding", "QuantExperts", "QuantLinear"]
__all__ += ["QuantConv1d", "QuantConv2d", "QuantConv3d"]
__all__ += bnb.__all__
