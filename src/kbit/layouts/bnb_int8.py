"""The LLM.int8 layout of bitsandbytes: a matrix of signed bytes, with its row scales beside it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.tensor import TensorSpec, int8_codes, int8_spec
from kbit.layouts.untrusted import CheckpointError

PART_KEYS: Mapping[str, str] = {}
KEYS = "SCB", "weight_format"


def holds(format: Format) -> bool:
    return format.name == "int8"


def keys(key: str) -> list[str]:
    return [key.removesuffix("weight") + name for name in KEYS]


def write(tensor: QuantizedTensor, key: str) -> dict[str, Tensor]:
    (scales, order), row_major = keys(key), torch.tensor(0, dtype=torch.uint8, device="cpu")
    return {key: int8_codes(tensor), scales: tensor.scales, order: row_major}


def read(entries: Mapping[str, Any], key: str) -> tuple[TensorSpec, torch.dtype, list[Tensor]]:
    """The layout records no dtype, so the tensor says float32."""
    scales_key, order_key = keys(key)
    codes, scales, order = entries.get(key), entries.get(scales_key), entries.get(order_key, 0)
    if not isinstance(codes, Tensor) or not isinstance(scales, Tensor):
        raise CheckpointError(f"{scales_key if isinstance(codes, Tensor) else key} is missing")
    plain = order.reshape(-1)[:2].tolist() if isinstance(order, Tensor) else order
    if plain not in ([0], 0, "row"):
        raise CheckpointError(f"{order_key} is {order}; only row-major int8 weights (0) are read")
    if codes.dtype != torch.int8 or codes.dim() < 2:
        raise CheckpointError(f"{key} is not an int8 matrix, although {scales_key} is there")
    rows = math.prod(codes.shape[:-1])  # a convolution has more than two dimensions
    if (scales.dtype, scales.shape) != (torch.float32, (rows,)):
        found = f"is {scales.dtype} of shape {tuple(scales.shape)}"
        raise CheckpointError(f"{scales_key} {found}, not float32 of shape ({rows},)")
    return int8_spec(codes.shape), torch.float32, [scales]
