"""The layers and parameters of bitsandbytes, with all their habits."""

from kbit.nn.bnb.embedding import Embedding4bit, Embedding8bit, EmbeddingFP4, EmbeddingNF4
from kbit.nn.bnb.int8params import Int8Params
from kbit.nn.bnb.linear4bit import Linear4bit, LinearFP4, LinearNF4
from kbit.nn.bnb.linear8bit import Linear8bitLt
from kbit.nn.bnb.params4bit import Params4bit
from kbit.nn.bnb.stable_embedding import Embedding, StableEmbedding
from kbit.nn.bnb.training import Int8TrainingLinear, SwitchBackLinear

__all__ = ["Int8Params", "Linear4bit", "Linear8bitLt", "LinearFP4", "LinearNF4", "Params4bit"]
__all__ += ["Embedding4bit", "Embedding8bit", "EmbeddingFP4", "EmbeddingNF4"]
__all__ += ["Embedding", "Int8TrainingLinear", "StableEmbedding", "SwitchBackLinear"]
