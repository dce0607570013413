"""Float embeddings whose optimizer state stays in 32 bits, as rare rows need."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit.optim import GlobalOptimManager


class Embedding(nn.Embedding):
    """`torch.nn.Embedding` with Xavier-uniform initialization, for training with 8-bit optimizers.

    Its weight is not quantized. kbit's optimizers keep 32-bit state for it, because rare tokens
    make its gradients very uneven.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        _freeze: bool = False,
    ) -> None:
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        super().__init__(num_embeddings, embedding_dim, *options, _weight, _freeze, device, dtype)
        self._keep_state_wide()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._keep_state_wide()

    def _keep_state_wide(self) -> None:
        manager = GlobalOptimManager.get_instance()
        manager.register_module_override(self, "weight", {"optim_bits": 32})

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        self._fill_padding_idx_with_zero()


class StableEmbedding(Embedding):
    """`Embedding` followed by a LayerNorm, `norm`, which makes training more stable.

    References:
        Dettmers et al., "8-bit Optimizers via Block-wise Quantization", 2022.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        _freeze: bool = False,
    ) -> None:
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, _weight
        super().__init__(num_embeddings, embedding_dim, *options, device, dtype, _freeze=_freeze)
        self.norm = nn.LayerNorm(embedding_dim, device=self.weight.device, dtype=self.weight.dtype)

    def forward(self, input: Tensor) -> Tensor:
        """Return the normalized rows at the indices `input`."""
        rows = super().forward(input)
        normed: Tensor = self.norm(rows.to(self.norm.weight.dtype))
        return normed.to(rows.dtype)
