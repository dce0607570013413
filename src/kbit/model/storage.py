"""`kbit.save` and `kbit.load`."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.types import Device

from kbit._torch import uncompiled
from kbit.checkpoint import files, hub
from kbit.checkpoint.diffusion import CLASS_NAME, load_diffusers
from kbit.checkpoint.files import CONFIG
from kbit.checkpoint.installer import load_into
from kbit.checkpoint.pretrained import in_own_names, load_pretrained
from kbit.checkpoint.reader import read_checkpoint
from kbit.checkpoint.writer import write_checkpoint
from kbit.formats.tensor import FLOAT_TYPES
from kbit.layouts.untrusted import CheckpointError
from kbit.tree.checks import check_model
from kbit.tree.dense import mark
from kbit.tree.layers import is_pretrained


def save(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    layout: str | None = None,
) -> None:
    """Save a model as safetensors. If this is interrupted, what was at `path` is still there.

    A transformers model becomes an ordinary bitsandbytes checkpoint, if that library can run it.

    Args:
        model: Any module, quantized or not.
        path: A folder, in which other files are kept; or a `.safetensors` file for tensors alone.
        tokenizer: Saved in the folder too.
        layout: `"compressed-tensors"` for vLLM, or `"gguf"`, which a `.gguf` path implies.

    Raises:
        ValueError: The model has transformers' own adapters, and `path` is a folder.
        FileExistsError: `path` has the model that this one wraps or adapts, which would be lost.
    """
    check_model(model)
    target = Path(path).expanduser()
    if layout == "gguf" or target.suffix == ".gguf":
        raise ValueError("kbit does not write GGUF")
    write_checkpoint(uncompiled(model), target, tokenizer, *[layout] * (layout is not None))


def load(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    device: Device = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Any:
    """Load a checkpoint of kbit or bitsandbytes. Nothing is unpickled, and no remote code runs.

    Args:
        path: A folder, a `.safetensors` file or the name of a model on the Hugging Face Hub.
        model: The module to load into: float, quantized or on the meta device. Its layers are
            replaced where the checkpoint's are quantized. A folder of transformers or diffusers
            needs none.
        device: Where to put the model. By default it stays where it is, or on the CPU.
        dtype: The dtype for all that is not quantized. By default, the model's or checkpoint's.
        revision: A branch, tag or commit of a model on the Hub.
        subfolder: The folder within `path` that has the model, such as a pipeline's `"unet"`.

    Raises:
        CheckpointError: The checkpoint is damaged or does not fit. `model` is then unchanged.
    """
    if dtype is not None and dtype not in FLOAT_TYPES:
        raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    location = hub.locate(path, revision, subfolder)
    checkpoint = read_checkpoint(location)
    if model is not None:
        if is_pretrained(own := uncompiled(model)) and (location / CONFIG).is_file():
            checkpoint = in_own_names(own, location, checkpoint)
        load_into(own, checkpoint)
        mark(model)
        return model.to(device, dtype)
    if not (location / CONFIG).is_file():
        raise CheckpointError(f"{path} has no {CONFIG}; pass the module: kbit.load(path, model)")
    if CLASS_NAME in (config := files.read_json(location / CONFIG)):
        return load_diffusers(location, config, checkpoint, dtype).to(device)
    checkpoint = checkpoint._replace(dense=files.private_copies(checkpoint.dense))
    return load_pretrained(location, checkpoint, dtype).to(device)
