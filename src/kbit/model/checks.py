"""What is checked before a model is changed: the options, the model itself and its weights."""

import math

import torch
from torch import Tensor, nn

from kbit.formats import Format
from kbit.formats.format import as_format, check_for_layers
from kbit.formats.shards import any_sharded
from kbit.nn.linear import DEFAULT_THRESHOLD
from kbit.ops.codec import check_method
from kbit.ops.int8 import check_threshold


def choose_format(
    format: Format | str | None, block_size: int | None, nested: bool | None, bits: float | None
) -> Format | None:
    """None if `bits` is to decide."""
    if bits is None:
        return as_format("nf4" if format is None else format, block_size, nested)
    if format is not None or block_size is not None or nested:
        raise ValueError("bits chooses the formats, so give no format, block size or nesting")
    if isinstance(bits, bool) or not isinstance(bits, int | float) or not 0 < bits < math.inf:
        raise ValueError(f"bits must be a positive number, not {bits!r}")
    return None


def check_options(format: Format | None, method: str, threshold: float | None) -> float:
    """Returns the threshold to use."""
    if format:
        check_for_layers(format)
    check_method(method)
    if threshold is None:
        return DEFAULT_THRESHOLD
    if format and format.name != "int8":
        raise ValueError(f"an outlier threshold is for int8, not for {format.name}")
    check_threshold(threshold)
    return threshold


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
