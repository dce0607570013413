"""A GGUF file as a `Checkpoint` under transformers' names, and as a model."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kbit.checkpoint import configuration
from kbit.checkpoint.gguf import rope
from kbit.checkpoint.gguf.architectures import Architecture, Entry, entries_of
from kbit.checkpoint.gguf.container import Contents, open_gguf
from kbit.checkpoint.gguf.settings import architecture_in, read_settings
from kbit.checkpoint.gguf.tokenizer_in import special_ids
from kbit.checkpoint.pretrained import load_pretrained
from kbit.checkpoint.reader import Checkpoint, PackedWeight
from kbit.formats import QuantizedTensor
from kbit.kernels import gpu
from kbit.layouts.gguf import FLOATS, TYPES, from_blocks


def load(path: Path, dtype: torch.dtype | None, device: torch.device) -> Any:
    """The model on the CPU, in `dtype` or else in the one that suits `device`."""
    contents = open_gguf(path)
    architecture, described, entries = _describe(contents)
    dtype = dtype or _default_dtype(contents, architecture, device)
    return load_pretrained(path, _read(contents, entries, dtype), dtype, described=described)


def read_checkpoint(path: Path) -> Checkpoint:
    """With float tensors in the dtypes that they are stored in."""
    contents = open_gguf(path)
    return _read(contents, _describe(contents)[2], None)


def _describe(contents: Contents) -> tuple[Architecture, tuple[Any, Any], list[Entry]]:
    """All that the header decides is checked here, before any weight is read."""
    architecture = architecture_in(contents)
    settings = read_settings(contents, architecture)
    settings |= special_ids(contents, settings["vocab_size"])
    model_class, config = configuration.parse_config(settings, contents.path)
    entries = [*entries_of(architecture, config, config.tie_word_embeddings)]
    for entry in entries:
        _check(contents, entry)
    expected = {rope.FACTORS, *(name for entry in entries for name in entry.names)}
    for name in sorted(contents.tensors.keys() - expected):
        raise contents.error(name, f"is not a tensor of the {architecture.name} that it describes")
    return architecture, (model_class, config), entries


def _check(contents: Contents, entry: Entry) -> None:
    for name in entry.names:
        if (stored := contents.tensors.get(name)) is None:
            raise contents.error(name, "is missing")
        if stored.shape != entry.stored_shape:
            raise contents.error(name, f"has shape {stored.shape}, and not {entry.stored_shape}")
        if stored.type not in FLOATS and (stored.type not in TYPES or len(stored.shape) == 1):
            known = [*FLOATS, *(TYPES if len(stored.shape) > 1 else ())]
            raise contents.error(
                name, f"is {stored.type.upper()}; kbit reads {', '.join(known).upper()}"
            )
        if stored.type != contents.tensors[entry.names[0]].type:
            raise contents.error(name, f"has another type than {entry.names[0]}; kbit joins them")


def _default_dtype(
    contents: Contents, architecture: Architecture, device: torch.device
) -> torch.dtype:
    """Blocks decode to float32, but the fast kernels of a GPU take 16 bits."""
    tensors = contents.tensors.values()
    if all(each.type in FLOATS for each in tensors):
        own = FLOATS[max(tensors, key=lambda each: each.nbytes).type]
        if own != torch.float16 or not architecture.is_gemma:  # whose activations overflow it
            return own
    if gpu.precedes_ampere(device):
        return torch.float32 if architecture.is_gemma else torch.float16
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def _read(contents: Contents, entries: list[Entry], dtype: torch.dtype | None) -> Checkpoint:
    checkpoint = Checkpoint({}, {})
    # The largest first, while there is most room for its bytes beside its codes.
    for entry in sorted(entries, key=lambda entry: -math.prod(entry.shape)):
        weight = _weight(contents, entry)
        if isinstance(weight, Tensor):
            weight = weight.float() - entry.added if entry.added else weight
            checkpoint.dense[entry.key] = weight.to(dtype)
        else:
            key = f"{entry.key.removesuffix('.weight')}.weight"  # also for a stack of experts
            weight = dataclasses.replace(weight, dtype=dtype or weight.dtype)
            checkpoint.packed[key] = PackedWeight(weight, is_private=True)
    return checkpoint


def _weight(contents: Contents, entry: Entry) -> Tensor | QuantizedTensor:
    stored = [contents.tensors[name] for name in entry.names]
    if (kind := stored[0].type) in FLOATS:
        return entry.from_file([each.read().view(FLOATS[kind]) for each in stored])
    rows = entry.from_file([each.read() for each in stored])
    try:
        weight = from_blocks(rows, kind, (math.prod(entry.shape[:-1]), entry.shape[-1]))
    except ValueError as error:
        raise contents.error(" or ".join(entry.names), f"is damaged: {error}") from None
    return weight if entry.may_be_packed else weight.dequantize()
