"""Read and write a checkpoint's tensors as safetensors, which is imported on first use."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from kbit.formats.serialization import CheckpointError
from kbit.model.memory import memory_key

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
THRESHOLD = ".outlier_threshold"  # ends the key of an int8 layer's, if there is no configuration
WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")

# safetensors stores no shared tensors, so further names of one are listed in its metadata.
_ALIASES = "kbit.aliases"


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
    for file in _weight_files(path):
        try:
            with safetensors.safe_open(file, "pt") as opened:
                entries |= {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
                aliases = json.loads((opened.metadata() or {}).get(_ALIASES, "{}"))
                entries |= {name: entries[first] for name, first in aliases.items()}
        except (safetensors.SafetensorError, ValueError, KeyError, AttributeError, TypeError) as e:
            raise CheckpointError(f"{file} is damaged: {e}") from None
    return entries


def _weight_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if (path / WEIGHTS).is_file():
        return [path / WEIGHTS]
    if not (path / INDEX).is_file():
        raise CheckpointError(f"{path} has no {WEIGHTS}; kbit reads safetensors only")
    shards = read_json(path / INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise CheckpointError(f"{path / INDEX} is damaged: it has no weight_map")
    names = sorted(set(map(str, shards.values())))
    for name in names:
        if Path(name).name != name or not (path / name).is_file():
            raise CheckpointError(f"{path / INDEX} lists {name!r}, which is not in that folder")
    return [path / name for name in names]
