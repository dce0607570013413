"""Read and write a checkpoint's tensors as safetensors, which is imported on first use."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from kbit._extras import require
from kbit.checkpoint.pages import MappedFiles
from kbit.layouts.untrusted import CheckpointError
from kbit.tree.memory import memory_key

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
_INDEX_ENDING = ".index.json"
INDEX = WEIGHTS + _INDEX_ENDING
_DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
DIFFUSERS_FILES = re.compile(f"(diffusion_pytorch_)?{WEIGHT_FILES.pattern}")
SHARD_BYTES = 4 * 10**9
_COPIED_AT_ONCE = 2**23  # values, so that large embeddings are not in memory twice

# safetensors stores no shared tensors, so further names of one are listed in its metadata.
_ALIASES = "kbit.aliases"
# An index names every tensor, and so has the limit that safetensors sets for a header.
_MAX_JSON_BYTES, _MAX_INDEX_BYTES = 10**7, 10**8


def write_tensors(entries: Mapping[str, Any], file: Path) -> None:
    from safetensors.torch import save_file

    first_names: dict[object, str] = {}
    unique, aliases = {}, {}
    for name, tensor in entries.items():
        if (first := first_names.setdefault(memory_key(tensor), name)) == name:
            unique[name] = tensor.contiguous()
        else:
            aliases[name] = first
    end = 0
    for name, tensor in sorted(unique.items(), key=lambda item: item[1].data_ptr()):
        if tensor.data_ptr() < end:  # safetensors refuses tensors that overlap
            unique[name] = tensor.clone()
        end = max(end, tensor.data_ptr() + tensor.nbytes)
    # Metadata are written in a random order, so with one entry alone a model has one checksum.
    metadata = {"format": "pt"} | ({_ALIASES: json.dumps(aliases)} if aliases else {})
    with as_os_error():
        save_file(unique, file, metadata)


def write_shards(entries: Mapping[str, Tensor], folder: Path) -> None:
    """In files of about `SHARD_BYTES` at most, with an index if there are several."""
    split = require("huggingface_hub").split_state_dict_into_shards_factory(
        entries,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for name, keys in split.filename_to_tensors.items():
        write_tensors({key: entries[key] for key in keys}, folder / name)
    if split.is_sharded:
        write_json(
            {"metadata": split.metadata, "weight_map": split.tensor_to_filename}, folder / INDEX
        )


@contextlib.contextmanager
def as_os_error() -> Iterator[None]:
    """safetensors reports a full disk as an error of its own."""
    from safetensors import SafetensorError

    try:
        yield
    except SafetensorError as error:
        raise OSError(f"the weights could not be written: {error}") from None


def write_json(content: dict[str, Any], file: Path) -> None:
    file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", "utf-8", newline="\n")


def private_copies(entries: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies that no longer depend on the file. Names of one tensor stay names of one."""
    copies, mapped = {id(tensor): tensor for tensor in entries.values()}, MappedFiles()
    for key, tensor in copies.items():
        copies[key] = copy = tensor.new_empty(tensor.shape)
        sides = copy.view(-1), tensor.reshape(-1)
        for new, old in zip(*(side.split(_COPIED_AT_ONCE) for side in sides), strict=True):
            new.copy_(old)
            mapped.release(old)
    return {name: copies[id(tensor)] for name, tensor in entries.items()}


def read_json(file: Path) -> dict[str, Any]:
    limit = _MAX_INDEX_BYTES if file.name.endswith(_INDEX_ENDING) else _MAX_JSON_BYTES
    if file.stat().st_size > limit:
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
    files, homes = weight_files(path)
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


def weight_files(path: Path) -> tuple[list[Path], dict[str, str]]:
    """The files, and by any index the one that holds each tensor."""
    if path.is_file():
        return [path], {}
    known = (name + end for name in (WEIGHTS, _DIFFUSERS_WEIGHTS) for end in ("", _INDEX_ENDING))
    if not (index := next((path / name for name in known if (path / name).is_file()), None)):
        if (path / ADAPTER_CONFIG).is_file():
            raise CheckpointError(
                f"{path} is an adapter, not a whole model; merge it with `kbit merge`, "
                "or add it to its base model with peft.PeftModel.from_pretrained"
            )
        raise CheckpointError(f"{path} has no {WEIGHTS}; kbit reads safetensors only")
    if index.suffix == ".safetensors":
        return [index], {}
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) for n in shards.values()):
        raise CheckpointError(f"{index} is damaged: it has no weight_map")
    names = sorted(set(shards.values()))
    for name in names:
        check_in_folder(name, index)
    return [path / name for name in names], shards
