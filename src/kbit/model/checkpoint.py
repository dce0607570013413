"""`kbit.save` and `kbit.load`."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit.formats import QuantizedTensor
from kbit.formats.serialization import CheckpointError, quantized_keys, read_tensor, state_keys
from kbit.formats.tensor import FLOAT_TYPES
from kbit.model import atomic, files, hub, layers
from kbit.model.pretrained import load_pretrained, save_pretrained
from kbit.model.report import memory_key
from kbit.nn.base import PackedLayer


def save(model: nn.Module, path: str | os.PathLike[str], *, tokenizer: Any = None) -> None:
    """Save a model as safetensors. If this is interrupted, what was at `path` is still there.

    A transformers model becomes an ordinary bitsandbytes checkpoint.

    Args:
        model: Any module, quantized or not.
        path: A folder, in which other files are kept; or a `.safetensors` file for tensors alone.
        tokenizer: Saved in the folder too.
    """
    target, state = Path(path).expanduser(), model.state_dict()
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.is_meta or value.is_sparse:
            raise ValueError(f"{key} cannot be saved: it is not a dense tensor with data")
    if target.suffix == ".safetensors":
        if tokenizer is not None:
            raise ValueError("a tokenizer needs a folder, not a .safetensors file")
        with atomic.replacing_file(target) as file:
            files.write_tensors(state, file)
        return
    with atomic.replacing_folder(target, outdated=files.WEIGHT_FILES) as folder:
        if layers.is_pretrained(model):
            save_pretrained(model, state, folder)
        else:
            files.write_tensors(state, folder / files.WEIGHTS)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)


def load(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    device: Device = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """Load a checkpoint of kbit or bitsandbytes. Nothing is unpickled, and no remote code runs.

    Args:
        path: A folder, a `.safetensors` file or the name of a model on the Hugging Face Hub.
        model: The module to load into: float, quantized or on the meta device. Its layers are
            replaced where the checkpoint's are quantized. A transformers checkpoint needs none.
        device: Where to put the model. By default it stays where it is, or on the CPU.
        dtype: The dtype for all that is not quantized. By default, the model's or checkpoint's.

    Raises:
        CheckpointError: The checkpoint is damaged or does not fit. `model` is then unchanged.
    """
    if dtype is not None and dtype not in FLOAT_TYPES:
        raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    location = hub.locate(path)
    entries = files.read_tensors(location)
    packed = {key: read_tensor(entries, key) for key in quantized_keys(entries)}
    for key, weight in packed.items():
        if len(weight.shape) != 2:
            raise CheckpointError(f"{key} has shape {tuple(weight.shape)}, which is not a matrix")
    taken = {name for key in packed for name in (key, *state_keys(entries, key))}
    dense = {key: tensor for key, tensor in entries.items() if key not in taken}
    if model is not None:
        _load_into(model, entries, dense, packed)
        return model.to(device, dtype)
    if not (location / hub.CONFIG).is_file():
        raise CheckpointError(
            f"{path} has no {hub.CONFIG}; pass the module: kbit.load(path, model)"
        )
    return load_pretrained(location, dense, packed, dtype).to(device)


def _load_into(
    model: nn.Module,
    entries: dict[str, Tensor],
    dense: dict[str, Tensor],
    packed: dict[str, QuantizedTensor],
) -> None:
    ties = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        ties[parameter].append(name)
    for names in ties.values():  # transformers stores a tied weight under one of its names
        for stored in [name for name in names if name in dense]:
            dense = dict.fromkeys(set(names) - packed.keys(), dense[stored]) | dense
    _check_fit(model, dense, packed)

    sharers = defaultdict(list)
    for key, weight in packed.items():
        sharers[memory_key(weight.codes)].append(key)
    for keys in sharers.values():
        floats = [key for key in keys if not isinstance(_owner(model, key), PackedLayer)]
        if floats:
            device = layers.dense_weight(_owner(model, floats[0])).device
            weight = packed[keys[0]].to("cpu" if device.type == "meta" else device, copy=True)
            layers.replace(model, [key.removesuffix(".weight") for key in floats], weight)

    on_meta = any(parameter.is_meta for parameter in ties)
    model.load_state_dict(entries | dense, assign=on_meta)
    for keys in sharers.values():
        layers.tie([_owner(model, key) for key in keys])
    if on_meta:  # assigning gives each name a parameter of its own
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for first, *others in ties.values():
            for name in others:
                if name in parameters and first in parameters:
                    setattr(_owner(model, name), name.rpartition(".")[2], parameters[first])


def _owner(model: nn.Module, key: str) -> nn.Module:
    return model.get_submodule(key.rpartition(".")[0])


def _check_fit(
    model: nn.Module, dense: dict[str, Tensor], packed: dict[str, QuantizedTensor]
) -> None:
    state = model.state_dict()
    expected = {key: tuple(tensor.shape) for key, tensor in state.items()}
    for key in quantized_keys(state):
        expected[key] = tuple(read_tensor(state, key).shape)
        for name in state_keys(state, key):
            del expected[name]
    for key in sorted(expected.keys() ^ (dense.keys() | packed.keys())):
        raise CheckpointError(f"{key} is not in the {'checkpoint' if key in expected else 'model'}")
    for key, shape in expected.items():
        found = tuple((packed[key] if key in packed else dense[key]).shape)
        if key in packed:
            owner = _owner(model, key)
            replaceable = layers.is_plain_linear(owner) and owner is not model
            if not replaceable and not isinstance(owner, PackedLayer):
                raise CheckpointError(f"{key} is quantized, but that layer cannot be replaced")
            found = found[::-1] if layers.is_transposed(owner) else found
        if found != shape:
            raise CheckpointError(f"{key} has shape {found}, but the model's is {shape}")
