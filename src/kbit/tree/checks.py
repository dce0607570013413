"""What is checked before a model is changed: the model itself and its weights."""

import torch
from torch import Tensor, nn

from kbit._torch import any_sharded


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, not {type(model).__name__}")
    # After a forward pass, FSDP2 may show whole copies in the place of its shards.
    if any_sharded(model.parameters()) or any(hasattr(m, "reshard") for m in model.modules()):
        raise RuntimeError(
            "the model is sharded; do this before fully_shard, "
            "or on an unsharded model that has loaded the full state dict"
        )


def is_finite(weight: Tensor) -> bool:
    if weight.is_meta or not weight.numel():
        return True
    return bool(torch.stack(weight.aminmax()).float().isfinite().all())
