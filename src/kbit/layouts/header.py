"""The JSON that describes a stored tensor, as a tensor of bytes."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kbit.formats.tensor import FLOAT_TYPES, TensorSpec
from kbit.layouts.untrusted import CheckpointError, flaw_of

VERSION = 1  # of kbit's own layout
# Of a folder in which more than linear layers are quantized. A reader of version 1 must refuse it:
# it does not find experts under their published names, and leaves them random.
FOLDER_VERSION = 2
FIELDS = {"quant_type": str, "blocksize": int, "dtype": str, "shape": (list, tuple)}
_MAX_HEADER_BYTES = 4096  # a real one has about 170
_MAX_DIMENSIONS = 64


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES_BY_NAME = {dtype_name(dtype): dtype for dtype in FLOAT_TYPES}


def make_header(spec: TensorSpec, dtype: torch.dtype) -> dict[str, Any]:
    values = spec.format_name, spec.block_size, dtype_name(dtype), tuple(spec.shape)
    return dict(zip(FIELDS, values, strict=True))


def encode_json(header: dict[str, Any], size: int = 0) -> Tensor:
    return torch.tensor([*json.dumps(header).ljust(size).encode()], dtype=torch.uint8, device="cpu")


def decode_json(blob: object) -> dict[str, Any]:
    if not isinstance(blob, Tensor) or blob.dtype != torch.uint8 or flaw_of(blob):
        raise ValueError("it is not a uint8 tensor with data")
    if blob.numel() > _MAX_HEADER_BYTES:
        raise ValueError(f"it is longer than {_MAX_HEADER_BYTES} bytes")
    try:
        header = json.loads(bytes(blob.reshape(-1).tolist()))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(header, dict):
        raise ValueError("it is not a JSON object")
    return header


def check_version(version: object, newest: int = VERSION) -> None:
    if type(version) is not int or not 1 <= version <= newest:
        raise CheckpointError(f"its format version is {version!r}; this kbit reads up to {newest}")


def check_shape(shape: Any) -> None:
    """A size of zero does not excuse the others, whose product PyTorch needs for strides."""
    whole = all(type(size) is int and size >= 0 for size in shape)
    if not whole or len(shape) > _MAX_DIMENSIONS or math.prod(filter(None, shape)) >= 2**60:
        raise ValueError(f"shape is {shape!r}")


def check_header(header: dict[str, Any], fields: Mapping[str, Any]) -> None:
    if odd := header.keys() ^ fields.keys():
        raise ValueError(f"missing or unknown fields {sorted(odd)}")
    for name, kind in fields.items():
        if not isinstance(header[name], kind):
            raise ValueError(f"{name} is {header[name]!r}")
    if header["dtype"] not in DTYPES_BY_NAME:
        raise ValueError(f"dtype is {header['dtype']!r}")
    check_shape(header["shape"])
