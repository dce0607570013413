"""The quantized embeddings of bitsandbytes. They look rows up as `QuantEmbedding` does."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit.formats.tensor import int8_spec
from kbit.functional.quant_state import state_parts
from kbit.nn.bnb.int8params import Int8Layer, Int8Params
from kbit.nn.bnb.parameter_layer import NOT_MOVED, ParameterLayer
from kbit.nn.bnb.params4bit import FourBitLayer, Params4bit
from kbit.ops.embedding import embedding_on_parts


class _Embedding(ParameterLayer, nn.Embedding):
    def __init__(
        self, num_embeddings: int, embedding_dim: int, device: Device, dtype: torch.dtype | None
    ) -> None:
        nn.Embedding.__init__(self, num_embeddings, embedding_dim, device=device, dtype=dtype)
        self.dtype: torch.dtype = self.weight.dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ParameterLayer":
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.weight.device)).dtype
        return super()._apply(fn, recurse)


class Embedding8bit(Int8Layer, _Embedding):
    """An embedding that quantizes its weight to int8, with a scale per row, on its first move.

    It is used as `Linear4bit` is. The arguments are those of `QuantEmbedding`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, device, dtype)
        self.weight = Int8Params(self.weight, requires_grad=False)

    def forward(self, input: Tensor) -> Tensor:
        """Return the dequantized rows at the indices `input`."""
        weight = self.weight
        if weight.dtype != torch.int8:
            raise RuntimeError(NOT_MOVED)
        return embedding_on_parts(input, [weight, weight.SCB], *int8_spec(weight.shape), self.dtype)


class Embedding4bit(FourBitLayer, _Embedding):
    """An embedding that quantizes its weight to NF4 or FP4 on its first move.

    It is used as `Linear4bit` is, and takes its arguments from that and `QuantEmbedding`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: torch.dtype | None = None,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, device, dtype)
        self.weight = Params4bit(
            self.weight,
            compress_statistics=False,
            quant_type=quant_type,
            quant_storage=quant_storage,
            module=self,
        )

    def forward(self, input: Tensor) -> Tensor:
        """Return the dequantized rows at the indices `input`."""
        spec, parts = state_parts(self._state_in_use(self.weight))
        return embedding_on_parts(input, [self.weight, *parts], *spec, self.dtype)


class _OfOneType(Embedding4bit):
    _quant_type: ClassVar[str]

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: torch.dtype | None = None,
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        super().__init__(
            num_embeddings, embedding_dim, dtype, self._quant_type, quant_storage, device
        )


class EmbeddingNF4(_OfOneType):
    """`Embedding4bit` with `quant_type="nf4"`."""

    _quant_type = "nf4"


class EmbeddingFP4(_OfOneType):
    """`Embedding4bit` with `quant_type="fp4"`."""

    _quant_type = "fp4"
