"""`QuantEmbedding`, kbit's own embedding."""

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit.formats import Format, QuantizedTensor
from kbit.methods import quantize_tensor
from kbit.nn.stored import StoredWeightLayer
from kbit.nn.subclasses import take_after
from kbit.ops.embedding import embedding_on_parts


class QuantEmbedding(StoredWeightLayer, nn.Embedding):  # type: ignore[override]
    """`nn.Embedding` with a frozen, quantized weight. Only the rows looked up are dequantized.

    The constructor quantizes a random weight; `from_embedding` takes a trained layer.

    Args:
        num_embeddings: The number of rows, such as the size of a vocabulary.
        embedding_dim: The size of each row.
        format: A `kbit.Format` or its name.
        device: Where to create the layer.
        dtype: The dtype of the output. A cast of the module changes it.

    Examples:
        >>> import kbit, torch
        >>> kbit.nn.QuantEmbedding(100, 64, "int8").half()(torch.tensor([3, 7])).dtype
        torch.float16
    """

    padding_idx = max_norm = None
    norm_type, scale_grad_by_freq, sparse = 2.0, False, False

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        format: Format | str = "nf4",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        dense = torch.randn(num_embeddings, embedding_dim, device=device, dtype=dtype)
        self._set_up(quantize_tensor(dense, format))

    @classmethod
    def from_embedding(
        cls, embedding: nn.Embedding, format: Format | str = "nf4"
    ) -> "QuantEmbedding":
        """Quantize an embedding by round-to-nearest.

        Args:
            embedding: The layer, which is not changed. A subclass passes on its own `forward`.
            format: A `kbit.Format` or its name.

        Returns:
            A new layer.

        Raises:
            ValueError: The embedding has a `max_norm`.
        """
        if embedding.max_norm is not None:
            raise ValueError("max_norm rewrites the weight, which a quantized embedding cannot do")
        layer = cls.from_quantized(quantize_tensor(embedding.weight, format))
        take_after(layer, embedding)
        return layer.train(embedding.training)

    @classmethod
    def from_quantized(cls, weight: QuantizedTensor) -> "QuantEmbedding":
        """Wrap a quantized `weight` of shape `(num_embeddings, embedding_dim)`, without a copy."""
        layer = cls.__new__(cls)
        nn.Module.__init__(layer)
        layer._set_up(weight)
        return layer

    def _set_up(self, weight: QuantizedTensor) -> None:
        self.num_embeddings, self.embedding_dim = self._set_matrix(weight)

    def forward(self, input: Tensor) -> Tensor:
        """Return the dequantized rows at the indices `input`."""
        return embedding_on_parts(input, self._parts(), *self._spec, self._dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, format=({self.format})"
