"""Keep the padded positions of a batch out of what is learned from it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class Padding:
    """A batch's attention masks. A tensor is theirs if it has a row for each of their positions."""

    def __init__(self, batch: Any) -> None:
        batch = batch if isinstance(batch, Mapping) else {}
        given = (batch.get(f"{side}attention_mask") for side in ("", "decoder_"))
        self._source, self._target = (
            mask != 0 if isinstance(mask, Tensor) and mask.dim() == 2 else None for mask in given
        )
        if self._target is None and isinstance(ids := batch.get("decoder_input_ids"), Tensor):
            self._target = torch.ones_like(ids, dtype=torch.bool)

    def without(self, x: Tensor, layer: str = "", is_output: bool = False) -> Tensor:
        """The rows of real positions, of a layer's input or the model's output."""
        # A decoder's cross-attention takes its keys and values from the encoder's positions.
        path = layer.lower()
        is_cross = "encoder_attn" in path or "encdec" in path or "cross" in path
        reads_source = is_cross and path.rpartition(".")[2].startswith(("k", "v"))
        is_target = is_output or ("decoder" in path and not reads_source) or "head" in path
        masks = [self._target, self._source] if is_target else [self._source, self._target]
        for mask in masks:
            if mask is not None and x.shape[:-1] in (mask.shape, (mask.numel(),)):
                return x if mask.all() else x[mask.to(x.device).view(x.shape[:-1])]
        return x
