"""The state dict of a layer whose packed weight FSDP2 has sharded.

`torch.distributed.checkpoint` finds entries by their parameters' names. So each part is saved under
its own name, as the integers that the layer holds, beside a header that gives them their meaning.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kbit.formats import serialization, shards
from kbit.formats.grid import Grid
from kbit.formats.serialization import CheckpointError
from kbit.formats.tensor import Layout, PartError, assemble, part_names
from kbit.formats.untrusted import flaw_of
from kbit.nn.disguise import disguise, is_disguised, reveal

HEADER = "_layout"  # each key must also be an attribute of the layer
_HEADER_BYTES = 512  # a checkpoint is read into tensors of the very size that was saved


def _fields(layout: Layout, grid: Grid | None) -> dict[str, Any]:
    numbers = [entry.tolist() for entry in serialization.write_input_grid(grid, "").values()]
    described = {"shape": [*layout.shape], "input_grid": numbers[0] if numbers else None}
    return layout._asdict() | described


def write_header(layout: Layout, dtype: torch.dtype, grid: Grid | None) -> Tensor:
    header = {"version": serialization.VERSION, "dtype": serialization.dtype_name(dtype)}
    text = json.dumps(header | _fields(layout, grid)).ljust(_HEADER_BYTES)
    return torch.tensor([*text.encode()], dtype=torch.uint8, device="cpu")


def _read_header(entries: Mapping[str, Any], key: str) -> tuple[dict[str, Any], torch.dtype]:
    try:
        header = serialization.decode_json(entries[key])
        serialization.check_version(header.pop("version"))
        return header, serialization.DTYPES_BY_NAME[header.pop("dtype")]
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{key} is not valid: {error}") from None


def for_shards(
    entries: Mapping[str, Any],
    prefix: str,
    parts: Mapping[str, Tensor],
    layout: Layout,
    grid: Grid | None,
) -> dict[str, Any]:
    """`entries`, checked and ready for `nn.Module` to copy into the sharded `parts`."""
    entries = dict(entries)
    if prefix + "weight" in entries:
        raise CheckpointError(f"{prefix}weight is not sharded; load it before fully_shard")
    if (key := prefix + HEADER) in entries:  # a broadcast from rank 0 leaves it there
        if (found := _read_header(entries, key)[0]) != (wanted := _fields(layout, grid)):
            raise CheckpointError(f"{key} is {found}, but the layer has {wanted}")
        del entries[key]
    for name, part in parts.items():
        if (key := prefix + name) in entries:
            if not shards.is_sharded(entries[key]):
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
            entries[f"{key}.{serialization.INPUT_GRID}"] = numbers
        layout = Layout(**fields)
        serialization.check_shape(layout.shape)
        parts = {name: entries.pop(prefix + name, None) for name in part_names(layout.format)}
        for name, part in parts.items():
            if flaw := "is missing" if part is None else flaw_of(part):
                raise PartError(name, flaw)
        weight = assemble(layout, [*parts.values()], dtype)
    except PartError as error:
        raise CheckpointError(f"{prefix}{error}") from None
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise CheckpointError(f"{prefix}{HEADER} is not valid: {error}") from None
    del entries[prefix + HEADER]
    return entries | serialization.write_tensor(weight, key)
