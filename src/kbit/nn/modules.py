"""The import path under which bitsandbytes defines its layers."""

from kbit.nn.embedding_bits import Embedding4bit, Embedding8bit, EmbeddingFP4, EmbeddingNF4
from kbit.nn.int8params import Int8Params
from kbit.nn.linear4bit import Linear4bit, LinearFP4, LinearNF4
from kbit.nn.linear8bit import Linear8bitLt
from kbit.nn.params4bit import Params4bit
from kbit.nn.stable_embedding import Embedding, StableEmbedding

__all__ = [
    "Embedding",
    "Embedding4bit",
    "Embedding8bit",
    "EmbeddingFP4",
    "EmbeddingNF4",
    "Int8Params",
    "Linear4bit",
    "Linear8bitLt",
    "LinearFP4",
    "LinearNF4",
    "Params4bit",
    "StableEmbedding",
]
