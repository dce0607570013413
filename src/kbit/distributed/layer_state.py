"""The state dict of a layer whose packed weight FSDP2 has sharded.

`torch.distributed.checkpoint` finds entries by their parameters' names. So each part is saved under
its own name, as the integers that the layer holds, beside a header that gives them their meaning.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kbit._torch import is_sharded
from kbit.distributed.disguise import disguise, is_disguised, reveal
from kbit.formats.grid import Grid
from kbit.formats.tensor import PartError, TensorSpec, assemble, part_names
from kbit.layouts import write_tensor
from kbit.layouts.header import (
    DTYPES_BY_NAME,
    VERSION,
    check_shape,
    check_version,
    decode_json,
    dtype_name,
    encode_json,
)
from kbit.layouts.native import INPUT_GRID, write_input_grid
from kbit.layouts.untrusted import CheckpointError, flaw_of

HEADER = "_layout"  # each key must also be an attribute of the layer
_HEADER_BYTES = 512  # a checkpoint is read into tensors of the very size that was saved


def _fields(spec: TensorSpec, grid: Grid | None) -> dict[str, Any]:
    numbers = [entry.tolist() for entry in write_input_grid(grid, "").values()]
    described = {"shape": [*spec.shape], "input_grid": numbers[0] if numbers else None}
    return spec._asdict() | described


def write_header(spec: TensorSpec, dtype: torch.dtype, grid: Grid | None) -> Tensor:
    header = {"version": VERSION, "dtype": dtype_name(dtype)}
    return encode_json(header | _fields(spec, grid), _HEADER_BYTES)


def _read_header(entries: Mapping[str, Any], key: str) -> tuple[dict[str, Any], torch.dtype]:
    try:
        header = decode_json(entries[key])
        check_version(header.pop("version"))
        return header, DTYPES_BY_NAME[header.pop("dtype")]
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{key} is not valid: {error}") from None


def for_shards(
    entries: Mapping[str, Any],
    prefix: str,
    parts: Mapping[str, Tensor],
    spec: TensorSpec,
    grid: Grid | None,
) -> dict[str, Any]:
    """`entries`, checked and ready for `nn.Module` to copy into the sharded `parts`."""
    entries = dict(entries)
    if prefix + "weight" in entries:
        raise CheckpointError(f"{prefix}weight is not sharded; load it before fully_shard")
    if (key := prefix + HEADER) in entries:  # a broadcast from rank 0 leaves it there
        if (found := _read_header(entries, key)[0]) != (wanted := _fields(spec, grid)):
            raise CheckpointError(f"{key} is {found}, but the layer has {wanted}")
        del entries[key]
    for name, part in parts.items():
        if (key := prefix + name) in entries:
            if not is_sharded(entries[key]):
                raise CheckpointError(f"{key} is no DTensor; use set_model_state_dict")
            saved, own = reveal(entries[key]), reveal(part)
            if (saved.dtype, saved.shape) != (own.dtype, own.shape):
                texts = (f"{t.dtype} of shape {tuple(t.shape)}" for t in (saved, own))
                raise CheckpointError("{} is {}, not {}".format(key, *texts))
            entries[key] = disguise(saved) if is_disguised(part) else saved
    return entries


def as_unsharded(entries: dict[str, Any], prefix: str) -> dict[str, Any]:
    """`entries`, with any parts that were gathered from shards under the usual keys."""
    if prefix + HEADER not in entries or prefix + "codes" not in entries:
        return entries
    entries, key = dict(entries), prefix + "weight"
    fields, dtype = _read_header(entries, prefix + HEADER)
    try:
        if grid := fields.pop("input_grid"):
            numbers = torch.tensor(grid, dtype=torch.float32, device="cpu")
            entries[f"{key}.{INPUT_GRID}"] = numbers
        spec = TensorSpec(**fields)
        check_shape(spec.shape)
        parts = {name: entries.pop(prefix + name, None) for name in part_names(spec.format)}
        for name, part in parts.items():
            if flaw := "is missing" if part is None else flaw_of(part):
                raise PartError(name, flaw)
        weight = assemble(spec, [*parts.values()], dtype)
    except PartError as error:
        raise CheckpointError(f"{prefix}{error}") from None
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise CheckpointError(f"{prefix}{HEADER} is not valid: {error}") from None
    del entries[prefix + HEADER]
    return entries | write_tensor(weight, key)
