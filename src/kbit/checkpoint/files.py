"""Read and write a checkpoint's tensors as safetensors, which is imported on first use."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from kbit.layouts.untrusted import CheckpointError
from kbit.tree.memory import memory_key

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")

# safetensors stores no shared tensors, so further names of one are listed in its metadata.
_ALIASES = "kbit.aliases"
# An index names every tensor, and so has the limit that safetensors sets for a header.
_MAX_JSON_BYTES, _MAX_INDEX_BYTES = 10**7, 10**8


def write_tensors(entries: Mapping[str, Any], file: Path) -> None:
    from safetensors.torch import save_file

    first_names: dict[object, str] = {}
    unique, aliases, storages = {}, {}, set()
    for name, tensor in entries.items():
        first = first_names.setdefault(memory_key(tensor), name)
        if first != name:
            aliases[name] = first
            continue
        storage = tensor.untyped_storage()
        is_view = storage.data_ptr() in storages or storage.nbytes() != tensor.nbytes
        storages.add(storage.data_ptr())
        unique[name] = (tensor.clone() if is_view else tensor).contiguous()
    save_file(unique, file, {"format": "pt", _ALIASES: json.dumps(aliases)})


def private_copies(entries: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies that no longer depend on the file. Names of one tensor stay names of one."""
    copies = {id(tensor): tensor for tensor in entries.values()}
    copies = {key: tensor.clone() for key, tensor in copies.items()}
    return {name: copies[id(tensor)] for name, tensor in entries.items()}


def read_json(file: Path) -> dict[str, Any]:
    if file.stat().st_size > (limit := _MAX_INDEX_BYTES if file.name == INDEX else _MAX_JSON_BYTES):
        raise CheckpointError(f"{file} is larger than {limit:,} bytes")
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{file} is damaged: it is not a JSON object")
    return content


def read_tensors(path: Path) -> dict[str, Tensor]:
    """All tensors of a file or a folder. They are mapped, so this reads only the headers."""
    import safetensors

    entries: dict[str, Tensor] = {}
    files, homes = _weight_files(path)
    damage = ValueError, KeyError, AttributeError, TypeError, RuntimeError, OverflowError
    for file in files:
        try:
            with safetensors.safe_open(file, "pt") as opened:
                stored = opened.keys()
                names = [name for name in stored if homes.get(name, file.name) == file.name]
                entries |= {name: opened.get_tensor(name) for name in names}
                aliases = json.loads((opened.metadata() or {}).get(_ALIASES, "{}"))
                if hidden := aliases.keys() & entries.keys():
                    raise ValueError(f"{min(hidden)} is both a tensor and another's name")
                entries |= {name: entries[first] for name, first in aliases.items()}
        except (safetensors.SafetensorError, *damage) as error:
            raise CheckpointError(f"{file} is damaged: {error}") from None
    for name in homes.keys() - entries.keys():
        raise CheckpointError(f"{name} is missing from {path / homes[name]}")
    return entries


def check_in_folder(name: object, lister: Path) -> None:
    """A link there is followed: the Hub's cache consists of them."""
    is_plain = isinstance(name, str) and Path(name).name == name
    if not is_plain or not os.path.isfile(lister.parent / str(name)):
        raise CheckpointError(f"{lister} lists {name!r:.200}, which is not in that folder")


def _weight_files(path: Path) -> tuple[list[Path], dict[str, str]]:
    """The files, and by any index the one that holds each tensor."""
    if path.is_file():
        return [path], {}
    if (path / WEIGHTS).is_file():
        return [path / WEIGHTS], {}
    if not (path / INDEX).is_file():
        raise CheckpointError(f"{path} has no {WEIGHTS}; kbit reads safetensors only")
    shards = read_json(path / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) for n in shards.values()):
        raise CheckpointError(f"{path / INDEX} is damaged: it has no weight_map")
    names = sorted(set(shards.values()))
    for name in names:
        check_in_folder(name, path / INDEX)
    return [path / name for name in names], shards
