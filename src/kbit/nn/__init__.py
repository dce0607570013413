"""Layers with quantized weights: kbit's own, and those named as in bitsandbytes."""

from kbit.nn import modules as modules
from kbit.nn import parametrize as parametrize
from kbit.nn import triton_based_modules as triton_based_modules
from kbit.nn.conv import QuantConv1d, QuantConv2d, QuantConv3d
from kbit.nn.embedding import QuantEmbedding
from kbit.nn.embedding_bits import Embedding4bit, Embedding8bit, EmbeddingFP4, EmbeddingNF4
from kbit.nn.experts import QuantExperts
from kbit.nn.int8params import Int8Params
from kbit.nn.linear import QuantLinear
from kbit.nn.linear4bit import Linear4bit, LinearFP4, LinearNF4
from kbit.nn.linear8bit import Linear8bitLt
from kbit.nn.params4bit import Params4bit
from kbit.nn.stable_embedding import Embedding, StableEmbedding
from kbit.nn.training import Int8TrainingLinear, SwitchBackLinear

__all__ = [
    "Embedding",
    "Embedding4bit",
    "Embedding8bit",
    "EmbeddingFP4",
    "EmbeddingNF4",
    "Int8Params",
    "Int8TrainingLinear",
    "Linear4bit",
    "Linear8bitLt",
    "LinearFP4",
    "LinearNF4",
    "Params4bit",
    "QuantConv1d",
    "QuantConv2d",
    "QuantConv3d",
    "QuantEmbedding",
    "QuantExperts",
    "QuantLinear",
    "StableEmbedding",
    "SwitchBackLinear",
]
