"""`kbit.save` and `kbit.load`."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit.formats.serialization import (
    CheckpointError,
    quantized_keys,
    read_input_grid,
    read_tensor,
    state_keys,
)
from kbit.formats.tensor import FLOAT_TYPES
from kbit.model import atomic, files, hub, layers
from kbit.model.checks import check_model
from kbit.model.pretrained import checked_threshold, load_pretrained, save_pretrained
from kbit.model.restore import load_into


def save(model: nn.Module, path: str | os.PathLike[str], *, tokenizer: Any = None) -> None:
    """Save a model as safetensors. If this is interrupted, what was at `path` is still there.

    A transformers model becomes an ordinary bitsandbytes checkpoint.

    Args:
        model: Any module, quantized or not.
        path: A folder, in which other files are kept; or a `.safetensors` file for tensors alone.
        tokenizer: Saved in the folder too.
    """
    check_model(model)
    model = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
    target, state = Path(path).expanduser(), model.state_dict()
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.is_meta or value.is_sparse:
            raise ValueError(f"{key} cannot be saved: it is not a dense tensor with data")
    if target.suffix == ".safetensors":
        if tokenizer is not None:
            raise ValueError("a tokenizer needs a folder, not a .safetensors file")
        with atomic.replacing_file(target) as file:
            files.write_tensors(_with_thresholds(model, state), file)
        return
    with atomic.replacing_folder(target, outdated=files.WEIGHT_FILES) as folder:
        if layers.is_pretrained(model):
            save_pretrained(model, state, folder)
        else:
            files.write_tensors(_with_thresholds(model, state), folder / files.WEIGHTS)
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
    thresholds = _take_thresholds(entries, location)
    if model is None:  # a given model copies what it needs
        entries = files.private_copies(entries)
    packed = {key: read_tensor(entries, key) for key in quantized_keys(entries)}
    grids = {key: read_input_grid(entries, key) for key in packed}
    taken = {name for key in packed for name in (key, *state_keys(entries, key))}
    dense = {key: tensor for key, tensor in entries.items() if key not in taken}
    if model is not None:
        load_into(getattr(model, "_orig_mod", model), dense, packed, thresholds, grids)
        return model.to(device, dtype)
    if not (location / hub.CONFIG).is_file():
        raise CheckpointError(
            f"{path} has no {hub.CONFIG}; pass the module: kbit.load(path, model)"
        )
    return load_pretrained(location, dense, packed, grids, dtype).to(device)


def _with_thresholds(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without a configuration file, each int8 layer's threshold is an entry of its own."""
    keys = {f"{name}.weight".lstrip("."): value for name, value in layers.thresholds(model).items()}
    return state | {
        key + files.THRESHOLD: torch.tensor([value], dtype=torch.float64, device="cpu")
        for key, value in keys.items()
    }


def _take_thresholds(entries: dict[str, Tensor], location: Path) -> dict[str, float]:
    found = {}
    if (location / hub.CONFIG).is_file():
        description = files.read_json(location / hub.CONFIG).get("quantization_config")
        if isinstance(description, dict) and "llm_int8_threshold" in description:
            found = dict.fromkeys(quantized_keys(entries), description["llm_int8_threshold"])
    for key in [key for key in entries if key.endswith(files.THRESHOLD)]:
        value = entries.pop(key)
        found[key.removesuffix(files.THRESHOLD)] = value.item() if value.numel() == 1 else None
    return {key: checked_threshold(value) for key, value in found.items()}
